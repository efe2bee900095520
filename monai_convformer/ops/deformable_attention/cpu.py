"""Deformable attention on the CPU.

The kernels take a block of queries at a time. They find its corners and shares with one sample to a vector lane, and
then visit the corners with one channel to a lane. No sample is ever stored.
"""

import functools
import math
from typing import Any

import numba
import numpy as np
from torch import Tensor

from monai_convformer.ops.runtime.cpu import Kernel, kernel, launch, real_type, widen
from monai_convformer.ops.runtime.levels import Shapes
from monai_convformer.ops.runtime.vectors import load, multiply, multiply_add, store, total, zeros

Array = np.ndarray

BLOCK = 16  # queries located at once: enough to fill vectors, and few enough to stay in the first-level cache


def forward(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    inputs = widen(value, locations, weights)
    batch, queries, heads = weights.shape[:3]
    out = inputs[0].new_empty(batch, queries, heads, value.shape[3])
    attend, _ = _kernels(len(shapes[0]), value.shape[3], weights.shape[4], real_type(value))
    launch(attend, batch * math.ceil(queries / BLOCK), _level_table(shapes), *inputs, out)
    return out.flatten(2).to(value.dtype)


def backward(
    grad_out: Tensor, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = widen(value, locations, weights)
    grads = [tensor.new_empty(tensor.shape) for tensor in inputs[:3]]
    batch, _, heads, channels = value.shape
    _, differentiate = _kernels(len(shapes[0]), channels, weights.shape[4], real_type(value))
    launch(differentiate, batch * heads, _level_table(shapes), *inputs, grad_out.to(inputs[0].dtype), *grads)
    return grads[0].to(value.dtype), grads[1].to(locations.dtype), grads[2].to(weights.dtype)


@functools.lru_cache
def _level_table(shapes: Shapes) -> Array:
    """A row for each level: its first token, its sides, and the tokens between neighbours along each side."""
    firsts = np.cumsum([0, *map(math.prod, shapes[:-1])])
    strides = [[math.prod(shape[axis + 1 :]) for axis in range(len(shape))] for shape in shapes]
    return np.column_stack([firsts, shapes, strides]).astype(np.int32, order="C")


def _block_type(dims: int, points: int, real: Any) -> np.dtype:
    """Scratch space for a block's samples on one level. Fields at fixed offsets let LLVM vectorise across samples."""
    samples = BLOCK * points
    fields = [
        ("locations", real, (dims, samples)),
        ("weights", real, (samples,)),
        ("axis_offsets", np.uint32, (dims, 2, samples)),  # along each axis, of the voxels before and after the sample
        ("axis_shares", real, (dims, 2, samples)),  # their interpolation weights
        ("axis_slopes", real, (dims, 2, samples)),  # their derivatives by the location
        ("tokens", np.uint32, (2**dims, samples)),  # at each corner of the sample's cell
        ("shares", real, (2**dims, samples)),  # of each corner in the output
        ("products", real, (2**dims, samples)),  # of each corner's value with the output's gradient
        ("grads", real, (dims + 1, samples)),  # of the location and the weight
    ]
    return np.dtype(fields, align=True)


@functools.cache
def _kernels(dims: int, channels: int, points: int, real: Any) -> tuple[Kernel, Kernel]:
    block_type, corners = _block_type(dims, points, real), 2**dims

    @kernel(dims, channels, points, real.__name__)
    def attend(
        start: int, stop: int, levels: Array, value: Array, locations: Array, weights: Array, out: Array
    ) -> None:
        _, queries, heads, _, _ = weights.shape
        scratch = np.zeros(1, block_type)
        for task in range(start, stop):
            block = scratch[0]  # inside the loop, or Numba would free the array: a record does not keep it alive
            b, part = divmod(task, (queries + BLOCK - 1) // BLOCK)
            q, count = part * BLOCK, min(BLOCK, queries - part * BLOCK)
            for h in range(heads):
                for level in range(len(levels)):
                    _locate(block, levels, locations, weights, (b, q, count, h, level), dims, points, real)
                    for i in range(count):
                        mixed = load(out, (b, q + i, h, 0), channels) if level else zeros(out, channels)
                        for p in range(points):
                            s = i * points + p
                            for corner in range(corners):
                                voxel = load(value, (b, block.tokens[corner, s], h, 0), channels)
                                mixed = multiply_add(block.shares[corner, s], voxel, mixed)
                        store(out, (b, q + i, h, 0), mixed)

    @kernel(dims, channels, points, real.__name__)
    def differentiate(
        start: int,
        stop: int,
        levels: Array,
        value: Array,
        locations: Array,
        weights: Array,
        grad_out: Array,
        grad_value: Array,
        grad_locations: Array,
        grad_weights: Array,
    ) -> None:
        _, queries, heads, _, _ = weights.shape
        scratch = np.zeros(1, block_type)
        # A task is one head of one image, summed apart from the others: no atomics, and always the same order.
        sums = np.empty((value.shape[1], channels), real)
        head = np.empty_like(sums)  # the head's values side by side, so that they spread over the whole cache
        for task in range(start, stop):
            block = scratch[0]  # inside the loop, or Numba would free the array: a record does not keep it alive
            b, h = divmod(task, heads)
            for token in range(len(sums)):
                store(head, (token, 0), load(value, (b, token, h, 0), channels))
                store(sums, (token, 0), zeros(sums, channels))
            for q in range(0, queries, BLOCK):
                count = min(BLOCK, queries - q)
                for level in range(len(levels)):
                    where = (b, q, count, h, level)
                    _locate(block, levels, locations, weights, where, dims, points, real)
                    for i in range(count):
                        grad = load(grad_out, (b, q + i, h * channels), channels)
                        for p in range(points):
                            s = i * points + p
                            for corner in range(corners):
                                token = block.tokens[corner, s]
                                block.products[corner, s] = total(multiply(grad, load(head, (token, 0), channels)))
                                so_far = load(sums, (token, 0), channels)
                                store(sums, (token, 0), multiply_add(block.shares[corner, s], grad, so_far))
                    _chain(block, grad_locations, grad_weights, where, dims, points, real)
            for token in range(len(sums)):
                store(grad_value, (b, token, h, 0), load(sums, (token, 0), channels))

    return attend, differentiate


@numba.njit(inline="always")
def _locate(
    block: Any, levels: Array, locations: Array, weights: Array, where: Any, dims: int, points: int, real: Any
) -> None:
    """Finds the corners of a block's samples. A corner outside the map gets a token inside it, and no share."""
    b, q, count, h, level = where
    for i in range(count):
        for p in range(points):
            block.weights[i * points + p] = weights[b, np.uint64(q + i), h, level, p]
            for axis in range(dims):
                block.locations[axis, i * points + p] = locations[b, np.uint64(q + i), h, level, p, axis]
    for axis in range(dims):
        length, last = real(levels[level, 1 + axis]), np.int32(levels[level, 1 + axis] - 1)
        stride = levels[level, 1 + dims + axis]
        for s in range(BLOCK * points):
            position = block.locations[axis, s] * length - real(0.5)
            position = position if position > real(-2) else real(-2)  # NaN goes outside as well
            position = position if position < length else length
            before = np.floor(position)
            for side in range(2):
                voxel = np.int32(np.int32(before) + side)
                nearest = min(max(voxel, np.int32(0)), last)
                share = position - before if side else real(1) - (position - before)
                block.axis_offsets[axis, side, s] = nearest * stride
                block.axis_shares[axis, side, s] = share if voxel == nearest else real(0)
                block.axis_slopes[axis, side, s] = (length if side else -length) if voxel == nearest else real(0)
    first = levels[level, 0]
    for s in range(BLOCK * points):
        for corner in range(1 << dims):
            token, share = first, block.weights[s]
            for axis in range(dims):
                side = corner >> (dims - 1 - axis) & 1
                token += block.axis_offsets[axis, side, s]
                share *= block.axis_shares[axis, side, s]
            block.tokens[corner, s], block.shares[corner, s] = token, share


@numba.njit(inline="always")
def _chain(
    block: Any, grad_locations: Array, grad_weights: Array, where: Any, dims: int, points: int, real: Any
) -> None:
    """Turns a block's products into the gradients of its locations and weights."""
    for s in range(BLOCK * points):
        for by in range(dims + 1):  # each axis of the location, then the weight
            change = real(0)
            for corner in range(1 << dims):
                factor = real(1)
                for axis in range(dims):
                    side = corner >> (dims - 1 - axis) & 1
                    factor *= block.axis_slopes[axis, side, s] if axis == by else block.axis_shares[axis, side, s]
                change += factor * block.products[corner, s]
            block.grads[by, s] = change * block.weights[s] if by < dims else change
    b, q, count, h, level = where
    for i in range(count):
        for p in range(points):
            grad_weights[b, np.uint64(q + i), h, level, p] = block.grads[dims, i * points + p]
            for axis in range(dims):
                grad_locations[b, np.uint64(q + i), h, level, p, axis] = block.grads[axis, i * points + p]
