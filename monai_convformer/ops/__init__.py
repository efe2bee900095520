"""Fused operators, each with a plain PyTorch reference."""

from monai_convformer.ops.convolution import convolution
from monai_convformer.ops.deformable_attention import deformable_attention
from monai_convformer.ops.depthwise_conv import depthwise_conv
from monai_convformer.ops.dispatch import BACKENDS
from monai_convformer.ops.norm_act import NormAct
from monai_convformer.ops.transposed_convolution import transposed_convolution
from monai_convformer.ops.upsampled_argmax import upsampled_argmax

__all__ = [
    "BACKENDS",
    "NormAct",
    "convolution",
    "deformable_attention",
    "depthwise_conv",
    "transposed_convolution",
    "upsampled_argmax",
]
