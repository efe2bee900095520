"""Sliding windows over pictures, volumes and stacks of slices."""

import logging
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import combinations
from math import prod
from typing import Any

import torch
from monai.data.utils import compute_importance_map
from monai.inferers import SlidingWindowInfererAdapt
from torch import Tensor

logger = logging.getLogger(__name__)


def voxels_at_once(device: torch.device) -> int:
    """Small windows and small cases go through the network together, up to this size."""
    return 2**21 if device.type == "cuda" else 2**18


class WindowInferer(SlidingWindowInfererAdapt):
    """Gaussian-weighted windows, stitched on the CPU where the GPU has no room. 2D windows take a volume by slices.

    With `mirror`, a window's logits are the mean over its mirror images along every subset of `mirror_axes`.
    """

    def __init__(
        self,
        roi_size: Sequence[int],
        overlap: float = 0.5,
        mode: str = "gaussian",
        mirror: bool = False,
        mirror_axes: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        self.automatic_batch = "sw_batch_size" not in kwargs
        super().__init__(roi_size, overlap=overlap, mode=mode, **kwargs)
        self.sides = tuple(roi_size)
        axes = sorted({axis + 2 for axis in mirror_axes}) if mirror else []
        self.flips = [flip for count in range(len(axes)) for flip in combinations(axes, count + 1)]
        if mirror and not axes:
            logger.warning("Mirroring changes nothing here: the model was not trained on mirror images.")

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        if self.automatic_batch:
            self.sw_batch_size = max(1, voxels_at_once(inputs.device) // prod(self.sides))
        inputs = inputs.as_subclass(Tensor)  # a MetaTensor would be followed through every layer
        by_slices = inputs.dim() - 2 > len(self.sides)
        images = inputs.transpose(1, 2).flatten(0, 1) if by_slices else inputs
        logits: Any = super().__call__(images, partial(self._mirrored, network), *args, **kwargs)
        return logits.unflatten(0, (len(inputs), -1)).transpose(1, 2) if by_slices else logits

    @property
    def is_weighted_mean(self) -> bool:
        """Whether the logits are no more than the mean of the network's own, by `importance`."""
        return not (self.flips or self.with_coord) and min(self.sides) > 0

    def importance(self) -> Tensor:
        if self.roi_weight_map is not None:
            return self.roi_weight_map.reshape(self.sides).float().cpu()
        return compute_importance_map(self.sides, self.mode, self.sigma_scale)

    def collect(self, image: Tensor, network: Callable, found: dict[tuple[int, ...], Tensor]) -> Tensor:
        """Leave each window's output in `found`, by where it starts in the padded `image`, a batch of one volume."""

        def keep(windows: Tensor, places: Sequence[Sequence[slice]]) -> Tensor:
            for (plane, _, *box), output in zip(places, network(windows).cpu(), strict=True):
                found[tuple(int(side.start) for side in (plane, *box)[-3:])] = output
            return torch.zeros_like(windows[:, :1])

        locating = copy(self)
        locating.with_coord = True
        return locating(image, keep)

    def _mirrored(self, network: Callable, windows: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        total = network(windows, *args, **kwargs)
        for axes in self.flips:
            total = total.float() + network(windows.flip(axes), *args, **kwargs).flip(axes)
        return total / (len(self.flips) + 1) if self.flips else total
