"""The residual-shaped hybrid stem and the additional multi-scale encoder (Section 2.2)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from monai_convformer.networks.blocks import ConvNormAct, StackedConvs
from monai_convformer.networks.detrans import EnhancedDeTrans
from monai_convformer.networks.presets import Architecture, Variant
from monai_convformer.networks.tokens import to_map, to_tokens


class HybridStem(nn.Module):
    """A strided convolution and stacked convolutions for local features, plus an Enhanced DeTrans for global ones."""

    def __init__(
        self,
        index: int,
        kernel: Sequence[int],
        stride: Sequence[int],
        size: Architecture,
        variant: Variant,
        backend: str,
    ) -> None:
        super().__init__()
        inputs, width = size.widths[index : index + 2]
        self.down = ConvNormAct(inputs, width, kernel, stride, backend)
        self.convs = StackedConvs(width, kernel, size.blocks[index], backend, variant.residuals)
        self.detrans = (
            EnhancedDeTrans(width, 1, size.layers[index], size.heads[index], kernel, size, variant, backend)
            if variant.detrans and index >= size.first_attended
            else None
        )
        self.residuals = variant.residuals

    def forward(self, x: Tensor) -> Tensor:
        x = self.convs(self.down(x))
        if self.detrans is not None:
            shape = list(x.shape[2:])
            context = to_map(self.detrans(to_tokens(x), [shape]), shape)
            x = x + context if self.residuals else context
        return x


class MultiScaleEncoder(nn.Module):
    """One Enhanced DeTrans over the outputs of the attended hybrid stems together, added back to each of them."""

    def __init__(self, kernel: Sequence[int], size: Architecture, variant: Variant, backend: str) -> None:
        super().__init__()
        self.first = size.first_attended
        widths, shared = size.widths[1 + self.first :], size.encoder_width
        self.into = nn.ModuleList(nn.Identity() if w == shared else nn.Linear(w, shared) for w in widths)
        self.detrans = EnhancedDeTrans(
            shared, len(widths), size.layers[-1], size.heads[-1], kernel, size, variant, backend
        )
        self.back = nn.ModuleList(nn.Identity() if w == shared else nn.Linear(shared, w) for w in widths)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        outputs, maps = maps[: self.first], maps[self.first :]
        shapes = [list(x.shape[2:]) for x in maps]
        levels = []
        for i, into in enumerate(self.into):
            levels.append(into(to_tokens(maps[i])))
        encoded = self.detrans(torch.cat(levels, dim=1), shapes).split([x.shape[1] for x in levels], dim=1)
        for i, back in enumerate(self.back):
            outputs.append(maps[i] + to_map(back(encoded[i]), shapes[i]))
        return outputs
