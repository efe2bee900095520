"""ConvFormer and its parts."""

from monai_convformer.networks.convformer import ConvFormer
from monai_convformer.networks.presets import PRESETS, VARIANTS, Architecture
from monai_convformer.networks.vit import Backbone, VisionTransformer

__all__ = ["PRESETS", "VARIANTS", "Architecture", "Backbone", "ConvFormer", "VisionTransformer"]
