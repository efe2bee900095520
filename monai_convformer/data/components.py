"""Removing specks: stray components of a class. Voxels that share a corner are connected."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from scipy import ndimage

from monai_convformer.data.transforms import with_meta_of

SHARE_OF_LARGEST = 0.05  # what makes a speck for a model that did not record how large true structures are


def components(classes: np.ndarray) -> Iterator[tuple[int, tuple[slice, ...], np.ndarray, np.ndarray]]:
    """Each class that occurs, a box round it with a voxel to spare, its numbered components there, and their sizes."""
    for index, tight in enumerate(ndimage.find_objects(classes), 1):
        if tight:
            box = _widened(tight)
            numbered, _ = ndimage.label(classes[box] == index, np.ones((3,) * classes.ndim))
            yield index, box, numbered, np.bincount(numbered.ravel())[1:]


def _surroundings(numbered: np.ndarray, chosen: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """On each `chosen` component, the commonest class around it."""
    around = np.zeros(len(chosen) + 1, np.uint8)
    for number, tight in enumerate(ndimage.find_objects(numbered), 1):
        if chosen[number - 1]:
            own = numbered[box := _widened(tight)] == number
            around[number] = np.bincount(classes[box][ndimage.maximum_filter(own, 3) & ~own]).argmax()
    return around[numbered]


def _widened(box: Sequence[slice]) -> tuple[slice, ...]:
    return tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)


class KeepLargestd(Transform):
    """Change the scores in `pred` so that specks take the class around them, and list them as `removed`.

    Args:
        classes: for each class to clean, the number of voxels below which a component is a speck. A class's largest
            component never is one.
    """

    def __init__(self, classes: Mapping[int, float | None], names: Sequence[str], enabled: bool = True) -> None:
        self.classes, self.names = classes if enabled else {}, names

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if not self.classes:
            return dict(data)
        space = data["label_space"]
        removed: list[dict[str, Any]] = []
        logits = space.as_scores(torch.as_tensor(data["pred"]).as_subclass(torch.Tensor))
        best = space.decide(logits)
        scale = np.prod(data["scan"].shape) / best.size if "scan" in data else 1
        for index, box, numbered, sizes in components(best):
            limit = self.classes.get(index, 0)
            is_speck = sizes < min(SHARE_OF_LARGEST * sizes.max() if limit is None else limit, sizes.max())
            if is_speck.any():
                logits = logits if removed else logits.clone()  # the case's `logits` stay as they are
                removed += [{"class": self.names[index], "voxels": round(size * scale)} for size in sizes[is_speck]]
                specks, scores = np.append(False, is_speck)[numbered], logits[index][box]
                around = _surroundings(numbered, is_speck, best[box])
                for other in np.unique(around[specks]):
                    theirs = logits[other][box]
                    theirs.copy_(scores.where(torch.from_numpy(specks & (around == other)).to(logits.device), theirs))
                # All round the specks too, or interpolating to the scan would leave slivers of them.
                apart = ~ndimage.maximum_filter((numbered > 0) & ~specks, 3)
                scores.masked_fill_(torch.from_numpy(apart).to(logits.device), float(logits.min()) - 1)
        return {**data, "pred": with_meta_of(data["pred"], logits), "removed": removed}
