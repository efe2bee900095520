"""Completing a task from the data, the hardware and the budget."""

from monai_convformer.data.planning.content import label_conflicts
from monai_convformer.data.planning.plan import describe, plan
from monai_convformer.data.planning.recipes import choose_preset

__all__ = ["choose_preset", "describe", "label_conflicts", "plan"]
