"""Scores that need only counts of voxels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

OVERLAP_SCORES = ("dice", "iou", "precision", "recall", "f1", "specificity")
CHUNK = 2**18  # counting widens its input to 64 bits, so it is given a piece at a time


class Counts(NamedTuple):
    """How many voxels one class has in the prediction, in the reference and in both, and how many the image has."""

    predicted: int
    reference: int
    shared: int
    total: int

    @property
    def status(self) -> str:
        if self.reference:
            return "found" if self.predicted else "missed"
        return "false_alarm" if self.predicted else "absent"

    def scores(self) -> dict[str, float]:
        """The overlap scores of a class that is not absent."""
        union = self.predicted + self.reference - self.shared
        negatives = self.total - self.reference
        dice = 2 * self.shared / (self.predicted + self.reference)
        return {
            "dice": dice,
            "iou": self.shared / union,
            "precision": self.shared / max(self.predicted, 1),
            "recall": self.shared / max(self.reference, 1),
            "f1": dice,
            "specificity": (self.total - union) / negatives if negatives else 1.0,
        }


def dice_per_class(prediction: ArrayLike, reference: ArrayLike, num_classes: int) -> np.ndarray:
    """Dice of each foreground class, 1 to `num_classes`.

    A class that is in neither map has no score: it is NaN, so average with `np.nanmean`.
    """
    counts = count(np.asarray(prediction), np.asarray(reference), num_classes)
    return np.array([np.nan if each.status == "absent" else each.scores()["dice"] for each in counts])


def count(prediction: np.ndarray, reference: np.ndarray, num_classes: int) -> list[Counts]:
    """The counts of classes 1 to `num_classes`, in one pass over two integer maps."""
    check_maps(prediction, reference, num_classes)
    table = np.zeros((3, num_classes + 1), np.int64)
    for left, right in np.nditer((prediction, reference), ("external_loop", "buffered"), buffersize=CHUNK):
        foreground = (left != 0) | (right != 0)
        left, right = left[foreground], right[foreground]
        for row, voxels in zip(table, (left, right, left[left == right]), strict=True):
            row += np.bincount(voxels.astype(np.intp), minlength=len(row))
    return [Counts(predicted, wanted, shared, reference.size) for predicted, wanted, shared in table.T[1:].tolist()]


def check_maps(prediction: np.ndarray, reference: np.ndarray, num_classes: int) -> None:
    if prediction.shape != reference.shape:
        raise ValueError(f"The prediction has shape {prediction.shape}, but the reference has {reference.shape}.")
    for name, labels in (("prediction", prediction), ("reference", reference)):
        if labels.dtype.kind not in "biu":
            raise ValueError(f"The {name} must hold integer classes, not {labels.dtype}.")
        for value in (int(labels.min()), int(labels.max())):
            if not 0 <= value <= num_classes:
                raise ValueError(f"The {name} holds class {value}, but classes go from 0 to {num_classes}.")
