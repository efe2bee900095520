"""ConvFormer for MONAI: a CNN and deformable-Transformer network, and a bundle that trains and runs it."""

from pathlib import Path
from typing import TYPE_CHECKING

from .errors import UserError
from .networks import ConvFormer

if TYPE_CHECKING:
    from .workflows import Segmenter

__version__ = "0.1.0"
__all__ = ["ConvFormer", "UserError", "load"]


def load(model: str | Path = "isic2017", device: str | None = None) -> "Segmenter":
    """A shipped model or a run's folder, as a function from an image file to its mask."""
    from .workflows import Segmenter  # the network alone must not need the workflows' dependencies

    return Segmenter(model, device)
