"""A residual connection and layer normalisation on the CPU. Each token is done while it is in the cache."""

import math

import numpy as np
import torch
from torch import Tensor

from monai_convformer.ops.runtime.cpu import inlined, kernel, launch
from monai_convformer.ops.runtime.dispatch import LANES
from monai_convformer.ops.runtime.vectors import add, load, multiply, multiply_add, store, subtract, total, zeros

Array = np.ndarray

PART = 256  # tokens whose gradients are summed together; a fixed size, so that scheduling cannot change the order


def forward(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The output, and each token's mean and reciprocal spread."""
    out, moments = torch.empty_like(x), weight.new_empty(x.numel() // len(weight), 2)
    rows = (part.view(-1, len(weight)) for part in (x, update, out))
    launch(_normalise, len(moments), *rows, weight, bias, np.array([eps], np.float32), moments)
    return out, moments


def backward(grad: Tensor, x: Tensor, update: Tensor, weight: Tensor, moments: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the sum, the weight and the bias."""
    grad_sum, sums = torch.empty_like(x), weight.new_zeros(math.ceil(len(moments) / PART), 2, len(weight))
    rows = (part.view(-1, len(weight)) for part in (grad, x, update, grad_sum))
    launch(_differentiate, len(sums), *rows, weight, moments, sums)
    return grad_sum, *sums.sum(0)


@inlined
def _sum(x: Array, update: Array, i: int, c: int) -> object:
    return add(load(x, (i, c), LANES), load(update, (i, c), LANES))


@inlined
def _standard(x: Array, update: Array, i: int, c: int, mean: float, scale: float) -> object:
    return multiply(scale, subtract(_sum(x, update, i, c), mean))


@kernel()
def _normalise(
    start: int, stop: int, x: Array, update: Array, out: Array, weight: Array, bias: Array, eps: Array, moments: Array
) -> None:
    share = np.float32(1 / len(weight))
    for i in range(start, stop):
        values = zeros(x, LANES)
        for c in range(0, len(weight), LANES):
            values = add(values, _sum(x, update, i, c))
        moments[i, 0] = mean = total(values) * share
        squares = zeros(x, LANES)
        for c in range(0, len(weight), LANES):
            deviation = subtract(_sum(x, update, i, c), mean)
            squares = multiply_add(deviation, deviation, squares)
        moments[i, 1] = scale = np.float32(1) / np.sqrt(total(squares) * share + eps[0])
        for c in range(0, len(weight), LANES):
            standard = _standard(x, update, i, c, mean, scale)
            store(out, (i, c), multiply_add(standard, load(weight, (c,), LANES), load(bias, (c,), LANES)))


@kernel()
def _differentiate(
    start: int, stop: int, grad: Array, x: Array, update: Array, out: Array, weight: Array, moments: Array, sums: Array
) -> None:
    share = np.float32(1 / len(weight))
    for i in range(start * PART, min(stop * PART, len(x))):
        part, mean, scale = i // PART, moments[i, 0], moments[i, 1]
        shifts = slopes = zeros(x, LANES)
        for c in range(0, len(weight), LANES):
            standard, outer = _standard(x, update, i, c, mean, scale), load(grad, (i, c), LANES)
            store(sums, (part, 0, c), multiply_add(outer, standard, load(sums, (part, 0, c), LANES)))
            store(sums, (part, 1, c), add(outer, load(sums, (part, 1, c), LANES)))
            inner = multiply(outer, load(weight, (c,), LANES))
            shifts, slopes = add(shifts, inner), multiply_add(inner, standard, slopes)
        shift, slope = total(shifts) * share, total(slopes) * share
        for c in range(0, len(weight), LANES):
            inner = subtract(multiply(load(grad, (i, c), LANES), load(weight, (c,), LANES)), shift)
            store(out, (i, c), multiply(scale, multiply_add(-slope, _standard(x, update, i, c, mean, scale), inner)))
