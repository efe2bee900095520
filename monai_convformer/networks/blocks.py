"""Small layers that the encoder and the decoder share."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.networks.blocks import Convolution
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops import depthwise_conv


class Recomputable(nn.Module):
    """A module that, with `checkpointing` set, computes its activations again in the backward pass."""

    checkpointing = False

    def __call__(self, *args: Any) -> Any:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(super().__call__, *args, use_reentrant=False)
        return super().__call__(*args)


def conv_norm_act(inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int] | int = 1) -> nn.Module:
    activation = ("leakyrelu", {"inplace": True})
    return Convolution(len(kernel), inputs, outputs, stride, kernel, act=activation, norm="batch", bias=False)


class StackedConvs(Recomputable):
    """Convolutions of one width, each with a residual connection."""

    def __init__(self, width: int, kernel: Sequence[int], depth: int, residuals: bool = True) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv_norm_act(width, width, kernel) for _ in range(depth))
        self.residuals = residuals

    def forward(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = x + conv(x) if self.residuals else conv(x)
        return x


class DepthwiseConv(nn.Module):
    """One depth-wise convolution over every level of a token sequence. It starts as the identity."""

    def __init__(self, width: int, kernel: Sequence[int], bias: bool, backend: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.dirac_(torch.empty(width, 1, *kernel), groups=width))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None
        self.backend = backend

    def forward(self, tokens: Tensor, shapes: list[list[int]]) -> Tensor:
        return depthwise_conv(tokens, shapes, self.weight, self.bias, self.backend)
