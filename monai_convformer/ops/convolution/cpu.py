"""Winograd convolution on the CPU, with a quarter of the multiplications in 2D and an eighth in 3D.

A thread takes a block of tiles through all stages while it is in the cache: it transforms the inputs, multiplies them
with the transformed weights of 16 output channels, point by point, and transforms the products back. Weights are
transformed as they are needed, so nothing is kept between calls that could go stale.

The backward pass is the same convolution of the gradient, with the weights turned round. The transformed gradient
serves the weights' gradient too.
"""

import math

import numpy as np
import torch
from torch import Tensor

from monai_convformer.ops.convolution.winograd import SIDE, STEP, Array, evaluate, gather, spread
from monai_convformer.ops.runtime.cpu import called, kernel, launch
from monai_convformer.ops.runtime.dispatch import LANES
from monai_convformer.ops.runtime.vectors import add, load, multiply_add, store, zeros

# Multiplied at once. Their sums fill eight registers, which is what it takes to keep a core's multipliers busy.
ROWS = 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 4
KEPT_BYTES = 4 * 2**20  # transformed weights up to this size are kept for all blocks of a call
BLOCK = 64  # tiles; fewer would make transforming the weights for each block a large share of the work


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """`x` is (B, D, H, W, inputs), and `weight` (outputs, 1 or 3, 3, 3, inputs)."""
    return _run(x, weight, len(weight), None)[0]


def backward(grad_out: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    grad_x, sums = _run(grad_out, weight, x.shape[-1], x)
    return grad_x, (sums[0] if len(sums) == 1 else sums.sum(0)).view_as(weight)


def _run(source: Tensor, weight: Tensor, outputs: int, x: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, depth, height, width, inputs = source.shape
    planes = SIDE if weight.shape[1] == 3 else 1
    grid = [batch, math.ceil(depth / min(planes, STEP)), math.ceil(height / STEP), math.ceil(width / STEP)]
    tiles, points, panels = math.prod(grid), planes * SIDE**2, outputs // LANES
    keep = 4 * points * inputs * outputs <= KEPT_BYTES
    block = min(BLOCK, ROWS * math.ceil(tiles / ROWS))
    # Threads share out the tiles and, where there are too few of those, the output channels.
    parts = min(torch.get_num_threads(), math.ceil(tiles / block))
    groups = min(torch.get_num_threads() // parts, panels)
    tasks, slots = parts * groups, math.ceil(panels / groups) if keep and tiles > block * parts else 1

    out = source.new_empty(*source.shape[:-1], outputs)
    taps = weight.flatten(1, 3)
    sums = taps.new_zeros(0 if x is None else parts, *taps.shape)
    # One row more than needed, so that the rows of one tile's points do not all fall into one set of the cache.
    scratch = [
        taps.new_zeros(tasks, SIDE**3, 1, LANES),
        taps.new_empty(tasks, points, block + 1, inputs),
        taps.new_empty(tasks, points, block + 1, LANES),
        taps.new_empty(tasks, 1 if x is None else 2, slots, points, inputs + 1, LANES),
    ]
    launch(_convolve, tasks, np.array([*grid, parts]), source, taps, out, source if x is None else x, sums, *scratch)
    return out, sums


@kernel(ROWS)
def _convolve(
    start: int,
    stop: int,
    grid: Array,
    source: Array,
    taps: Array,
    out: Array,
    x: Array,
    sums: Array,
    tile_of: Array,
    inputs_of: Array,
    products_of: Array,
    panels_of: Array,
) -> None:
    tiles, parts, backward = grid[0] * grid[1] * grid[2] * grid[3], grid[4], len(sums) > 0
    groups, panels = len(tile_of) // parts, out.shape[4] // LANES
    slots, points = panels_of.shape[2:4]
    planes, block, channels = points // SIDE**2, inputs_of.shape[2] - 1, source.shape[4]
    for task in range(start, stop):
        tile, inputs, products = tile_of[task], inputs_of[task], products_of[task]
        part, group = divmod(task, groups)
        first_tile, last_tile = tiles * part // parts, tiles * (part + 1) // parts
        first_panel, last_panel = panels * group // groups, panels * (group + 1) // groups
        keep = last_panel - first_panel <= slots
        for first in range(first_tile, last_tile, block):
            count = min(block, last_tile - first)
            for t in range(count):
                corner = _corner(grid, first + t, planes)
                for c in range(0, channels, LANES):
                    _read(tile, planes, source, corner, c, 1)
                    spread(tile, planes, inputs, t, c)
            is_new, is_done = first == first_tile or not keep, first + count == last_tile or not keep
            for panel in range(first_panel, last_panel):
                slot, c = (panel - first_panel) % slots, panel * LANES
                weights, gradients = panels_of[task, 0, slot], panels_of[task, -1, slot]
                if is_new:
                    _transform_weights(tile, planes, taps, c, backward, weights)
                for p in range(points):
                    _multiply(inputs[p], weights[p], products[p], count, channels, False)
                for t in range(count):
                    gather(tile, planes, STEP, products, t)
                    _write(tile, planes, out, _corner(grid, first + t, planes), c)
                if not backward:
                    continue
                for t in range(count):
                    _read(tile, planes, x, _corner(grid, first + t, planes), c, 0)
                    evaluate(tile, planes, STEP, products, t)
                for p in range(points):
                    _multiply(inputs[p].T, products[p], gradients[p], channels, count, not is_new)
                if is_done:
                    _add_gradients(tile, planes, gradients, c, sums[part])


@called
def _corner(grid: Array, index: int, planes: int) -> tuple[int, int, int, int]:
    """The image and the first output voxel of a tile."""
    rest, x = divmod(index, grid[3])
    rest, y = divmod(rest, grid[2])
    b, z = divmod(rest, grid[1])
    return b, z * min(planes, STEP), y * STEP, x * STEP


@called
def _read(tile: Array, planes: int, image: Array, corner: tuple[int, ...], c: int, margin: int) -> None:
    """Copies a tile with a `margin` of 0 or 1 voxels, and zeros beyond the image."""
    b, z0, y0, x0 = corner
    _, depth, height, width, _ = image.shape
    side = STEP + 2 * margin
    for k in range(min(planes, side)):
        z = z0 + k - (margin if planes > 1 else 0)
        for j in range(side):
            y = y0 + j - margin
            is_inside = 0 <= z < depth and 0 <= y < height
            if is_inside and margin <= x0 <= width + margin - SIDE:  # the usual case, in a loop that is unrolled
                for i in range(SIDE):
                    store(tile, (36 * k + 6 * j + i, 0, 0), load(image, (b, z, y, x0 + i - margin, c), LANES))
                continue
            for i in range(side):
                x = x0 + i - margin
                voxel = load(image, (b, z, y, x, c), LANES) if is_inside and 0 <= x < width else zeros(tile, LANES)
                store(tile, (36 * k + 6 * j + i, 0, 0), voxel)


@called
def _write(tile: Array, planes: int, image: Array, corner: tuple[int, ...], c: int) -> None:
    b, z, y, x = corner
    for k in range(min(planes, STEP, image.shape[1] - z)):
        for j in range(min(STEP, image.shape[2] - y)):
            for i in range(min(STEP, image.shape[3] - x)):
                store(image, (b, z + k, y + j, x + i, c), load(tile, (36 * k + 6 * j + i, 0, 0), LANES))


@called
def _place(tap: int) -> int:
    """Of a tap in a tile."""
    return 36 * (tap // 9) + 6 * (tap // 3 % 3) + tap % 3


@called
def _transform_weights(tile: Array, planes: int, taps: Array, c: int, backward: bool, weights: Array) -> None:
    count, rows = taps.shape[1], weights.shape[1] - 1
    for tap in range(count):  # first in the order of memory, with the output channels to the lanes
        for row in range(rows):
            if backward:
                store(weights, (tap, row, 0), load(taps, (row, count - 1 - tap, c), LANES))
            else:
                for lane in range(LANES):
                    weights[tap, row, lane] = taps[np.uint64(c + lane), tap, row]
    for row in range(rows):
        for tap in range(count):
            store(tile, (_place(tap), 0, 0), load(weights, (tap, row, 0), LANES))
        evaluate(tile, planes, 3, weights, row)


@called
def _add_gradients(tile: Array, planes: int, gradients: Array, c: int, sums: Array) -> None:
    rows, count, _ = sums.shape
    for row in range(rows):
        gather(tile, planes, 3, gradients, row)
        for tap in range(count):
            at = (row, count - 1 - tap, c)
            store(sums, at, add(load(sums, at, LANES), load(tile, (_place(tap), 0, 0), LANES)))


@called
def _multiply(a: Array, b: Array, out: Array, rows: int, depth: int, onto: bool) -> None:
    """`out[:rows] = a[:rows, :depth] @ b[:depth]`, or that added `onto` it. `rows` is rounded up to `ROWS`."""
    for block in range((rows + ROWS - 1) // ROWS):
        r = ROWS * block
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zeros(out, LANES)
        for k in range(depth):
            line = load(b, (k, 0), LANES)
            s0, s1 = multiply_add(a[r, k], line, s0), multiply_add(a[r + 1, k], line, s1)
            s2, s3 = multiply_add(a[r + 2, k], line, s2), multiply_add(a[r + 3, k], line, s3)
            if ROWS == 8:
                s4, s5 = multiply_add(a[r + 4, k], line, s4), multiply_add(a[r + 5, k], line, s5)
                s6, s7 = multiply_add(a[r + 6, k], line, s6), multiply_add(a[r + 7, k], line, s7)
        sums = s0, s1, s2, s3, s4, s5, s6, s7
        for i in range(ROWS):
            store(out, (r + i, 0), add(load(out, (r + i, 0), LANES), sums[i]) if onto else sums[i])
