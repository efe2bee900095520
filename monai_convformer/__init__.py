"""ConvFormer for MONAI: a CNN and deformable-Transformer network, and a bundle that trains and runs it."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_convformer.utils.errors import UserError
from monai_convformer.utils.startup import exit_quickly, importing, program

if TYPE_CHECKING:
    from monai_convformer.networks import ConvFormer
    from monai_convformer.workflows import Segmenter

__version__ = "0.2.0"
__all__ = ["ConvFormer", "UserError", "load"]


def load(
    model: str | Path | Sequence[str | Path] = "isic2017",
    device: str | None = None,
    *,
    mirror: bool = False,
    keep_largest: bool = True,
) -> "Segmenter":
    """A shipped model, a run's folder or an ensemble of several, as a function from an image to its mask."""
    from monai_convformer.workflows import Segmenter  # the network alone must not need the workflows' dependencies

    return Segmenter(model, device=device, mirror=mirror, keep_largest=keep_largest)


def __getattr__(name: str) -> Any:
    if name != "ConvFormer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".networks", __name__).ConvFormer


# MONAI finds "_target_": "ConvFormer" only in imported modules. The command puts this off, to answer --help at once.
if program() != "convformer":
    with importing():
        importlib.import_module(".networks", __name__)
if program() in ("convformer", "monai.bundle.__main__"):
    exit_quickly()
