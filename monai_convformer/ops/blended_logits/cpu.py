"""Blended logits on the CPU. The features that take the same matrix are averaged first, so that most pixels need one
product however many windows cover them."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.ops.runtime.cpu import Kernel, kernel, launch
from monai_convformer.ops.runtime.dispatch import LANES
from monai_convformer.ops.runtime.vectors import load, multiply_add, store, zeros

Array = np.ndarray


def forward(
    features: Tensor, weights: Tensor, places: Tensor, layers: Tensor, bias: Tensor, shape: Sequence[int]
) -> Tensor:
    out = torch.empty(*shape, len(bias))
    padded = [F.pad(part, (0, -len(bias) % LANES)) for part in (layers.flatten(0, 2), bias)]
    launch(_blend(*layers.shape[1:]), shape[0], features, weights, places, *padded, out)
    return out


@cache
def _blend(down: int, across: int, channels: int, classes: int) -> Kernel:
    lanes = classes + -classes % LANES  # a sum that fills no whole number of registers takes three times as long

    @kernel(down, across, channels, classes)
    def blend(
        start: int, stop: int, features: Array, weights: Array, places: Array, matrices: Array, bias: Array, out: Array
    ) -> None:
        width, pixel = out.shape[1], np.empty(lanes, np.float32)
        sums = np.zeros((len(matrices), width, channels), np.float32)  # along one row
        is_used, totals = np.zeros((len(matrices), width), np.bool_), np.zeros(width, np.float32)
        for y in range(start, stop):
            for window in range(len(places)):
                layer, row, left = places[window, 0], y - places[window, 1], places[window, 2]
                if not 0 <= row < weights.shape[1]:
                    continue
                for column in range(max(0, -left), min(weights.shape[2], width - left)):
                    m, x = (layer * down + row % down) * across + column % across, left + column
                    weight = weights[window, row, column]
                    values = load(features, (window, row // down, column // across, 0), channels)
                    store(sums, (m, x, 0), multiply_add(weight, values, load(sums, (m, x, 0), channels)))
                    is_used[m, x] = True
                    totals[x] += weight
            for x in range(width):
                logits = zeros(out, lanes)
                for m in range(len(matrices)):
                    if is_used[m, x]:
                        for c in range(channels):
                            logits = multiply_add(sums[m, x, c], load(matrices, (m, c, 0), lanes), logits)
                        store(sums, (m, x, 0), zeros(sums, channels))
                        is_used[m, x] = False
                store(pixel, (0,), multiply_add(np.float32(1) / totals[x], logits, load(bias, (0,), lanes)))
                store(out, (y, x, 0), load(pixel, (0,), classes))
                totals[x] = 0

    return blend
