"""Completing a task from the data, the hardware and the budget."""

from .content import label_conflicts
from .plan import describe, plan
from .recipes import choose_preset

__all__ = ["choose_preset", "describe", "label_conflicts", "plan"]
