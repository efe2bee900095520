"""Depth-wise convolution on the CPU, as a sum of three-tap filters that slide along the rows of each level."""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.ops.runtime.cpu import Kernel, kernel, launch, real_type, widen
from monai_convformer.ops.runtime.dispatch import LANES
from monai_convformer.ops.runtime.levels import Shapes
from monai_convformer.ops.runtime.vectors import load, multiply_add, store, zeros

Array = np.ndarray

# The weight's gradient is summed in parts. Their number is fixed, so that scheduling cannot change the order.
MAX_PARTS, TOKENS_PER_PART = 32, 256


def forward(tokens: Tensor, shapes: Shapes, weight: Tensor, bias: Tensor | None) -> Tensor:
    source, weight, bias = widen(tokens, weight, weight.new_zeros(len(weight)) if bias is None else bias)
    taps = weight.reshape(len(weight), -1, weight.shape[-1]).permute(1, 2, 0)
    taps = F.pad(taps, (0, 0, 1, 1)) if weight.shape[-1] == 1 else taps
    out = source.new_empty(source.shape)
    rows = _row_table(shapes, weight.shape[2:-1])
    convolve, _ = _kernels(math.gcd(len(weight), LANES), real_type(tokens))
    launch(convolve, len(tokens) * len(rows), rows, source, taps.contiguous(), bias, out)
    return out.to(tokens.dtype)


def backward(grad_out: Tensor, tokens: Tensor, shapes: Shapes, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (source,), (grad,) = widen(tokens), widen(grad_out)
    grad_tokens = forward(grad, shapes, weight.flatten(1).flip(1).view_as(weight), None)
    rows = _row_table(shapes, weight.shape[2:-1])
    parts = min(MAX_PARTS, math.ceil(tokens.shape[0] * tokens.shape[1] / TOKENS_PER_PART))
    sums = torch.from_numpy(np.empty((parts, rows.shape[1] - 2, 3, len(weight)), real_type(tokens)))
    _, correlate = _kernels(math.gcd(len(weight), LANES), real_type(tokens))
    launch(correlate, parts, rows, source, grad, sums)
    taps = sums.sum(0)[:, 1:2] if weight.shape[-1] == 1 else sums.sum(0)
    grad_weight = taps.permute(2, 0, 1).contiguous().view_as(weight)
    return grad_tokens.to(tokens.dtype), grad_weight.to(weight.dtype), grad.sum((0, 1)).to(weight.dtype)


@functools.lru_cache
def _row_table(shapes: Shapes, window: tuple[int, ...]) -> Array:
    """For each row of each level: its first token, its length, and the first tokens of the rows in `window` around it.

    A row beyond the level's edge is -1. With this table the kernels need not know of levels or dimensions.
    """
    tables, first = [], 0
    for *sides, length in shapes:
        starts = first + length * np.arange(math.prod(sides))
        padded = np.pad(starts.reshape(sides), [(side // 2, side // 2) for side in window], constant_values=-1)
        around = sliding_window_view(padded, window).reshape(len(starts), -1)
        tables.append(np.column_stack([starts, np.full_like(starts, length), around]))
        first += length * len(starts)
    return np.ascontiguousarray(np.concatenate(tables))


@functools.cache
def _kernels(lanes: int, real: Any) -> tuple[Kernel, Kernel]:
    @kernel(lanes, real.__name__)
    def convolve(start: int, stop: int, rows: Array, tokens: Array, taps: Array, bias: Array, out: Array) -> None:
        zero, sums = zeros(tokens, lanes), np.empty((rows[:, 1].max(), lanes), real)
        for task in range(start, stop):
            b, row = divmod(task, len(rows))
            first, length = rows[row, 0], rows[row, 1]
            for c in range(0, len(bias), lanes):
                for x in range(length):
                    store(sums, (x, 0), load(bias, (c,), lanes))
                for line in range(len(taps)):
                    source = rows[row, 2 + line]
                    if source < 0:
                        continue
                    to_left = load(taps, (line, 0, c), lanes)
                    to_middle = load(taps, (line, 1, c), lanes)
                    to_right = load(taps, (line, 2, c), lanes)
                    left, middle = zero, load(tokens, (b, source, c), lanes)
                    for x in range(length):
                        right = load(tokens, (b, source + x + 1, c), lanes) if x + 1 < length else zero
                        total = multiply_add(to_left, left, load(sums, (x, 0), lanes))
                        store(sums, (x, 0), multiply_add(to_right, right, multiply_add(to_middle, middle, total)))
                        left, middle = middle, right
                for x in range(length):
                    store(out, (b, first + x, c), load(sums, (x, 0), lanes))

    @kernel(lanes, real.__name__)
    def correlate(start: int, stop: int, rows: Array, tokens: Array, grad_out: Array, sums: Array) -> None:
        zero = zeros(tokens, lanes)
        parts, lines, _, channels = sums.shape
        count = len(tokens) * len(rows)
        for part in range(start, stop):
            sums[part].fill(0)
            for task in range(count * part // parts, count * (part + 1) // parts):
                b, row = divmod(task, len(rows))
                first, length = rows[row, 0], rows[row, 1]
                for line in range(lines):
                    source = rows[row, 2 + line]
                    if source < 0:
                        continue
                    for c in range(0, channels, lanes):
                        by_left = load(sums, (part, line, 0, c), lanes)
                        by_middle = load(sums, (part, line, 1, c), lanes)
                        by_right = load(sums, (part, line, 2, c), lanes)
                        left, middle = zero, load(tokens, (b, source, c), lanes)
                        for x in range(length):
                            right = load(tokens, (b, source + x + 1, c), lanes) if x + 1 < length else zero
                            grad = load(grad_out, (b, first + x, c), lanes)
                            by_left = multiply_add(grad, left, by_left)
                            by_middle = multiply_add(grad, middle, by_middle)
                            by_right = multiply_add(grad, right, by_right)
                            left, middle = middle, right
                        store(sums, (part, line, 0, c), by_left)
                        store(sums, (part, line, 1, c), by_middle)
                        store(sums, (part, line, 2, c), by_right)

    return convolve, correlate
