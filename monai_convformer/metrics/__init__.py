"""Segmentation scores per case and class, their means and differences. `docs/scores.md` has the definitions."""

from monai_convformer.metrics.bootstrap import intervals
from monai_convformer.metrics.case import SCORES, STATUSES, score_case, score_structures
from monai_convformer.metrics.distance import TOLERANCE
from monai_convformer.metrics.overlap import dice_per_class
from monai_convformer.metrics.paired import differences
from monai_convformer.metrics.summary import summarise

__all__ = [
    "SCORES",
    "STATUSES",
    "TOLERANCE",
    "dice_per_class",
    "differences",
    "intervals",
    "score_case",
    "score_structures",
    "summarise",
]
