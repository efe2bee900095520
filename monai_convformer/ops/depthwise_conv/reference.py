"""Depth-wise convolution in plain PyTorch: the oracle for the kernels, their fallback, and what is exported."""

import torch
from torch import Tensor

from monai_convformer.ops.convolution.reference import reference as convolve
from monai_convformer.ops.runtime.levels import split_levels


def reference(tokens: Tensor, shapes: list[list[int]], weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = weight.to(tokens.dtype)
    if bias is not None:
        bias = bias.to(tokens.dtype)
    groups = int(weight.size(0))  # a tracer hands out sizes as tensors
    outs: list[Tensor] = []
    for level in split_levels(tokens, shapes):
        # cuDNN's channels-last 3D path takes the groups one at a time, and is many times slower.
        source = level.contiguous() if level.is_cuda and level.dim() == 5 else level
        out = convolve(source, weight, [1] * (level.dim() - 2), bias, groups)
        outs.append(out.flatten(2).transpose(1, 2))
    return torch.cat(outs, 1).to(tokens.dtype)


def example(shapes: list[list[int]], tokens: int, generator: torch.Generator) -> list[Tensor]:
    """Small random arguments."""
    sizes = [(2, tokens, 32), (32, 1, *[3] * len(shapes[0])), (32,)]
    return [torch.randn(size, generator=generator) for size in sizes]
