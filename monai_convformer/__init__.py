"""ConvFormer for MONAI: a CNN and deformable-Transformer network, and a bundle that trains and runs it.

torch is imported on first use, so that `convformer --help` answers at once.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_convformer.api import compare, crossval, evaluate, predict, train
from monai_convformer.utils.errors import UserError

if TYPE_CHECKING:
    from monai_convformer.networks import ConvFormer
    from monai_convformer.workflows import Predictor

__version__ = "0.4.1"
__all__ = ["ConvFormer", "UserError", "compare", "crossval", "evaluate", "load", "predict", "train"]


def load(
    model: str | Path | Sequence[str | Path] = "isic2017",
    device: str | None = None,
    *,
    mirror: bool = False,
    keep_largest: bool = True,
    any_scan: bool = False,
    amp: bool = True,
) -> "Predictor":
    """A shipped model, a run's folder or an ensemble of several, as a function from an image to its mask."""
    from monai_convformer.workflows import Predictor

    return Predictor.load(
        model=model, device=device, mirror=mirror, keep_largest=keep_largest, any_scan=any_scan, amp=amp
    )


def __getattr__(name: str) -> Any:
    if name != "ConvFormer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from monai_convformer.networks import ConvFormer

    return ConvFormer


def __dir__() -> list[str]:
    """MONAI finds `"_target_": "ConvFormer"` by listing the members of imported modules."""
    return sorted({*globals(), *__all__})
