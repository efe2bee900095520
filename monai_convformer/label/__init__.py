"""MONAI Label. Only `app`, `server` and `serve` need it installed."""

from monai_convformer.label.result import ForMonaiLabeld

__all__ = ["ForMonaiLabeld"]
