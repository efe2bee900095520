"""Scores that measure how far two masks are apart."""

import math

import numpy as np

from monai_convformer.metrics.nearest import Target

DISTANCE_SCORES = ("hausdorff", "hd95", "surface_distance", "adb")


def distance_scores(prediction: np.ndarray, reference: np.ndarray, spacing: np.ndarray) -> dict[str, float]:
    """The symmetric distances between two masks, neither of them empty."""
    masks = prediction, reference
    surfaces = _surface(prediction), _surface(reference)
    gaps = [np.zeros(2 * np.count_nonzero(surfaces[0] & surfaces[1]))]
    stray = 0.0
    for this, other in ((0, 1), (1, 0)):
        target = Target(surfaces[other], spacing)
        gaps.extend(target.distances(surfaces[this] & ~surfaces[other]))
        if np.ptp(spacing) > 0:  # ADB is in voxels; where they are cubes, the same target serves
            target = Target(surfaces[other], np.ones_like(spacing))
        # From outside a mask, its nearest voxel is on its surface.
        stray += sum(piece.sum() for piece in target.distances(masks[this] & ~masks[other])) / target.spacing[0]
    distances = np.concatenate(gaps)
    return {
        "hausdorff": float(distances.max()),
        "hd95": float(np.percentile(distances, 95)),
        "surface_distance": float(distances.mean()),
        "adb": float(stray / (np.count_nonzero(prediction) + np.count_nonzero(reference))),
    }


def distance_penalties(shape: tuple[int, ...], spacing: np.ndarray) -> dict[str, float]:
    """The image's diagonal, for when one mask is empty: finite, and worse than any distance that can be measured."""
    return dict.fromkeys(DISTANCE_SCORES, math.hypot(*(spacing * shape))) | {"adb": math.hypot(*shape)}


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels of `mask` that share a face with the outside, or lie on the array's edge."""
    interior = mask.copy()
    for axis in range(mask.ndim):
        inner, whole = interior.swapaxes(0, axis), mask.swapaxes(0, axis)
        inner[1:] &= whole[:-1]
        inner[:-1] &= whole[1:]
        inner[0] = inner[-1] = False
    return mask ^ interior
