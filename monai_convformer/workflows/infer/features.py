"""Predicting a volume of many classes from the features before ConvFormer's last layer, which take less memory."""

from collections.abc import Callable
from copy import deepcopy
from math import prod
from typing import Any

import numpy as np
from torch import Tensor, nn

from monai_convformer.data.window_logits import WindowLogits
from monai_convformer.networks import ConvFormer
from monai_convformer.workflows.infer.inferer import WindowInferer

LEAST_LOGITS = 2**24  # classes times voxels: fewer are quickly blended as they are


class _Features(nn.Module):
    """In the last layer's place."""

    def forward(self, features: Tensor, shape: list[int]) -> Tensor:
        return features


def features_are_smaller(image: Tensor, network: nn.Module, inferer: Callable) -> bool:
    """Whether `window_logits` can stand in for `inferer`, and would keep fewer numbers than the logits have."""
    if type(network) is not ConvFormer or type(inferer) is not WindowInferer or image.dim() != 4:
        return False
    channels, classes, *block = network.decoder.deconv_stem.conv.weight.shape
    if not inferer.is_weighted_mean or np.mod(inferer.sides, block).any() or classes * image[0].numel() < LEAST_LOGITS:
        return False
    return channels / prod(block) < classes * np.prod(np.subtract(1, np.broadcast_to(inferer.overlap, len(block))))


def window_logits(image: Tensor, network: Any, inferer: Any, run: Callable) -> WindowLogits:
    """The logits that `run([image], network, inferer)` gives, but for rounding."""
    body = deepcopy(network)  # other threads may be using the network
    last, body.decoder.deconv_stem = body.decoder.deconv_stem.conv, _Features()
    found: dict[tuple[int, ...], Tensor] = {}
    run([image], body, lambda batch, body: inferer.collect(batch, body, found))
    features = [window.movedim(0, -1) for window in found.values()]
    importance, layer = inferer.importance(), last.weight.detach().float().cpu().movedim((0, 1), (-2, -1))
    if len(inferer.sides) == 2:  # a slice is a window that is one voxel thick
        features, importance, layer = [window[None] for window in features], importance[None], layer[None]
    sides = tuple(image.shape[1:])
    padding = np.subtract(importance.shape, sides).clip(0) // 2
    return WindowLogits(
        features, np.array([*found]) - padding, importance, layer, last.bias.detach().float().cpu(), sides
    )
