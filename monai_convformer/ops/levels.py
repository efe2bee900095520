"""The token layout that the ops share: feature maps flattened and joined, one level after another."""

from torch import Tensor

Shapes = tuple[tuple[int, ...], ...]


def split_levels(tokens: Tensor, shapes: list[list[int]]) -> list[Tensor]:
    """Cuts `tokens` (B, N, ...) into one view (B, *shape, ...) per level."""
    levels: list[Tensor] = []
    start = 0
    for shape in shapes:
        count = 1
        for side in shape:
            count = count * side
        levels.append(tokens[:, start : start + count].reshape([tokens.size(0)] + list(shape) + list(tokens.shape[2:])))  # noqa: RUF005
        start = start + count
    return levels
