"""Deformable attention in plain PyTorch: the oracle for the kernels, their fallback, and what is exported."""

import torch
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.ops.levels import split_levels


def reference(value: Tensor, shapes: list[list[int]], locations: Tensor, weights: Tensor) -> Tensor:
    dtype = torch.float64 if value.dtype == torch.float64 else torch.float32
    locations = locations.to(dtype).transpose(1, 2).flatten(0, 1)  # (B * heads, Q, levels, points, dims)
    locations = torch.where((locations > -1) & (locations < 2), locations, -1.0)  # NaN and infinity are outside
    weights = weights.to(dtype).transpose(1, 2).flatten(0, 1)
    sums: list[Tensor] = []
    for index, level in enumerate(split_levels(value.to(dtype), shapes)):
        maps = level.flatten(1, -3).permute(0, 2, 3, 1).reshape([-1, value.size(3)] + list(shapes[index]))  # noqa: RUF005
        sums.append((_sample(maps, locations[:, :, index]) * weights[:, None, :, index]).sum(-1))
    out = torch.stack(sums).sum(0)  # (B * heads, C, Q)
    return out.reshape(value.size(0), -1, out.size(2)).transpose(1, 2).contiguous().to(value.dtype)


def _sample(maps: Tensor, locations: Tensor) -> Tensor:
    """Interpolates `maps` (M, C, *shape) at `locations` (M, Q, points, dims), giving (M, C, Q, points)."""
    grid = 2 * locations.flip(-1) - 1  # grid_sample reads the last axis first
    if maps.dim() == 4:
        return F.grid_sample(maps, grid, align_corners=False)
    return F.grid_sample(maps, grid[:, None], align_corners=False)[:, :, 0]
