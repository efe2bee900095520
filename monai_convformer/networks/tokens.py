"""Feature maps as token sequences. For a channels-last map the two are one buffer."""

import torch
from torch import Tensor


def to_tokens(feature_map: Tensor) -> Tensor:
    """(B, C, *shape) to (B, tokens, C)."""
    return feature_map.movedim(1, feature_map.dim() - 1).flatten(1, -2)


def to_map(tokens: Tensor, shape: list[int]) -> Tensor:
    """(B, tokens, C) to (B, C, *shape)."""
    return tokens.unflatten(1, shape).movedim(len(shape) + 1, 1)  # ONNX takes no axis counted from the end


def voxel_indices(shape: list[int], device: torch.device) -> Tensor:
    """The index of each token along each axis, in tensor axis order: (tokens, dims), float32."""
    axes = [torch.arange(side, dtype=torch.float32, device=device) for side in shape]
    return torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1).flatten(0, -2)
