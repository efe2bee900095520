"""Times forward plus backward of the fused ops beside their plain PyTorch references, and prints a Markdown table."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from monai_convformer.ops import deformable_attention, depthwise_conv
from monai_convformer.ops.runtime.dispatch import DEFAULTS
from scripts.markdown import print_header, print_row
from scripts.timing import Timing, measure

POINTS = 4


class Size(NamedTuple):
    batch: int
    shapes: list[list[int]]
    heads: int
    width: int

    @property
    def levels(self) -> str:
        return ", ".join("x".join(map(str, shape)) for shape in self.shapes)


SIZES = {
    "cpu": [
        Size(1, [[12, 24, 24], [6, 12, 12]], 6, 64),
        Size(2, [[16, 24, 16]], 2, 16),
        Size(2, [[8, 12, 8], [4, 6, 4], [2, 3, 2]], 4, 16),
        Size(2, [[56, 56]], 6, 64),
        Size(8, [[32, 32]], 2, 16),
        Size(8, [[32, 32], [16, 16], [8, 8]], 4, 16),
    ],
    "cuda": [
        Size(2, [[32, 32, 32], [16, 16, 16], [8, 8, 8]], 6, 64),
        Size(8, [[56, 56], [28, 28], [14, 14]], 6, 64),
    ],
}
DTYPES = {"cpu": [torch.float32], "cuda": [torch.bfloat16, torch.float32]}


def attention_inputs(size: Size) -> list[Tensor]:
    """Every token is a query, and looks about two voxels around itself on each level."""
    centres = torch.cat([torch.cartesian_prod(*[(torch.arange(n) + 0.5) / n for n in shape]) for shape in size.shapes])
    offsets = 2 * torch.randn(size.batch, len(centres), size.heads, len(size.shapes), POINTS, centres.shape[1])
    locations = centres[:, None, None, None] + offsets / torch.tensor(size.shapes)[:, None]
    return [torch.randn(size.batch, len(centres), size.heads, size.width), locations, torch.rand(offsets.shape[:-1])]


def convolution_inputs(size: Size) -> list[Tensor]:
    channels = size.heads * size.width
    tokens = torch.randn(size.batch, sum(map(math.prod, size.shapes)), channels)
    return [tokens, torch.randn(channels, 1, *[3] * len(size.shapes[0])), torch.randn(channels)]


OPS = {deformable_attention: attention_inputs, depthwise_conv: convolution_inputs}


def both_passes(op: Callable[..., Tensor], size: Size, inputs: list[Tensor], backend: str) -> Callable[[], object]:
    grad = torch.randn_like(inputs[0]).flatten(2)
    return lambda: torch.autograd.grad(op(inputs[0], size.shapes, *inputs[1:], backend), inputs, grad)


def compare(
    op: Callable[..., Tensor], size: Size, inputs: list[Tensor], device: str, timer: Callable[..., Timing]
) -> list[str]:
    """The table's cells for the kernel, the reference and, on CUDA, the compiled reference."""

    def against(function: Callable[..., Tensor]) -> list[str]:
        other = timer(both_passes(function, size, inputs, "reference"))
        return [str(other), f"{other.seconds / fused.seconds:.1f}x"]

    fused = timer(both_passes(op, size, inputs, DEFAULTS[device]))  # by name: a fallback must not pass for the kernel
    cells = [str(fused), *against(op)]
    if device == "cuda":  # compiling takes far longer than measuring, so only the main case is compiled
        main_case = op is deformable_attention and len(size.shapes[0]) == 3
        cells += against(torch.compile(op, fullgraph=True, dynamic=False)) if main_case else ["", ""]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SIZES), default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="1 measures process CPU time")
    options = parser.parse_args()
    device = options.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    cpu_time = device == "cpu" and options.threads == 1
    timer = partial(measure, device=device, clock=time.process_time if cpu_time else time.perf_counter)

    hardware = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {options.threads} thread(s)"
    print(f"Forward + backward; {hardware}; torch {torch.__version__}; {'CPU' if cpu_time else 'wall'} time\n")
    header = ["Op", "Levels", "Batch", "Heads x width", "Type", "Kernel", "Reference", "Speed-up"]
    header += ["Compiled reference", "Speed-up"] if device == "cuda" else []
    print_header(header)
    for op, make_inputs in OPS.items():
        for size in SIZES[device]:
            for dtype in DTYPES[device]:
                first, *others = make_inputs(size)
                inputs = [tensor.to(device).requires_grad_() for tensor in (first.to(dtype), *others)]
                labels = [op.__name__, size.levels, str(size.batch), f"{size.heads} x {size.width}"]
                print_row([*labels, str(dtype).removeprefix("torch."), *compare(op, size, inputs, device, timer)])


if __name__ == "__main__":
    main()
