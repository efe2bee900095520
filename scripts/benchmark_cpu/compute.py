"""The ops, the network's forward pass and a training step, on tensors in memory."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from monai.networks.nets import UNETR, DynUNet, SwinUNETR
from torch import Tensor, nn

from monai_convformer import ConvFormer
from monai_convformer.data.planning.recipes import RECIPES
from monai_convformer.networks import PRESETS
from monai_convformer.ops import deformable_attention
from monai_convformer.ops.runtime.dispatch import DEFAULTS
from monai_convformer.training import DeepDiceCELoss, TrainingStep, make_optimizer
from scripts.benchmark_cpu.bench import Bench, Row, Work, by
from scripts.benchmark_ops import OPS, SIZES, Size, both_passes

CLASSES = 8
ITSELF = 'Itself with `backend="reference"`'
# Each is a small and a large size in 2D, then in 3D. A batch is its size, then the patch.
PATCHES = [(128, 128), (256, 256), (32, 32, 32), (64, 64, 64)]
BATCHES = {
    "tiny": [(8, 128, 128), (8, 256, 256), (2, 64, 64, 64), (2, 96, 96, 96)],
    "small": [(8, 96, 96), (8, 192, 192), (2, 32, 32, 32), (2, 64, 64, 64)],
    "paper": [(2, 96, 96), (2, 192, 192), (2, 32, 32, 32), (2, 48, 48, 48)],
}
QUICK_BATCHES = {"tiny": [(2, 32, 32), (2, 16, 16, 16)]}
PEERS: dict[str, Callable[[], nn.Module]] = {
    "SwinUNETR, feature size 48": partial(SwinUNETR, 1, CLASSES, feature_size=48),
    "DynUNet, 31M": partial(DynUNet, 3, 1, CLASSES, [3] * 6, [1] + [2] * 5, [2] * 5, [32, 64, 128, 256, 320, 320]),
    "UNETR": partial(UNETR, 1, CLASSES, PATCHES[-1]),
}
QUICK_PEERS: dict[str, Callable[[], nn.Module]] = {
    "DynUNet, 3 levels": partial(DynUNet, 3, 1, CLASSES, [3] * 3, [1, 2, 2], [2, 2])
}


def op_rows(bench: Bench) -> Iterator[Row]:
    """Forward plus backward. Memory is what a call adds to its inputs."""

    def passes(op: Callable[..., Tensor], size: Size, backend: str, compile: bool = False) -> Work:
        torch.manual_seed(0)
        inputs = [tensor.requires_grad_() for tensor in OPS[op](size)]  # type: ignore[index]
        work = both_passes(torch.compile(op, fullgraph=True, dynamic=False) if compile else op, size, inputs, backend)
        if backend != "reference" or compile:
            work()  # a compiler's memory is not the op's
        return work

    sizes = [Size(1, [[4, 4, 4]], 2, 16)] if bench.quick else SIZES["cpu"]
    for op, peer in zip(OPS, ("`grid_sample`", "torch's grouped convolution"), strict=True):
        for size in sizes:
            work = f"`{op.__name__}`, {size.batch} of {size.levels}, {size.heads} heads of {size.width}"
            ours = bench.repeated(partial(passes, op, size, DEFAULTS["cpu"]), seconds=0.3)
            yield Row(work, ours, peer, bench.repeated(partial(passes, op, size, "reference"), seconds=0.3))
            if op is deformable_attention and size in sizes[:2]:  # compiling takes far longer than measuring
                compiled = bench.repeated(partial(passes, op, size, "reference", compile=True))
                yield Row(work, ours, f"{peer} under `torch.compile`", compiled)


def network_rows(bench: Bench) -> Iterator[Row]:
    """One forward pass of one patch. Memory is what it adds to the weights."""

    def forward(build: Any, patch: tuple[int, ...]) -> Work:
        return partial(torch.no_grad()(build().eval().forward), torch.randn(1, 1, *patch))

    presets, patches, peers = (["tiny"], PATCHES[::2], QUICK_PEERS) if bench.quick else ([*PRESETS], PATCHES, PEERS)
    for preset in presets:
        for patch in patches:
            _load_kernels(preset, len(patch))
            build = partial(ConvFormer, len(patch), 1, CLASSES, preset)
            ours = bench.repeated(partial(forward, build, patch))
            others = peers if (preset, patch) == (presets[-1], patches[-1]) else {}
            for name, other in [(ITSELF, partial(build, backend="reference")), *others.items()]:
                yield Row(f"`{preset}`, {by(patch)}", ours, name, bench.repeated(partial(forward, other, patch)))


def step_rows(bench: Bench) -> Iterator[Row]:
    """Forward, loss with deep supervision, backward and the preset's optimiser. Memory is what they add to weights."""

    def step(preset: str, batch: tuple[int, ...], backend: str) -> Work:
        recipe, shape = RECIPES[preset].training, (batch[0], 1, *batch[1:])
        network = ConvFormer(len(batch) - 1, 1, CLASSES, preset, deep_supervision=True, backend=backend)
        optimizer = make_optimizer(network, recipe["optimizer"], recipe["learning_rate"], recipe["weight_decay"])
        update = TrainingStep(network, DeepDiceCELoss(), optimizer)
        return partial(update, torch.randn(shape), torch.randint(CLASSES, shape, dtype=torch.uint8))

    for preset, batches in (QUICK_BATCHES if bench.quick else BATCHES).items():
        for batch in batches:
            _load_kernels(preset, len(batch) - 1)
            ours, theirs = (bench.repeated(partial(step, preset, batch, name), 1) for name in ("auto", "reference"))
            optimizer = RECIPES[preset].training["optimizer"]
            yield Row(f"`{preset}` ({optimizer}), {batch[0]} of {by(batch[1:])}", ours, ITSELF, theirs)


@cache
def _load_kernels(preset: str, dims: int) -> None:
    """Before forking, so that no measurement holds Numba's start or the imports of the first optimiser."""
    shallow = {"blocks": (1, 1, 1), "decoder_blocks": 1, "layers": (1, 1, 1, 1)}
    network = ConvFormer(dims, 1, CLASSES, preset, architecture=shallow)
    image = torch.randn(2, 1, *[16] * dims)
    network(image).sum().backward()
    with torch.no_grad():
        network.eval()(image)
    make_optimizer(network, "adamw", 1e-3, 0)
