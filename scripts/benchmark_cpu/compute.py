"""The ops, the network's forward pass and a training step, on tensors in memory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from operator import itemgetter
from typing import Any

import torch
from monai.networks.nets import UNETR, DynUNet, SwinUNETR
from monai.transforms import Compose
from torch import Tensor, nn
from torch.nn import functional as F

from monai_convformer import ConvFormer
from monai_convformer.data.patches import MARGIN
from monai_convformer.data.planning.recipes import RECIPES
from monai_convformer.networks import PRESETS
from monai_convformer.networks.blocks import use_channels_last
from monai_convformer.ops import deformable_attention, fixed_weights
from monai_convformer.ops.runtime.dispatch import DEFAULTS
from monai_convformer.training import (
    DeepDiceCELoss,
    RandBatchAffined,
    RandBatchIntensityd,
    TrainingStep,
    WeightAverage,
    make_optimizer,
)
from monai_convformer.training.precision import cpu_has_bfloat16
from scripts.benchmark_cpu import runtimes
from scripts.benchmark_cpu.bench import Bench, Row, Work, by
from scripts.benchmark_ops import OPS, SIZES, Size, both_passes

_FOR_GOOD = ExitStack()  # of a forked process, which ends with its measurement

CLASSES = 8
ITSELF = 'Itself with `backend="reference"`'
PATCHES = [(256, 256), (64, 64, 64)]
# A preset, a batch's size followed by its patch, and the classes.
STEPS = [
    *product(["tiny"], [(8, 128, 128), (2, 64, 64, 64)], [2, 9]),
    *product(["small"], [(8, 192, 192), (2, 64, 64, 64)], [2, 9]),
    *product(["paper"], [(2, 192, 192), (2, 48, 48, 48)], [9]),
]
QUICK_STEPS = [("tiny", (2, 32, 32), 2), ("tiny", (2, 16, 16, 16), 9)]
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
    """One forward pass of one patch, each peer in its fastest precision and layout. Memory is added to the weights."""
    presets, patches, peers = (["tiny"], [(16, 16, 16)], QUICK_PEERS) if bench.quick else ([*PRESETS], PATCHES, PEERS)
    for preset in presets:
        for patch in patches:
            _load_kernels(preset, len(patch))
            build = partial(ConvFormer, len(patch), 1, CLASSES, preset)
            work, ours = (
                f"`{preset}`, {by(patch)}",
                bench.repeated(partial(_forward, build, patch, cpu_has_bfloat16()), 2),
            )
            others = peers if (preset, patch) == (presets[-1], patches[-1]) else {}
            for name, other in [(ITSELF, partial(build, backend="reference")), *others.items()]:
                ways = product(_precisions(), [False] if name == ITSELF else [False, True])
                yield Row(
                    work, ours, name, min(bench.repeated(partial(_forward, other, patch, *way), 2) for way in ways)
                )
            if preset == "small":
                yield from (Row(work, ours, *timed) for timed in runtimes.timings(bench, build, patch, _precisions()))


def step_rows(bench: Bench) -> Iterator[Row]:
    """Augmentation, forward, loss, backward, optimiser and weight average. Memory is what they add to the weights."""

    def step(preset: str, batch: tuple[int, ...], classes: int, backend: str, amp: bool) -> Work:
        (count, *patch), recipe = batch, RECIPES[preset].training
        network = ConvFormer(len(patch), 1, classes, preset, deep_supervision=True, backend=backend)
        optimizer = make_optimizer(network, recipe["optimizer"], recipe["learning_rate"], recipe["weight_decay"])
        update, average = TrainingStep(network, DeepDiceCELoss(), optimizer, amp=amp), WeightAverage(network, 0.99)
        augment = Compose(
            [RandBatchAffined(patch, None, [0], 20, 0.15, 0.08 * (len(patch) == 2)), RandBatchIntensityd(0.3)]
        )
        canvas = [round(side * MARGIN) for side in patch]
        label = F.interpolate(torch.randint(classes, (count, 1, *[8] * len(patch)), dtype=torch.uint8), canvas)
        cut_outs = {"image": torch.randn(label.shape), "label": label}
        return lambda: (update(*itemgetter("image", "label")(augment(cut_outs))), average.update(1000))

    for preset, batch, classes in QUICK_STEPS if bench.quick else STEPS:
        _load_kernels(preset, len(batch) - 1)
        ours = bench.repeated(partial(step, preset, batch, classes, "auto", True), 3)
        theirs = min(
            bench.repeated(partial(step, preset, batch, classes, "reference", amp), 1) for amp in _precisions()
        )
        yield Row(f"`{preset}`, {batch[0]} of {by(batch[1:])}, {classes} classes", ours, ITSELF, theirs)


def _precisions() -> list[bool]:
    """Whether to use bfloat16, for each precision that is worth trying."""
    return [False, True] if cpu_has_bfloat16() else [False]


def _forward(build: Any, patch: tuple[int, ...], half: bool, channels_last: bool = False) -> Work:
    network, image = build().eval(), torch.randn(1, 1, *patch)
    if channels_last:
        use_channels_last(network, len(patch))
    for context in (torch.autocast("cpu", enabled=half), fixed_weights()):
        _FOR_GOOD.enter_context(context)  # as over all windows of a scan: weights are cast and folded once
    return partial(torch.no_grad()(network.forward), image)


@cache
def _load_kernels(preset: str, dims: int) -> None:
    """Before forking, so that no measurement holds Numba's start or the imports of the first optimiser."""
    shallow = {"blocks": (1, 1, 1), "decoder_blocks": 1, "layers": (1, 1, 1, 1)}
    network = ConvFormer(dims, 1, CLASSES, preset, architecture=shallow)
    image = torch.randn(2, 1, *[16] * dims)
    TrainingStep(network, DeepDiceCELoss(), make_optimizer(network, "adamw", 1e-3, 0))(image, (image > 0).byte())
    RandBatchAffined([16] * dims, None, [], 0, 0)({"image": image, "label": (image > 0).byte()})
