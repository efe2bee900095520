"""Completing a task from the data, the hardware and the budget."""

from monai_convformer.data.planning.budget import Budget
from monai_convformer.data.planning.ceiling import fine_enough
from monai_convformer.data.planning.content import label_conflicts
from monai_convformer.data.planning.plan import plan
from monai_convformer.data.planning.summary import describe, own_grid

__all__ = ["Budget", "describe", "fine_enough", "label_conflicts", "own_grid", "plan"]
