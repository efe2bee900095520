"""Every score of one case."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from monai_convformer.metrics.distance import DISTANCE_SCORES, distance_penalties, distance_scores
from monai_convformer.metrics.overlap import OVERLAP_SCORES, count

SCORES = OVERLAP_SCORES + DISTANCE_SCORES
STATUSES = ("found", "missed", "false_alarm", "absent")


def score_case(
    prediction: ArrayLike, reference: ArrayLike, classes: Sequence[str], spacing: Sequence[float]
) -> list[dict[str, Any]]:
    """Scores a 2D or 3D class map against its reference on the same grid.

    Args:
        prediction, reference: integer maps, in which 0 is the background.
        classes: the names of classes 1 to N.
        spacing: the size of a voxel along each array axis, which sets the unit of distances and volumes.

    Returns:
        A row for each class: `class`, the `SCORES`, `reference_volume`, `predicted_volume`, and `status`, one of
        `STATUSES`. The scores of an `absent` class are None.
    """
    prediction, reference, voxel = np.asarray(prediction), np.asarray(reference), np.asarray(spacing, np.float64)
    if reference.ndim not in (2, 3):
        raise ValueError(f"Class maps must be 2D or 3D, but the reference has shape {reference.shape}.")
    if voxel.shape != (reference.ndim,) or not (np.isfinite(voxel) & (voxel > 0)).all():
        raise ValueError(f"The spacing must be {reference.ndim} positive numbers, not {voxel.tolist()}.")
    counts = count(prediction, reference, len(classes))
    if np.isfortran(reference):  # as NIfTI is read; no score depends on the order of the axes
        prediction, reference, voxel = prediction.T, reference.T, voxel[::-1]
    maps = [np.ascontiguousarray(labels, np.min_scalar_type(len(classes))) for labels in (prediction, reference)]
    boxes = [ndimage.find_objects(labels, len(classes)) for labels in maps]

    rows = []
    for label, (name, tally, *pair) in enumerate(zip(classes, counts, *boxes, strict=True), 1):
        row: dict[str, Any] = {"class": name, **dict.fromkeys(SCORES)}
        if tally.status == "found":
            box = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(*pair, strict=True))
            row |= tally.scores() | distance_scores(maps[0][box] == label, maps[1][box] == label, voxel)
        elif tally.status != "absent":
            row |= tally.scores() | distance_penalties(reference.shape, voxel)
        row["reference_volume"] = tally.reference * float(voxel.prod())
        row["predicted_volume"] = tally.predicted * float(voxel.prod())
        rows.append(row | {"status": tally.status})
    return rows
