"""Deformable attention on CUDA, in 2D and 3D. A program serves a block of queries of one head; no sample is stored."""

# Triton unrolls loops over tuples that grow, whose types mypy cannot follow.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from monai_convformer.ops.runtime.gpu import index_type, level_sides, level_size
from monai_convformer.ops.runtime.levels import Shapes

# A tile is queries x channels. With 256 elements to a warp, a thread reads a corner in one 16-byte load.
FORWARD_TILE, FORWARD_WARPS = 1024, 4
# A single warp needs no barrier before each sample's stores, and spills no registers.
BACKWARD_TILE, BACKWARD_WARPS = 256, 1


def forward(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    out = value.new_empty(value.size(0), locations.size(1), value.size(2) * value.size(3))
    _launch(_forward, FORWARD_TILE, FORWARD_WARPS, shapes, value, locations, weights, out)
    return out


def backward(
    grad_out: Tensor, value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    # Thousands of terms meet in a voxel of a coarse level: too many to add in half precision.
    grad_value = torch.zeros_like(value, dtype=torch.float32)
    grad_locations, grad_weights = torch.empty_like(locations), torch.empty_like(weights)
    tensors = (value, locations, weights, grad_out, grad_value, grad_locations, grad_weights)
    _launch(_backward, BACKWARD_TILE, BACKWARD_WARPS, shapes, *tensors)
    return grad_value.to(value.dtype), grad_locations, grad_weights


def _launch(kernel: triton.JITFunction, tile: int, warps: int, shapes: Shapes, *tensors: Tensor) -> None:
    value, locations = tensors[:2]
    batch, tokens, heads, channels = value.shape
    queries = locations.size(1)
    block_c = triton.next_power_of_2(channels)
    block_q = max(1, tile // block_c)
    with torch.cuda.device_of(value):
        kernel[(batch * heads * triton.cdiv(queries, block_q),)](
            *tensors,
            level_sides(shapes),
            tokens,
            queries,
            HEADS=heads,
            CHANNELS=channels,
            POINTS=locations.size(4),
            BLOCK_Q=block_q,
            BLOCK_C=block_c,
            INDEX=index_type(*tensors),
            num_warps=warps,
        )


@triton.jit(do_not_specialize=["tokens", "queries"])
def _forward(
    value: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    levels: tl.tuple,
    tokens: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    POINTS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    row, live, start = _block(tokens, queries, HEADS, BLOCK_Q, INDEX)
    channel = tl.arange(0, BLOCK_C)[None, :]
    total = tl.zeros((BLOCK_Q, BLOCK_C), tl.float32)
    for level in tl.static_range(len(levels)):
        sides = levels[level]
        for point in range(POINTS):
            sample = (row * len(levels) + level) * POINTS + point
            weight = tl.load(weights + sample, live, 0.0).to(tl.float32)
            lows, fractions = _cell(locations + sample * len(sides), live, sides, INDEX)
            for corner in tl.static_range(2 ** len(sides)):
                token, inside = _corner(lows, sides, corner, INDEX)
                offset = (start + token * HEADS) * CHANNELS + channel
                voxel = tl.load(value + offset, inside & (channel < CHANNELS), 0.0).to(tl.float32)
                total += voxel * _share(weight, fractions, corner, -1)
        start += level_size(sides, INDEX) * HEADS
    tl.store(out + row * CHANNELS + channel, total, live & (channel < CHANNELS))


@triton.jit(do_not_specialize=["tokens", "queries"])
def _backward(
    value: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    grad_out: tl.tensor,
    grad_value: tl.tensor,
    grad_locations: tl.tensor,
    grad_weights: tl.tensor,
    levels: tl.tuple,
    tokens: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    POINTS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    row, live, start = _block(tokens, queries, HEADS, BLOCK_Q, INDEX)
    channel = tl.arange(0, BLOCK_C)[None, :]
    grad = tl.load(grad_out + row * CHANNELS + channel, live & (channel < CHANNELS), 0.0).to(tl.float32)
    for level in tl.static_range(len(levels)):
        sides = levels[level]
        for point in range(POINTS):
            sample = (row * len(levels) + level) * POINTS + point
            weight = tl.load(weights + sample, live, 0.0).to(tl.float32)
            lows, fractions = _cell(locations + sample * len(sides), live, sides, INDEX)

            # All loads come before the first atomic, which the compiler would not move them across.
            dots = ()
            for corner in tl.static_range(2 ** len(sides)):
                token, inside = _corner(lows, sides, corner, INDEX)
                offset = (start + token * HEADS) * CHANNELS + channel
                voxel = tl.load(value + offset, inside & (channel < CHANNELS), 0.0).to(tl.float32)
                dots += (tl.sum(grad * voxel, 1, keep_dims=True),)
            for corner in tl.static_range(2 ** len(sides)):
                token, inside = _corner(lows, sides, corner, INDEX)
                offset = (start + token * HEADS) * CHANNELS + channel
                term = grad * _share(weight, fractions, corner, -1)
                tl.atomic_add(grad_value + offset, term, inside & (channel < CHANNELS), sem="relaxed")

            tl.store(grad_weights + sample, _interpolate(dots, fractions, -1), live)
            for axis in tl.static_range(len(sides)):
                slope = _interpolate(dots, fractions, axis) * sides[axis]
                tl.store(grad_locations + sample * len(sides) + axis, weight * slope, live)
        start += level_size(sides, INDEX) * HEADS


@triton.jit
def _block(
    tokens: tl.tensor, queries: tl.tensor, HEADS: tl.constexpr, BLOCK_Q: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    """This program's rows of (B, Q, heads), which of them exist, and its head's first row of (B, tokens, heads).

    Queries run fastest, so that the programs in flight share one head's values and gradients in the L2 cache.
    """
    program, blocks = tl.program_id(0).to(INDEX), tl.cdiv(queries.to(INDEX), BLOCK_Q)
    batch, head = program // blocks // HEADS, program // blocks % HEADS
    query = program % blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    return (batch * queries + query) * HEADS + head, query < queries, batch * tokens * HEADS + head


@triton.jit
def _cell(location: tl.tensor, live: tl.tensor, sides: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    """For each axis, the voxel below `location` and how far it is on the way to the next."""
    lows, fractions = (), ()
    for axis in tl.static_range(len(sides)):
        position = tl.load(location + axis, live, float("inf")) * sides[axis] - 0.5
        # Whatever touches no voxel, NaN included, moves to a place just outside that is safe to make an integer of.
        position = tl.where((position >= -1) & (position < sides[axis]), position, -2.0)
        low = tl.floor(position)
        lows += (low.to(INDEX),)
        fractions += (position - low,)
    return lows, fractions


@triton.jit
def _corner(lows: tl.tuple, sides: tl.tuple, CORNER: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """A corner's token within its level, and whether it is inside. Bit `axis` of `CORNER` picks the upper voxel."""
    token, inside = 0, True
    for axis in tl.static_range(len(sides)):
        index, side = lows[axis] + (CORNER >> axis & 1), tl.cast(sides[axis], INDEX)
        token = index + token * side
        inside = (index >= 0) & (index < side) & inside
    return token, inside


@triton.jit
def _share(amount: tl.tensor, fractions: tl.tuple, CORNER: tl.constexpr, ALONG: tl.constexpr) -> tl.tensor:
    """`amount` times a corner's interpolation weight, or times its derivative along the axis `ALONG` (-1 for none)."""
    for axis in tl.static_range(len(fractions)):
        if CORNER >> axis & 1:
            amount *= 1.0 if axis == ALONG else fractions[axis]
        else:
            amount *= -1.0 if axis == ALONG else 1 - fractions[axis]
    return amount


@triton.jit
def _interpolate(corners: tl.tuple, fractions: tl.tuple, ALONG: tl.constexpr) -> tl.tensor:
    total = _share(corners[0], fractions, 0, ALONG)
    for corner in tl.static_range(1, len(corners)):
        total += _share(corners[corner], fractions, corner, ALONG)
    return total
