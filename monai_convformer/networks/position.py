"""Enhanced positional encoding (Eq. 3-5)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from monai_convformer.networks.blocks import DepthwiseConv
from monai_convformer.ops.runtime.dispatch import is_eager_cpu_work, remembered


def sinusoid(shape: list[int], width: int, device: torch.device) -> Tensor:
    """Eq. 3 and 4 for each axis, side by side: (tokens, width). Channels that the axes cannot share stay zero."""
    pairs = width // (2 * len(shape))
    frequencies = torch.exp(torch.arange(pairs, device=device) * (-math.log(10000.0) / pairs))
    tables = []
    for axis, side in enumerate(shape):
        angles = torch.arange(side, device=device)[:, None] * frequencies
        table = torch.stack([angles.sin(), angles.cos()], dim=-1)
        along_axis = [side if other == axis else 1 for other in range(len(shape))]
        tables.append(table.view(along_axis + [-1]).expand(shape + [-1]))  # noqa: RUF005 (TorchScript)
    return F.pad(torch.cat(tables, dim=-1).flatten(0, -2), [0, width - 2 * pairs * len(shape)])


class ConvPosition(nn.Module):
    """The learned branch of Eq. 5: ReLU(BN(DW Conv(x)))."""

    def __init__(self, width: int, kernel: Sequence[int], backend: str) -> None:
        super().__init__()
        self.conv = DepthwiseConv(width, kernel, bias=False, backend=backend)
        self.norm = nn.BatchNorm1d(width)
        nn.init.kaiming_uniform_(self.conv.weight)

    def forward(self, tokens: Tensor, shapes: list[list[int]]) -> Tensor:
        return self.norm(self.conv(tokens, shapes).flatten(0, 1)).relu().view_as(tokens)


class PositionalEncoding(nn.Module):
    """Eq. 5, plus a learned vector that tells the levels apart. Without `enhanced` the learned branch is absent."""

    def __init__(self, width: int, levels: int, kernel: Sequence[int], enhanced: bool, backend: str) -> None:
        super().__init__()
        self.level = nn.Parameter(torch.zeros(levels, width))
        self.learned = ConvPosition(width, kernel, backend) if enhanced else None
        self.backend = backend

    def forward(self, tokens: Tensor, shapes: list[list[int]]) -> Tensor:
        fixed = [self._sinusoid(tokens, shape) + self.level[i] for i, shape in enumerate(shapes)]
        position = torch.cat(fixed).to(tokens.dtype)
        if self.learned is not None:
            position = position + self.learned(tokens, shapes)
        return position

    def _sinusoid(self, tokens: Tensor, shape: list[int]) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
            if is_eager_cpu_work(self.backend, tokens):
                return remembered(sinusoid, shape, tokens.shape[-1], tokens.device)
        return sinusoid(shape, tokens.shape[-1], tokens.device)
