"""Segmentation scores per case and class, and their means. `docs/scores.md` has the definitions."""

from monai_convformer.metrics.bootstrap import intervals
from monai_convformer.metrics.case import SCORES, STATUSES, score_case
from monai_convformer.metrics.overlap import dice_per_class
from monai_convformer.metrics.summary import summarise

__all__ = ["SCORES", "STATUSES", "dice_per_class", "intervals", "score_case", "summarise"]
