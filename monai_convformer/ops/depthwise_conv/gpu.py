"""Depth-wise convolution on CUDA, all levels in one launch. A picture is treated as a volume one voxel deep."""

# Triton unrolls loops over tuples that grow, whose types mypy cannot follow.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from monai_convformer.ops.runtime.gpu import index_type, level_sides, level_size
from monai_convformer.ops.runtime.levels import Shapes

# 64 half-precision channels fill a cache line.
BLOCK_CHANNELS = 64
# A tile is tokens x channels. Two tokens to a thread share each load of the weights; four take 220 registers.
CONVOLVE_TILE, CONVOLVE_WARPS = 2048, 4
# One token to a thread: ten running sums of eight channels already take 80 registers.
CORRELATE_TILE, CORRELATE_WARPS = 1024, 4
# Tiles summed by one program: enough to outweigh its final reduction, few enough to fill the card with programs.
CORRELATE_STEPS = 32


def forward(tokens: Tensor, shapes: Shapes, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _apply(tokens, shapes, weight, bias, mirror=False)


def backward(grad_out: Tensor, tokens: Tensor, shapes: Shapes, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    settings = _settings(tokens, shapes, weight, CORRELATE_TILE)
    channels = tokens.size(2)
    depth, height, width = settings["KERNEL"]
    chunks = triton.cdiv(settings["rows"], settings["BLOCK_T"] * CORRELATE_STEPS)
    # Partial sums in place of atomics keep the result deterministic. Each plane of taps is followed by the bias.
    partial = tokens.new_empty(chunks, depth, height * width + 1, channels, dtype=torch.float32)
    with torch.cuda.device_of(tokens):
        _correlate[(chunks * depth * triton.cdiv(channels, settings["BLOCK_C"]),)](
            grad_out, tokens, partial, **settings, STEPS=CORRELATE_STEPS, num_warps=CORRELATE_WARPS
        )
    sums = partial.sum(0)
    grad_weight = torch.empty_like(weight)
    grad_weight.view(channels, depth, -1).copy_(sums[:, :-1].permute(2, 0, 1))
    return _apply(grad_out, shapes, weight, None, mirror=True), grad_weight, sums[0, -1].to(weight.dtype, copy=True)


def _apply(tokens: Tensor, shapes: Shapes, weight: Tensor, bias: Tensor | None, mirror: bool) -> Tensor:
    settings = _settings(tokens, shapes, weight, CONVOLVE_TILE)
    taps = weight.flatten(1).T.contiguous()  # channels innermost, for wide loads
    out = torch.empty_like(tokens)
    blocks = triton.cdiv(settings["rows"], settings["BLOCK_T"]) * triton.cdiv(tokens.size(2), settings["BLOCK_C"])
    with torch.cuda.device_of(tokens):
        _convolve[(blocks,)](tokens, taps, bias, out, **settings, MIRROR=mirror, num_warps=CONVOLVE_WARPS)
    return out


def _settings(tokens: Tensor, shapes: Shapes, weight: Tensor, tile: int) -> dict:
    """The arguments that both kernels take."""
    batch, count, channels = tokens.shape
    block_c = min(BLOCK_CHANNELS, triton.next_power_of_2(channels))
    return {
        "levels": level_sides(tuple((1, *shape)[-3:] for shape in shapes)),
        "count": count,
        "rows": batch * count,
        "CHANNELS": channels,
        "KERNEL": (1, *weight.shape[2:])[-3:],
        "BLOCK_T": tile // block_c,
        "BLOCK_C": block_c,
        "INDEX": index_type(tokens),
    }


@triton.jit(do_not_specialize=["count", "rows"])
def _convolve(
    tokens: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    levels: tl.tuple,
    count: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INDEX: tl.constexpr,
    MIRROR: tl.constexpr,
) -> None:
    block, channel = _block(CHANNELS, BLOCK_C, INDEX)
    row = block * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    live = (row < rows) & (channel < CHANNELS)
    offset = row * CHANNELS + channel
    place = _place(row % count, levels, INDEX)
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)
    for plane in range(KERNEL[0]):
        for tap in tl.static_range(KERNEL[1] * KERNEL[2]):
            index = plane * KERNEL[1] * KERNEL[2] + tap
            if MIRROR:
                index = KERNEL[0] * KERNEL[1] * KERNEL[2] - 1 - index
            weight = tl.load(taps + index * CHANNELS + channel, channel < CHANNELS, 0.0).to(tl.float32)
            total += weight * _neighbour(tokens + offset, live, place, plane, tap, CHANNELS, KERNEL)
    tl.store(out + offset, total, live)


@triton.jit(do_not_specialize=["count", "rows"])
def _correlate(
    grad_out: tl.tensor,
    tokens: tl.tensor,
    partial: tl.tensor,
    levels: tl.tuple,
    count: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INDEX: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """One chunk of tokens' part of the gradient of one plane of taps, and of the bias."""
    TAPS: tl.constexpr = KERNEL[1] * KERNEL[2]
    block, channel = _block(CHANNELS, BLOCK_C, INDEX)
    chunk, plane = block // KERNEL[0], block % KERNEL[0]
    sums = ()
    for _ in tl.static_range(TAPS + 1):
        sums += (tl.zeros((BLOCK_T, BLOCK_C), tl.float32),)
    for step in range(STEPS):
        row = (chunk * STEPS + step) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
        live = (row < rows) & (channel < CHANNELS)
        offset = row * CHANNELS + channel
        place = _place(row % count, levels, INDEX)
        grad = tl.load(grad_out + offset, live, 0.0).to(tl.float32)
        updated = ()
        for tap in tl.static_range(TAPS):
            updated += (sums[tap] + grad * _neighbour(tokens + offset, live, place, plane, tap, CHANNELS, KERNEL),)
        updated += (sums[TAPS] + grad,)
        sums = updated
    for tap in tl.static_range(TAPS + 1):
        total = tl.sum(sums[tap], 0, keep_dims=True)
        tl.store(partial + (block * (TAPS + 1) + tap) * CHANNELS + channel, total, channel < CHANNELS)


@triton.jit
def _block(CHANNELS: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """This program's block of tokens and its channels. Channels run fastest, so memory is read in order."""
    program, blocks = tl.program_id(0).to(INDEX), (CHANNELS + BLOCK_C - 1) // BLOCK_C
    return program // blocks, program % blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]


@triton.jit
def _place(token: tl.tensor, levels: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    """Each token's (z, y, x), then the (depth, height, width) of its level."""
    depth, height, width = levels[0]
    local = token
    for level in tl.static_range(1, len(levels)):
        token -= level_size(levels[level - 1], INDEX)
        local = tl.where(token >= 0, token, local)
        depth = tl.where(token >= 0, levels[level][0], depth)
        height = tl.where(token >= 0, levels[level][1], height)
        width = tl.where(token >= 0, levels[level][2], width)
    depth, height, width = tl.cast(depth, INDEX), tl.cast(height, INDEX), tl.cast(width, INDEX)
    return local // width // height, local // width % height, local % width, depth, height, width


@triton.jit
def _neighbour(
    centre: tl.tensor,
    live: tl.tensor,
    place: tl.tuple,
    plane: tl.tensor,
    TAP: tl.constexpr,
    CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr,
) -> tl.tensor:
    """The tokens under one tap of one plane of the kernel; zero beyond the edge of their level."""
    z, y, x, depth, height, width = place
    dz, dy, dx = plane - KERNEL[0] // 2, TAP // KERNEL[2] - KERNEL[1] // 2, TAP % KERNEL[2] - KERNEL[2] // 2
    inside = (z + dz >= 0) & (z + dz < depth) & (y + dy >= 0) & (y + dy < height) & (x + dx >= 0) & (x + dx < width)
    return tl.load(centre + (height * dz + dy) * width * CHANNELS + dx * CHANNELS, live & inside, 0.0).to(tl.float32)
