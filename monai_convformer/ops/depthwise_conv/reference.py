"""Depth-wise convolution in plain PyTorch: the oracle for the kernels, their fallback, and what is exported."""

import torch
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.ops.runtime.levels import split_levels


def reference(tokens: Tensor, shapes: list[list[int]], weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = weight.to(tokens.dtype)
    if bias is not None:
        bias = bias.to(tokens.dtype)
    # int() because a tracer hands out sizes as tensors, and a convolution's settings must be constants.
    padding = [int(side) // 2 for side in weight.shape[2:]]
    groups = int(weight.size(0))
    outs: list[Tensor] = []
    for level in split_levels(tokens, shapes):
        if level.dim() == 4:
            out = F.conv2d(level, weight, bias, padding=padding, groups=groups)
        else:
            # cuDNN's channels-last 3D path takes the groups one at a time, and is many times slower.
            out = F.conv3d(level.contiguous() if level.is_cuda else level, weight, bias, padding=padding, groups=groups)
        outs.append(out.flatten(2).transpose(1, 2))
    return torch.cat(outs, 1).to(tokens.dtype)


def example(shapes: list[list[int]], tokens: int, generator: torch.Generator) -> list[Tensor]:
    """Small random arguments."""
    sizes = [(2, tokens, 32), (32, 1, *[3] * len(shapes[0])), (32,)]
    return [torch.randn(size, generator=generator) for size in sizes]
