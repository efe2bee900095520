"""Deformable attention in plain PyTorch: the oracle for the kernels, their fallback, and what is exported."""

import torch
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.ops.runtime.levels import split_levels


def reference(
    value: Tensor, shapes: list[list[int]], locations: Tensor, weights: Tensor, gather: bool = False
) -> Tensor:
    """With `gather`, does without `grid_sample`, whose backward pass on a GPU is not deterministic."""
    dtype = torch.float64 if value.dtype == torch.float64 else torch.float32
    locations = _fold_heads(locations.to(dtype))
    locations = torch.where((locations > -1) & (locations < 2), locations, -1.0)  # NaN and infinity are outside
    weights = _fold_heads(weights.to(dtype))
    sums: list[Tensor] = []
    for index, level in enumerate(split_levels(_fold_heads(value.to(dtype)), shapes)):
        points = locations[:, :, index]
        samples = _gather(level, points) if gather else _grid_sample(level.contiguous(), points)
        sums.append((samples * weights[:, None, :, index]).sum(3))
    out = torch.stack(sums).sum(0).reshape(value.size(0), value.size(2) * value.size(3), weights.size(1))
    return out.transpose(1, 2).contiguous().to(value.dtype)


def example(shapes: list[list[int]], tokens: int, generator: torch.Generator) -> list[Tensor]:
    """Small random arguments, with some points outside the maps."""
    heads, queries, points = 2, 19, 4
    value = torch.randn(2, tokens, heads, 16, generator=generator)
    locations = torch.rand(2, queries, heads, len(shapes), points, len(shapes[0]), generator=generator) * 1.4 - 0.2
    return [value, locations, torch.rand(locations.shape[:-1], generator=generator)]


def _fold_heads(tensor: Tensor) -> Tensor:
    """(B, N, heads, ...) to (B * heads, N, ...)."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _grid_sample(maps: Tensor, locations: Tensor) -> Tensor:
    """Interpolates `maps` (M, C, *shape) at `locations` (M, Q, points, dims), giving (M, C, Q, points)."""
    grid = 2 * locations.flip(-1) - 1  # grid_sample reads the last axis first
    if maps.dim() == 4:
        return F.grid_sample(maps, grid, align_corners=False)
    return F.grid_sample(maps, grid[:, None], align_corners=False)[:, :, 0]


def _gather(maps: Tensor, locations: Tensor) -> Tensor:
    """The same as `_grid_sample`, one corner at a time."""
    flat, points = maps.flatten(2), locations.flatten(1, 2)[:, None]
    total = flat.new_zeros(())
    for corner in range(1 << points.size(3)):
        token, share = flat.new_zeros((), dtype=torch.long), flat.new_ones(())
        for axis, side in enumerate(maps.shape[2:]):
            position = points[..., axis] * side - 0.5
            before, after = position.floor(), corner >> axis & 1
            nearest = (before + after).clamp(0, side - 1)
            share = share * (position - before if after else 1 - (position - before)) * (nearest == before + after)
            token = token * side + nearest.long()
        total = total + share * flat.gather(2, token.expand(-1, flat.size(1), -1))
    return total.unflatten(2, locations.shape[1:3])
