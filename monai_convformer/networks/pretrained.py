"""A pretrained backbone beside our own encoder: what it is shown, and what each hybrid stem takes from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from monai_convformer.networks.vit import Backbone, VisionTransformer


class PretrainedEncoder(nn.Module):
    """The backbone expects red, green and blue at about zero mean and unit spread. `standardise` makes a patch so."""

    colours: Tensor

    def __init__(self, channels: int, widths: Sequence[int], standardise: bool = False, **backbone: Any) -> None:
        super().__init__()
        self.standardise, size = standardise, Backbone(**backbone)
        self.register_buffer("colours", colour_mix(channels)[..., None, None], persistent=False)
        self.backbone = VisionTransformer(size)
        self.joins = nn.ModuleList(nn.Linear(len({*size.taps}) * size.width, width) for width in widths)

    def forward(self, image: Tensor) -> list[Tensor]:
        """A map of each of `widths`, on the backbone's grid."""
        if self.standardise:
            centred = image.float() - image.float().mean([2, 3], keepdim=True)
            image = centred * (centred.square().mean([2, 3], keepdim=True) + 1e-8).rsqrt()
        features = self.backbone(F.conv2d(image, self.colours))
        return [join(features).permute(0, 3, 1, 2) for join in self.joins]


def colour_mix(channels: int) -> Tensor:
    """(3, channels): fewer channels than colours are repeated, and more are dealt out and averaged."""
    count = min(3, channels)
    mix = (torch.arange(3)[:, None] % count == torch.arange(channels) % count).float()
    return mix / mix.sum(1, keepdim=True)


def add_resized(x: Tensor, other: Tensor) -> Tensor:
    return x + F.interpolate(other, list(x.shape[2:]), mode="bilinear").to(x.dtype)
