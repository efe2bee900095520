"""The token layout that the ops share: feature maps flattened and joined, one level after another."""

import math

from torch import Tensor

Shapes = tuple[tuple[int, ...], ...]


def check_levels(shapes: list[list[int]], tokens: int) -> int:
    """Checks that `shapes` describe this many tokens, and returns their number of dimensions."""
    if not shapes or any(not isinstance(shape, (list, tuple)) for shape in shapes):
        raise ValueError(f"shapes must hold one list of sides for each level, not {shapes}.")
    dims = len(shapes[0])
    if dims not in (2, 3) or any(len(shape) != dims or any(side < 1 for side in shape) for shape in shapes):
        raise ValueError(f"shapes must be all 2D or all 3D, with positive sides, not {shapes}.")
    total = sum(math.prod(shape) for shape in shapes)
    if total != tokens:
        raise ValueError(f"shapes {shapes} have {total} tokens in all, but the input has {tokens}.")
    return dims


def flatten_shapes(shapes: list[list[int]]) -> list[int]:
    """All the sides in one list, because the schema of a custom op has no nested lists."""
    return [side for shape in shapes for side in shape]


def group_sides(sides: list[int], dims: int) -> Shapes:
    """Undoes `flatten_shapes`."""
    return tuple(tuple(sides[start : start + dims]) for start in range(0, len(sides), dims))


def split_levels(tokens: Tensor, shapes: list[list[int]]) -> list[Tensor]:
    """Cuts `tokens` (B, N, C) into one view (B, C, *shape) for each level."""
    levels: list[Tensor] = []
    start = 0
    for shape in shapes:
        count = 1
        for side in shape:
            count = count * side
        level = tokens[:, start : start + count]
        if len(shape) == 2:
            levels.append(level.reshape(level.size(0), shape[0], shape[1], level.size(2)).permute(0, 3, 1, 2))
        else:
            level = level.reshape(level.size(0), shape[0], shape[1], shape[2], level.size(2))
            levels.append(level.permute(0, 4, 1, 2, 3))
        start = start + count
    return levels
