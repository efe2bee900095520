"""Scores that measure how far two masks are apart."""

import math

import numpy as np

from monai_convformer.metrics.nearest import Target

DISTANCE_SCORES = ("hausdorff", "hd95", "surface_distance", "adb")
TOLERANCE = 2.0  # of the surface Dice, in the spacing's unit
ROUNDING = 1e-5  # headers hold spacings in single precision, and a gap of just the tolerance is within it


def distance_scores(
    prediction: np.ndarray, reference: np.ndarray, spacing: np.ndarray, tolerance: float, counted: np.ndarray | None
) -> dict[str, float | None]:
    """The symmetric distances and the surface Dice of two masks that are not empty, and lie within `counted`.

    Where a mask meets voxels that are not counted, it has no surface. Scores that this leaves to the penalty are
    missing, and those that the reference allows for no prediction are None.
    """
    masks = prediction, reference
    rims = [_surface(mask) for mask in masks]
    surfaces = rims if counted is None else [_surface(mask | ~counted) & mask for mask in masks]
    measurable = all(surface.any() for surface in surfaces)
    gaps = [np.zeros(2 * np.count_nonzero(surfaces[0] & surfaces[1]))]
    stray = 0.0
    for this, other in ((0, 1), (1, 0)):
        target = Target(surfaces[other], spacing)
        if measurable:
            gaps.extend(target.distances(surfaces[this] & ~surfaces[other]))
        if np.ptp(spacing) > 0 or counted is not None:  # ADB is in voxels; where they are cubes, the same target serves
            target = Target(rims[other], np.ones_like(spacing))
        # From outside a mask, its nearest voxel is on its rim.
        stray += sum(piece.sum() for piece in target.distances(masks[this] & ~masks[other])) / target.spacing[0]
    adb = {"adb": float(stray / (np.count_nonzero(prediction) + np.count_nonzero(reference)))}
    if not measurable:
        return dict.fromkeys(() if surfaces[1].any() else (*DISTANCE_SCORES, "surface_dice")) | adb
    distances = np.concatenate(gaps)
    return {
        "hausdorff": float(distances.max()),
        "hd95": float(np.percentile(distances, 95)),
        "surface_distance": float(distances.mean()),
        "surface_dice": float(np.mean(distances <= tolerance * (1 + ROUNDING))),
        **adb,
    }


def distance_penalties(shape: tuple[int, ...], spacing: np.ndarray) -> dict[str, float]:
    """The image's diagonal, for when one mask is empty: finite, and worse than any distance that can be measured."""
    diagonals = dict.fromkeys(DISTANCE_SCORES, math.hypot(*(spacing * shape))) | {"adb": math.hypot(*shape)}
    return diagonals | {"surface_dice": 0.0}


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels of `mask` that share a face with the outside, or lie on the array's edge."""
    interior = mask.copy()
    for axis in range(mask.ndim):
        inner, whole = interior.swapaxes(0, axis), mask.swapaxes(0, axis)
        inner[1:] &= whole[:-1]
        inner[:-1] &= whole[1:]
        inner[0] = inner[-1] = False
    return mask ^ interior
