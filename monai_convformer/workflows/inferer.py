"""Sliding windows over pictures, volumes and stacks of slices."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from monai.inferers import SlidingWindowInfererAdapt
from torch import Tensor

VOXELS_AT_ONCE = {"cuda": 2**21, "cpu": 2**17}  # small windows go through the network together


class WindowInferer(SlidingWindowInfererAdapt):
    """Gaussian-weighted windows, stitched on the CPU where the GPU has no room. 2D windows take a volume by slices."""

    def __init__(self, roi_size: Sequence[int], overlap: float = 0.5, mode: str = "gaussian", **kwargs: Any) -> None:
        self.automatic_batch = "sw_batch_size" not in kwargs
        super().__init__(roi_size, overlap=overlap, mode=mode, **kwargs)
        self.sides = tuple(roi_size)

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        if self.automatic_batch:
            self.sw_batch_size = max(1, VOXELS_AT_ONCE["cuda" if inputs.is_cuda else "cpu"] // prod(self.sides))
        by_slices = inputs.dim() - 2 > len(self.sides)
        images = inputs.transpose(1, 2).flatten(0, 1) if by_slices else inputs
        logits: Any = super().__call__(images, network, *args, **kwargs)
        return logits.unflatten(0, (len(inputs), -1)).transpose(1, 2) if by_slices else logits
