"""Blended logits in plain PyTorch, which makes every window's logits."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def reference(
    features: Tensor, weights: Tensor, places: Tensor, layers: Tensor, bias: Tensor, shape: Sequence[int]
) -> Tensor:
    sums = torch.zeros(*shape, len(bias) + 1)  # the last channel sums the weights
    for window, weight, (layer, top, left) in zip(features, weights, places.tolist(), strict=True):
        logits = torch.einsum("rck,ijkn->ricjn", window, layers[layer]).reshape(*weight.shape, -1) + bias
        covered = sums[max(top, 0) : top + weight.shape[0], max(left, 0) : left + weight.shape[1]]
        weighted = (F.pad(logits, (0, 1), value=1) * weight[..., None])[max(-top, 0) :, max(-left, 0) :]
        covered += weighted[: covered.shape[0], : covered.shape[1]]
    return sums[..., :-1] / sums[..., -1:]
