"""Batch normalisation, a leaky ReLU and a residual connection on the CPU, in two passes each way.

Maps are (voxels, channels). The first pass sums over the voxels, in parts of a fixed size, so that scheduling cannot
change the order. The backward pass works the activation out again instead of keeping it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from monai_convformer.ops.runtime.cpu import inlined, kernel, launch
from monai_convformer.ops.runtime.dispatch import LANES
from monai_convformer.ops.runtime.vectors import add, load, multiply_add, store, subtract, where_positive, zeros

Array = np.ndarray

PART = 128  # voxels: few enough for the cache, and for exact enough sums in float32


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance."""
    sums = _empty_sums(x)
    launch(_sum_deviations, len(sums), x, sums)
    offset, square = sums.sum(0, dtype=torch.float64) / len(x)
    return x[0] + offset.float(), (square - offset * offset).clamp_min(0).float()


def forward(x: Tensor, skip: Tensor, constants: Tensor) -> Tensor:
    """`constants` holds each channel's mean, scale, bias and slope. `skip` may be empty."""
    out = torch.empty_like(x)
    launch(_activate, _parts(x), x, skip, constants, out)
    return out


def backward(grad: Tensor, x: Tensor, constants: Tensor, spread: Tensor, of_batch: bool) -> tuple[Tensor, ...]:
    """The gradients of `x`, the norm's weight and its bias. `of_batch` says that mean and `spread` came from `x`."""
    sums, grad_x = _empty_sums(x), torch.empty_like(x)
    launch(_sum_gradients, len(sums), grad, x, constants, sums)
    grad_bias, grad_weight = totals = sums.sum(0)
    grad_weight /= spread
    corrections = totals * (-of_batch / len(x))
    corrections[1] /= spread
    launch(_differentiate, len(sums), grad, x, constants, corrections, grad_x)
    return grad_x, grad_weight, grad_bias


def _empty_sums(x: Tensor) -> Tensor:
    return torch.empty(_parts(x), 2, x.shape[1], dtype=torch.float32)


def _parts(x: Tensor) -> int:
    return math.ceil(len(x) / PART)


@kernel()
def _sum_deviations(start: int, stop: int, x: Array, sums: Array) -> None:
    for part in range(start, stop):
        for c in range(0, x.shape[1], LANES):
            origin = load(x, (0, c), LANES)  # near the mean, so that the variance does not cancel
            total = squares = zeros(x, LANES)
            for i in range(part * PART, min(part * PART + PART, len(x))):
                deviation = subtract(load(x, (i, c), LANES), origin)
                total, squares = add(total, deviation), multiply_add(deviation, deviation, squares)
            store(sums, (part, 0, c), total)
            store(sums, (part, 1, c), squares)


@kernel()
def _activate(start: int, stop: int, x: Array, skip: Array, constants: Array, out: Array) -> None:
    for i in range(start * PART, min(stop * PART, len(x))):
        for c in range(0, x.shape[1], LANES):
            centred = subtract(load(x, (i, c), LANES), load(constants, (0, c), LANES))
            y = multiply_add(centred, load(constants, (1, c), LANES), load(constants, (2, c), LANES))
            y = where_positive(y, y, multiply_add(y, load(constants, (3, c), LANES), zeros(x, LANES)))
            store(out, (i, c), add(y, load(skip, (i, c), LANES)) if len(skip) else y)


@inlined
def _through_activation(grad: Array, x: Array, constants: Array, i: int, c: int) -> tuple:
    """The gradient of the norm's output, and the centred input."""
    centred, out = subtract(load(x, (i, c), LANES), load(constants, (0, c), LANES)), load(grad, (i, c), LANES)
    y = multiply_add(centred, load(constants, (1, c), LANES), load(constants, (2, c), LANES))
    return where_positive(y, out, multiply_add(out, load(constants, (3, c), LANES), zeros(x, LANES))), centred


@kernel()
def _sum_gradients(start: int, stop: int, grad: Array, x: Array, constants: Array, sums: Array) -> None:
    for part in range(start, stop):
        for c in range(0, x.shape[1], LANES):
            total = products = zeros(x, LANES)
            for i in range(part * PART, min(part * PART + PART, len(x))):
                inner, centred = _through_activation(grad, x, constants, i, c)
                total, products = add(total, inner), multiply_add(inner, centred, products)
            store(sums, (part, 0, c), total)
            store(sums, (part, 1, c), products)


@kernel()
def _differentiate(
    start: int, stop: int, grad: Array, x: Array, constants: Array, corrections: Array, out: Array
) -> None:
    for i in range(start * PART, min(stop * PART, len(x))):
        for c in range(0, x.shape[1], LANES):
            inner, centred = _through_activation(grad, x, constants, i, c)
            inner = multiply_add(
                centred, load(corrections, (1, c), LANES), add(inner, load(corrections, (0, c), LANES))
            )
            store(out, (i, c), multiply_add(inner, load(constants, (1, c), LANES), zeros(x, LANES)))
