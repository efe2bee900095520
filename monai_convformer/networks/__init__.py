"""ConvFormer and its parts."""

from monai_convformer.networks.convformer import ConvFormer
from monai_convformer.networks.presets import PRESETS, VARIANTS, Architecture

__all__ = ["PRESETS", "VARIANTS", "Architecture", "ConvFormer"]
