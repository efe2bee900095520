"""Fused operators, each with a plain PyTorch reference."""

from monai_convformer.ops.convolution.op import convolution
from monai_convformer.ops.deformable_attention.op import deformable_attention
from monai_convformer.ops.depthwise_conv.op import depthwise_conv
from monai_convformer.ops.norm_act.op import NormAct
from monai_convformer.ops.runtime.dispatch import BACKENDS
from monai_convformer.ops.transposed_convolution.op import transposed_convolution
from monai_convformer.ops.upsampled_argmax.op import upsampled_argmax

__all__ = [
    "BACKENDS",
    "NormAct",
    "convolution",
    "deformable_attention",
    "depthwise_conv",
    "transposed_convolution",
    "upsampled_argmax",
]
