"""ConvFormer and its parts."""

from .convformer import ConvFormer
from .presets import PRESETS, VARIANTS, Architecture

__all__ = ["PRESETS", "VARIANTS", "Architecture", "ConvFormer"]
