"""Keeping only the largest connected component of a class. Voxels that share a corner are connected."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from scipy import ndimage

from monai_convformer.data.transforms import with_meta_of

logger = logging.getLogger(__name__)

Box = tuple[slice, ...]


def split_largest(classes: np.ndarray, index: int) -> tuple[Box, np.ndarray, np.ndarray]:
    """A box round the class `index` with a voxel to spare and, within it, its largest component and the rest."""
    mask = classes == index
    tight = next(iter(ndimage.find_objects(mask.view(np.uint8))), (slice(0, 0),) * mask.ndim)
    box = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in tight)
    components, _ = ndimage.label(mask[box], np.ones((3,) * mask.ndim))
    largest = components == np.bincount(components.ravel(), minlength=2)[1:].argmax() + 1
    return box, largest, mask[box] & ~largest


class KeepLargestd(Transform):
    """Change the logits in `pred` so that each of `classes` has one component. The others become background."""

    def __init__(self, classes: Sequence[int], names: Sequence[str], enabled: bool = True) -> None:
        self.classes = classes if enabled else ()
        if listed := ", ".join(names[index] for index in self.classes):
            logger.info(f"Keeping only the largest component of {listed}. To keep all: --keep_largest False")

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if not self.classes:
            return dict(data)
        space = data["label_space"]
        logits = space.as_scores(torch.as_tensor(data["pred"]).as_subclass(torch.Tensor))
        best, untouched = space.decide(logits), logits
        for index in self.classes:
            box, largest, rest = split_largest(best, index)
            if rest.any():
                logits = logits.clone() if logits is untouched else logits  # the case's `logits` stay as they are
                background, scores = logits[0][box], logits[index][box]
                background.copy_(scores.where(torch.from_numpy(rest).to(logits.device), background))
                # All round the rest too, or interpolating to the scan would leave slivers of it.
                apart = ~ndimage.maximum_filter(largest, 3)
                scores.masked_fill_(torch.from_numpy(apart).to(logits.device), float(logits.min()) - 1)
        return {**data, "pred": with_meta_of(data["pred"], logits)}
