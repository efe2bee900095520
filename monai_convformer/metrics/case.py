"""Every score of one case."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from monai_convformer.metrics.boxes import Box, around, class_boxes
from monai_convformer.metrics.distance import DISTANCE_SCORES, TOLERANCE, distance_penalties, distance_scores
from monai_convformer.metrics.lesions import LESION_COUNTS, LESION_SCORES, lesion_scores
from monai_convformer.metrics.overlap import OVERLAP_SCORES, Counts, check_maps
from monai_convformer.metrics.volume import VOLUME_SCORES, volume_scores
from monai_convformer.utils.storage import digest

SCORES = (*OVERLAP_SCORES, *DISTANCE_SCORES, "surface_dice", *LESION_SCORES, *VOLUME_SCORES)
ERRORS = DISTANCE_SCORES + VOLUME_SCORES  # at best 0; the other scores are at best 1
STATUSES = ("found", "missed", "false_alarm", "absent", "unknown")
COLUMNS = ("class", *SCORES, "reference_volume", "predicted_volume", "status", *LESION_COUNTS, "reference_id")


def score_case(
    prediction: ArrayLike,
    reference: ArrayLike,
    classes: Sequence[str],
    spacing: Sequence[float],
    tolerance: float = TOLERANCE,
    counted: ArrayLike | None = None,
) -> list[dict[str, Any]]:
    """Scores a 2D or 3D class map against its reference on the same grid.

    Args:
        prediction, reference: integer maps, in which 0 is the background.
        classes: the names of classes 1 to N.
        spacing: the size of a voxel along each array axis, which sets the unit of distances and volumes.
        tolerance: of the surface Dice, in that unit.
        counted: a mask of the voxels that were labelled. What the maps hold elsewhere changes no score.

    Returns:
        A row of the `COLUMNS` for each class. Its `status` is one of `STATUSES`, and equal references have an equal
        `reference_id`. The scores of an `absent` class are None.
    """
    scorer = _Scorer(np.shape(reference), spacing, tolerance, counted)
    return scorer.rows(np.asarray(prediction), np.asarray(reference), classes)


def score_structures(
    predictions: Sequence[ArrayLike],
    references: Sequence[ArrayLike | None],
    classes: Sequence[str],
    spacing: Sequence[float],
    tolerance: float = TOLERANCE,
    counted: ArrayLike | None = None,
) -> list[dict[str, Any]]:
    """As `score_case`, for one boolean mask of each class. They may overlap.

    A reference of None was not drawn. Its row has the status `unknown`, and no scores.
    """
    scorer, rows = _Scorer(np.shape(predictions[0]), spacing, tolerance, counted), []
    for prediction, reference, name in zip(predictions, references, classes, strict=True):
        if reference is None:
            rows.append(dict.fromkeys(COLUMNS) | {"class": name, "status": "unknown"})
        else:
            rows += scorer.rows(np.asarray(prediction), np.asarray(reference), [name])
    return rows


class _Scorer:
    """What the classes of a case share."""

    def __init__(
        self, shape: tuple[int, ...], spacing: Sequence[float], tolerance: float, counted: ArrayLike | None
    ) -> None:
        self.shape, self.voxel, self.tolerance = shape, np.asarray(spacing, np.float64), tolerance
        if len(shape) not in (2, 3):
            raise ValueError(f"Class maps must be 2D or 3D, not of shape {shape}.")
        if self.voxel.shape != (len(shape),) or not (np.isfinite(self.voxel) & (self.voxel > 0)).all():
            raise ValueError(f"The spacing must be {len(shape)} positive numbers, not {self.voxel.tolist()}.")
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"The tolerance must be a distance of 0 or more, not {tolerance}.")
        self.counted = None if counted is None else np.asarray(counted, bool)
        self.total = math.prod(shape) if self.counted is None else int(np.count_nonzero(self.counted))

    def rows(self, prediction: np.ndarray, reference: np.ndarray, classes: Sequence[str]) -> list[dict[str, Any]]:
        for name, array in (("prediction", prediction), ("reference", reference), ("counted mask", self.counted)):
            if array is not None and array.shape != self.shape:
                raise ValueError(f"The {name} has shape {array.shape}, but the case has {self.shape}.")
        if self.counted is not None:
            prediction, reference = prediction * self.counted, reference * self.counted
        check_maps(prediction, reference, len(classes))
        boxes = [class_boxes(labels, len(classes)) for labels in (prediction, reference)]
        rows = []
        for label, (name, *pair) in enumerate(zip(classes, *boxes, strict=True), 1):
            box, own = around(pair, len(self.shape)), around(pair[1:], len(self.shape))
            bits = np.packbits((reference[own] == label).ravel("F"))
            identity = digest(str([*self.shape, *(side.start for side in own), *reference[own].shape]), bits.tobytes())
            scores = self._scores(prediction[box] == label, reference[box] == label, box)
            rows.append(dict.fromkeys(COLUMNS) | {"class": name, **scores, "reference_id": identity})
        return rows

    def _scores(self, prediction: np.ndarray, reference: np.ndarray, box: Box) -> dict[str, Any]:
        # No score depends on the order of the axes, so they are taken as they lie in memory.
        order = np.argsort(np.negative(reference.strides), kind="stable")
        prediction, reference = (np.ascontiguousarray(mask.transpose(order)) for mask in (prediction, reference))
        voxel, counted = self.voxel[order], None if self.counted is None else self.counted[box].transpose(order)

        sizes = (int(np.count_nonzero(mask)) for mask in (prediction, reference, prediction & reference))
        tally = Counts._make((*sizes, self.total))
        predicted, true = (count * float(self.voxel.prod()) for count in (tally.predicted, tally.reference))
        row: dict[str, Any] = {"reference_volume": true, "predicted_volume": predicted, "status": tally.status}
        if tally.status == "absent":
            return row | dict.fromkeys(LESION_COUNTS, 0)
        row |= tally.scores() | volume_scores(predicted, true) | lesion_scores(prediction, reference, voxel)
        row |= distance_penalties(self.shape, self.voxel)
        if tally.status == "found":
            row |= distance_scores(prediction, reference, voxel, self.tolerance, counted)
        return row
