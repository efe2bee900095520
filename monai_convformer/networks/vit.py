"""The first layers of a Vision Transformer, in the form of DINOv2 (Oquab et al., arXiv 2304.07193)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from monai_convformer.networks.blocks import Recomputable
from monai_convformer.networks.tokens import to_tokens

EPSILON = 1e-6


@dataclass(frozen=True)
class Backbone:
    """The shape of a published Vision Transformer, and how much of it is used."""

    width: int
    heads: int
    hidden: int  # the width within each feed-forward module
    patch: int  # the side of a token, in its own pixels
    grid: int  # the side of its table of positions, in tokens
    extra_tokens: int  # the class token and any registers
    taps: tuple[int, ...]  # the layers, from 1, whose outputs are read; those after the last are left out
    frozen: int  # so many layers are not trained, and neither is the embedding
    stride: int  # the side of a token in our pixels: the image is resized by patch / stride

    def __post_init__(self) -> None:
        sizes = (self.width, self.heads, self.hidden, self.patch, self.grid, self.stride, *self.taps)
        if not self.taps or min(sizes) < 1 or min(self.extra_tokens, self.frozen) < 0 or self.width % self.heads:
            raise ValueError("needs positive sizes, at least one of taps, and heads that divide width.")


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.device.type == "cpu" and query.dtype == torch.bfloat16:  # where torch's fused kernel is 3 times slower
        return ((query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)).softmax(3) @ value
    return F.scaled_dot_product_attention(query, key, value)


class Layer(Recomputable):
    """Self-attention, then a feed-forward module, each normalised before and scaled after."""

    def __init__(self, size: Backbone) -> None:
        super().__init__()
        self.heads, width = size.heads, size.width
        self.norm1, self.norm2 = nn.LayerNorm(width, EPSILON), nn.LayerNorm(width, EPSILON)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, size.hidden), nn.Linear(size.hidden, width)
        self.scale1, self.scale2 = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (
            self.qkv(self.norm1(tokens)).unflatten(2, [3, self.heads, -1]).permute(2, 0, 3, 1, 4).unbind()
        )
        attended = attend(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.scale1 * self.out(attended)
        return tokens + self.scale2 * self.fc2(F.gelu(self.fc1(self.norm2(tokens))))


class VisionTransformer(nn.Module):
    def __init__(self, size: Backbone) -> None:
        super().__init__()
        self.patch, self.stride, self.taps = size.patch, size.stride, [*size.taps]
        self.embedding = nn.Conv2d(3, size.width, size.patch, size.patch)
        self.positions = nn.Parameter(torch.zeros(1, size.width, size.grid, size.grid))
        self.extra_tokens = nn.Parameter(torch.zeros(1, size.extra_tokens, size.width))
        self.layers = nn.ModuleList(Layer(size) for _ in range(max(size.taps)))
        self.requires_grad_(False)
        self.layers[size.frozen :].requires_grad_(True)

    def forward(self, image: Tensor) -> Tensor:
        """(B, 3, *shape) to the tapped layers' normalised outputs, side by side: (B, *shape / stride, taps x width)."""
        grid = [max(1, (side + self.stride // 2) // self.stride) for side in image.shape[2:]]
        image = F.interpolate(image, [side * self.patch for side in grid], mode="bilinear")
        tokens = to_tokens(self.embedding(image) + F.interpolate(self.positions, grid, mode="bicubic"))
        tokens = torch.cat([self.extra_tokens.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        tapped = []
        for index, layer in enumerate(self.layers):
            tokens = layer(tokens)
            if index + 1 in self.taps:
                tapped.append(F.layer_norm(tokens[:, self.extra_tokens.shape[1] :], [self.positions.shape[1]]))
        return torch.cat(tapped, dim=2).unflatten(1, grid)
