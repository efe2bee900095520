"""Times a training step of the `paper` preset on a GPU beside its peers, and prints a Markdown table."""

import argparse
import gc
from collections.abc import Callable
from functools import partial

import torch
from monai.networks.nets import SwinUNETR
from torch import nn

from monai_convformer import ConvFormer
from monai_convformer.training import DeepDiceCELoss, TrainingStep, make_optimizer
from scripts.markdown import print_header, print_row
from scripts.timing import Timing, measure

CLASSES = 8
LAYOUTS = (torch.contiguous_format, torch.channels_last_3d)


def time_step(build: Callable[[], nn.Module], shape: list[int], layout: torch.memory_format, **speed: bool) -> Timing:
    """The whole update under autocast. The memory includes the weights and the optimiser's state."""
    gc.collect()
    torch.cuda.empty_cache()
    network = build().to("cuda", memory_format=layout)  # type: ignore[call-overload]
    step = TrainingStep(network, DeepDiceCELoss(), make_optimizer(network, "adamw", 2e-4, 0.005), **speed)  # type: ignore[arg-type]
    image = torch.randn(shape, device="cuda")
    label = torch.randint(CLASSES, shape, dtype=torch.uint8, device="cuda")
    step(image, label)  # cuDNN's search tries workspaces of any size
    torch.cuda.reset_peak_memory_stats()
    step(image, label)
    peak = torch.cuda.max_memory_allocated()
    return Timing(measure(partial(step, image, label), "cuda", seconds=1).seconds, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patch", type=int, nargs=3, default=[128, 128, 128])
    parser.add_argument("--batch", type=int, default=2)
    options = parser.parse_args()
    shape = [options.batch, 1, *options.patch]
    paper = partial(ConvFormer, 3, 1, CLASSES, "paper", deep_supervision=True)

    print(f"Training step on {shape}; {torch.cuda.get_device_name()}; torch {torch.__version__}\n")
    print_header(["Network", "Step, peak memory", "Time over ours"])
    ours = time_step(paper, shape, torch.channels_last_3d, compile=True)

    def report(name: str, timing: Timing) -> None:
        print_row([name, str(timing), f"{timing.seconds / ours.seconds:.1f}x"])

    report("ConvFormer `paper`", ours)
    report("with `--compile False`", time_step(paper, shape, torch.channels_last_3d))
    report("with that and `--checkpointing True`", time_step(partial(paper, checkpointing=True), shape, LAYOUTS[1]))
    peers: dict[str, Callable[[], nn.Module]] = {
        "the same network in plain PyTorch": partial(paper, backend="reference"),
        "MONAI SwinUNETR, feature size 48": partial(SwinUNETR, 1, CLASSES, feature_size=48),
    }
    for name, build in peers.items():  # each in the memory layout that suits it better
        report(name, min(time_step(build, shape, layout, replay=False) for layout in LAYOUTS))


if __name__ == "__main__":
    main()
