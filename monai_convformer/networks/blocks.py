"""Small layers that the encoder and the decoder share."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.networks.layers import Conv, same_padding
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from monai_convformer.ops import NormAct, can_fold, convolution, depthwise_conv, folded_conv


def use_channels_last(network: nn.Module, dims: int) -> None:
    """Channels-last weights make every feature map channels-last, which is also the layout of tokens."""
    layout = torch.channels_last if dims == 2 else torch.channels_last_3d
    for module in network.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            module.to(memory_format=layout)  # type: ignore[call-overload]


class Recomputable(nn.Module):
    """A module that, with `checkpointing` set, computes its activations again in the backward pass."""

    checkpointing = False

    def __call__(self, *args: Any) -> Any:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(super().__call__, *args, use_reentrant=False)
        return super().__call__(*args)


class ConvNormAct(nn.Module):
    """A convolution, batch normalisation and a leaky ReLU, added to `skip` if there is one."""

    def __init__(self, inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int], backend: str) -> None:
        super().__init__()
        self.conv = Conv[Conv.CONV, len(kernel)](inputs, outputs, kernel, stride, same_padding(kernel), bias=False)
        self.adn = NormAct(len(kernel), outputs, backend)
        self.backend = backend

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
            if can_fold(x, self.conv, self.adn.N, self.backend):
                out = folded_conv(x, self.conv, self.adn.N, self.adn.A.negative_slope)
                return out if skip is None else out.add_(skip)
        return self.adn(convolution(x, self.conv.weight, list(self.conv.stride), self.backend), skip)


class StackedConvs(Recomputable):
    """Convolutions of one width, each with a residual connection."""

    def __init__(self, width: int, kernel: Sequence[int], depth: int, backend: str, residuals: bool = True) -> None:
        super().__init__()
        self.convs = nn.ModuleList(ConvNormAct(width, width, kernel, [1] * len(kernel), backend) for _ in range(depth))
        self.residuals = residuals

    def forward(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = conv(x, x if self.residuals else None)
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
