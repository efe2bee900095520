"""Times training steps on a GPU beside compiled peers, and prints a Markdown table.

Each network has a process of its own. They compile side by side, and take turns on the GPU for everything else.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from monai.networks.nets import DynUNet, SwinUNETR
from torch import nn

from monai_convformer import ConvFormer
from monai_convformer.training import DeepDiceCELoss, TrainingStep, make_optimizer
from scripts.markdown import print_header, print_row
from scripts.timing import Timing, measure

CLASSES, BATCH = 8, 2
LAYOUTS = {"last": torch.channels_last_3d, "first": torch.contiguous_format}


@dataclass(frozen=True)
class Entry:
    name: str
    build: Callable[[], nn.Module]
    optimizer: str = "adamw"
    compile: bool = True
    replay: bool = True
    layouts: tuple[str, ...] = ("last",)  # of which the one that is faster uncompiled is taken


def convformer(preset: str, **settings: Any) -> Callable[[], nn.Module]:
    return partial(ConvFormer, 3, 1, CLASSES, preset, deep_supervision=True, **settings)


SWIN = partial(SwinUNETR, 1, CLASSES, feature_size=48)
DYNUNET = partial(DynUNet, 3, 1, CLASSES, [3] * 4, [1, 2, 2, 2], [2] * 3, [32, 64, 128, 256], deep_supervision=True)
GROUPS = {  # by the patch's side. The first of each is ours, as it trains by default.
    128: [
        Entry("ConvFormer `paper`", convformer("paper")),
        Entry("with `--compile False`", convformer("paper"), compile=False),
        Entry("with that and `--checkpointing True`", convformer("paper", checkpointing=True), "adamw", False, False),
        Entry("The same network in plain PyTorch", convformer("paper", backend="reference")),
        Entry("MONAI SwinUNETR, feature size 48", SWIN, replay=False, layouts=(*LAYOUTS,)),
    ],
    96: [
        Entry("ConvFormer `small`", convformer("small"), "muon"),
        Entry("with `--compile False`", convformer("small"), "muon", compile=False),
        Entry("MONAI DynUNet, widths 32 to 256", DYNUNET, layouts=(*LAYOUTS,)),
    ],
}

_ready: dict[str, Any] = {}  # in an entry's process


def _step(entry: Entry, side: int, layout: str, compile: bool, replay: bool) -> tuple[Callable[[], object], int]:
    """A whole update under autocast, once it has run, and its peak memory with the weights and the optimiser."""
    torch.cuda.empty_cache()
    network = entry.build().to("cuda", memory_format=LAYOUTS[layout])  # type: ignore[call-overload]
    optimizer = make_optimizer(network, entry.optimizer, 2e-4, 0.005)
    step = TrainingStep(network, DeepDiceCELoss(), optimizer, compile=compile, replay=replay)
    image = torch.randn(BATCH, 1, side, side, side, device="cuda")
    update = partial(step, image, torch.randint_like(image, CLASSES).byte())
    update()  # cuDNN's search tries workspaces of any size
    if compile and step.network is network:
        raise RuntimeError("torch.compile failed")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    update()
    return update, torch.cuda.max_memory_allocated()


def _timed(update: Callable[[], object], peak: int) -> Timing:
    return Timing(measure(update, "cuda", seconds=1).seconds, peak)


def uncompiled(entry: Entry, side: int) -> Timing:
    """This also lets cuDNN choose its algorithms on a quiet GPU."""
    timing, _ready["layout"] = min(
        (_timed(*_step(entry, side, layout, False, entry.replay and not entry.compile)), layout)
        for layout in entry.layouts
    )
    torch.cuda.empty_cache()
    return timing


def compile_step(entry: Entry, side: int) -> None:
    _ready["step"] = _step(entry, side, _ready["layout"], True, entry.replay)


def compiled() -> Timing:
    timing = _timed(*_ready.pop("step"))
    torch.cuda.empty_cache()
    return timing


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    context = multiprocessing.get_context("spawn")
    jobs = [(entry, side, ProcessPoolExecutor(1, context)) for side, group in GROUPS.items() for entry in group]
    for *_, process in jobs:
        process.submit(int)  # they all start and import meanwhile
    plain = {(entry, side): process.submit(uncompiled, entry, side).result() for entry, side, process in jobs}
    compiling = [process.submit(compile_step, entry, side) for entry, side, process in jobs if entry.compile]
    for future in compiling:
        future.result()

    print(f"Training step on {BATCH} patches; {torch.cuda.get_device_name()}; torch {torch.__version__}\n")
    print_header(["Network", "Patch", "Step, peak memory", "Time over ours", "Launched and uncompiled"])
    ours: dict[int, float] = {}
    for entry, side, process in jobs:
        timing = process.submit(compiled).result() if entry.compile else plain[entry, side]
        ratio = timing.seconds / ours.setdefault(side, timing.seconds)
        print_row([entry.name, f"{side}³", str(timing), f"{ratio:.1f}x", str(plain[entry, side]) * entry.compile])
        process.shutdown()


if __name__ == "__main__":
    main()
