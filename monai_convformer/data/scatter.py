"""The size of the small pieces of a scattered class, such as lesions, which one large piece hides from any mean."""

import numpy as np
from scipy import ndimage

BLOCK = 4  # pieces in neighbouring blocks are one, so that the crumbs of a ragged outline count as none
LEAST_VOXELS = 4  # fewer are a slip of the pen
LEAST_PIECES = 5


def small_piece_side(mask: np.ndarray) -> float | None:
    """The side, in voxels, of a cube as large as the lower quartile of the pieces, if `mask` has many."""
    counts = mask.view(np.uint8)
    for axis in np.argsort(np.abs(mask.strides))[::-1]:  # whole planes go fastest
        counts = _block_sums(counts, axis)
    pieces, _ = ndimage.label(counts, np.ones((3,) * mask.ndim))
    sizes = np.bincount(pieces.ravel(), counts.ravel())[1:]
    sizes = sizes[sizes >= LEAST_VOXELS]
    return float(np.quantile(sizes, 0.25, method="higher") ** (1 / mask.ndim)) if len(sizes) >= LEAST_PIECES else None


def _block_sums(counts: np.ndarray, axis: int) -> np.ndarray:
    """Along `axis`, from the first plane that holds anything to the last."""
    planes = np.moveaxis(counts, axis, 0)
    filled = np.flatnonzero(planes.max(axis=tuple(range(1, planes.ndim))))
    planes = planes[filled[0] : filled[-1] + 1]
    sums = planes[::BLOCK].copy(order="K")
    for first in range(1, BLOCK):
        sums[: len(planes[first::BLOCK])] += planes[first::BLOCK]
    return np.moveaxis(sums, 0, axis)
