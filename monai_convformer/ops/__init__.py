"""Fused operators, each with a plain PyTorch reference."""

from monai_convformer.ops.add_norm.op import add_norm
from monai_convformer.ops.convolution.op import convolution
from monai_convformer.ops.deformable_attention.op import deformable_attention
from monai_convformer.ops.depthwise_conv.op import depthwise_conv
from monai_convformer.ops.dice_sums.op import dice_sums
from monai_convformer.ops.folded_conv.op import can_fold, fixed_weights, folded_conv
from monai_convformer.ops.norm_act.op import NormAct
from monai_convformer.ops.runtime.dispatch import BACKENDS
from monai_convformer.ops.sample_patches.op import sample_patches
from monai_convformer.ops.softmax.op import softmax
from monai_convformer.ops.transposed_convolution.op import transposed_convolution
from monai_convformer.ops.upsampled_argmax.op import upsampled_argmax

__all__ = [
    "BACKENDS",
    "NormAct",
    "add_norm",
    "can_fold",
    "convolution",
    "deformable_attention",
    "depthwise_conv",
    "dice_sums",
    "fixed_weights",
    "folded_conv",
    "sample_patches",
    "softmax",
    "transposed_convolution",
    "upsampled_argmax",
]
