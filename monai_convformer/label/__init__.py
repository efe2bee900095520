"""Our MONAI Label app and its server. All but `uncertainty` need MONAI Label installed."""

from monai_convformer.workflows import ForMonaiLabeld  # stored runs' configs name it here

__all__ = ["ForMonaiLabeld"]
