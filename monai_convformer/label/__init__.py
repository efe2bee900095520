"""Our MONAI Label app and its server. Only `app`, `server` and `serve` need MONAI Label installed."""

from monai_convformer.workflows import ForMonaiLabeld  # stored runs' configs name it here

__all__ = ["ForMonaiLabeld"]
