"""MONAI Label. Only `app`, `server` and `serve` need it installed."""

from .result import ForMonaiLabeld

__all__ = ["ForMonaiLabeld"]
