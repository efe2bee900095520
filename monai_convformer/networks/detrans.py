"""Enhanced DeTrans (Section 2.1)."""

from collections.abc import Sequence

from torch import Tensor, nn

from monai_convformer.networks.attention import DeformableSelfAttention
from monai_convformer.networks.blocks import DepthwiseConv, Recomputable
from monai_convformer.networks.position import PositionalEncoding
from monai_convformer.networks.presets import Architecture, Variant
from monai_convformer.ops import add_norm


class AddNorm(nn.LayerNorm):
    """LN(x + dropout(update))."""

    def __init__(self, width: int, dropout: float, backend: str) -> None:
        super().__init__(width)
        self.dropout, self.backend = nn.Dropout(dropout), backend

    def forward(self, x: Tensor, update: Tensor) -> Tensor:  # type: ignore[override]
        return add_norm(x, self.dropout(update), self.weight, self.bias, self.eps, self.backend)


class ConvFeedForward(nn.Module):
    """Eq. 1, then the depth-wise convolution of Eq. 2, which all levels share."""

    def __init__(self, width: int, kernel: Sequence[int], size: Architecture, conv: bool, backend: str) -> None:
        super().__init__()
        hidden = width * size.expansion
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        self.norm = AddNorm(width, size.dropout, backend)
        self.conv = DepthwiseConv(width, kernel, bias=True, backend=backend) if conv else None

    def forward(self, tokens: Tensor, shapes: list[list[int]]) -> Tensor:
        tokens = self.norm(tokens, self.mlp(tokens))
        if self.conv is not None:
            tokens = self.conv(tokens, shapes)
        return tokens


class DeTransLayer(Recomputable):
    """Deformable self-attention, then the feed-forward module."""

    def __init__(self, attention: DeformableSelfAttention, norm: AddNorm, feed_forward: ConvFeedForward) -> None:
        super().__init__()
        self.attention, self.norm, self.feed_forward = attention, norm, feed_forward

    def forward(self, tokens: Tensor, position: Tensor, shapes: list[list[int]]) -> Tensor:
        tokens = self.norm(tokens, self.attention(tokens, position, shapes))
        return self.feed_forward(tokens, shapes)


class EnhancedDeTrans(nn.Module):
    """A stack of layers over the tokens of one or several levels, with one positional encoding."""

    def __init__(
        self,
        width: int,
        levels: int,
        depth: int,
        heads: int,
        kernel: Sequence[int],
        size: Architecture,
        variant: Variant,
        backend: str,
    ) -> None:
        super().__init__()
        self.position = PositionalEncoding(width, levels, kernel, variant.epe, backend)
        self.layers = nn.ModuleList(
            DeTransLayer(
                DeformableSelfAttention(len(kernel), width, heads, levels, size.points, backend, size.far),
                AddNorm(width, size.dropout, backend),
                ConvFeedForward(width, kernel, size, variant.conv_ffm, backend),
            )
            for _ in range(depth)
        )

    def forward(self, tokens: Tensor, shapes: list[list[int]]) -> Tensor:
        position = self.position(tokens, shapes)
        for layer in self.layers:
            tokens = layer(tokens, position, shapes)
        return tokens
