"""Fused operators on flattened multi-level feature maps, in 2D and 3D."""

from monai_convformer.ops.deformable_attention import deformable_attention
from monai_convformer.ops.depthwise_conv import depthwise_conv
from monai_convformer.ops.dispatch import BACKENDS

__all__ = ["BACKENDS", "deformable_attention", "depthwise_conv"]
