"""The endless stream of training patches. Patch number n depends on the seed and n alone."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose

from monai_convformer.data.cache import CachedCases
from monai_convformer.utils.distributed import rank, world_size

MARGIN = 1.3  # patches are cut this much larger, so that augmentation can turn and shrink them
SHIFT = 0.1  # how far, as a share of its side, a patch may hang over the image


class Patches(torch.utils.data.Dataset):
    """Random crops of cached cases. A patch with fewer axes than the images comes from one slice."""

    def __init__(
        self,
        data: Sequence[Mapping[str, Any]],
        transform: Compose,
        cache_dir: Path,
        patch: Sequence[int],
        foreground_share: float,
        seed: int,
    ) -> None:
        self.cases = CachedCases(data, transform, cache_dir)
        self.patch, self.foreground_share, self.seed = np.array(patch), foreground_share, seed
        self.canvas = self.patch + 2 * np.ceil(self.patch * (MARGIN - 1) / 2).astype(int)
        *_, known = self.cases.arrays(0)
        self.rarity = _rarity(self.cases) if len(known) else None  # only partial labels say what is known

    def __getitem__(self, number: int) -> dict[str, torch.Tensor]:
        random = np.random.default_rng([self.seed, 0, number])
        lap, place = divmod(number, len(self.cases))
        image, label, points, known = self.cases.arrays(_case_order(self.seed, lap, len(self.cases))[place])
        on_class = len(points) and random.random() < self.foreground_share
        point = self._point(label, points, random) if on_class else None
        if image.ndim - 1 > len(self.patch):
            index, point = (random.integers(image.shape[1]), None) if point is None else (point[0], point[1:])
            image, label = image[:, index], label[:, index]
        corner = self._corner(np.array(image.shape[1:]), point, random) - (self.canvas - self.patch) // 2
        patch = {"image": _crop(image, corner, self.canvas), "label": _crop(label, corner, self.canvas)}
        return patch | {"known": torch.tensor(known)} if len(known) else patch

    def _point(self, label: np.ndarray, points: np.ndarray, random: np.random.Generator) -> np.ndarray:
        if self.rarity is None:
            return points[random.integers(len(points))]
        weights = self.rarity[_classes_at(label, points)]
        return points[random.choice(len(points), p=weights / weights.sum())]

    def _corner(self, shape: np.ndarray, point: np.ndarray | None, random: np.random.Generator) -> np.ndarray:
        spare, overhang = shape - self.patch, np.round(SHIFT * self.patch).astype(int)
        low, high = np.minimum(spare, 0) - overhang, np.maximum(spare, 0) + overhang
        if point is None:
            return random.integers(low, high + 1)
        return np.clip(point - random.integers(self.patch // 4, self.patch - self.patch // 4), low, high)


@lru_cache(maxsize=2)
def _case_order(seed: int, lap: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 1, lap]).permutation(count)


def _crop(array: np.ndarray, corner: np.ndarray, size: np.ndarray) -> torch.Tensor:
    """Zero outside the array, as sliding windows pad it."""
    start = np.clip(corner, 0, array.shape[1:])
    stop = np.clip(corner + size, start, array.shape[1:])
    crop = np.zeros((len(array), *size), array.dtype)
    crop[:, *map(slice, start - corner, stop - corner)] = array[:, *map(slice, start, stop)]
    return torch.from_numpy(crop)


class StepBatches(torch.utils.data.Sampler[list[int]]):
    """The patch numbers of each step from `start` on. The ranks' batches, joined, are one process's larger batch."""

    def __init__(self, batch_size: int, start: int = 0) -> None:
        self.batch_size, self.start = batch_size, start

    def __iter__(self) -> Iterator[list[int]]:
        for step in itertools.count(self.start):
            first = (step * world_size() + rank()) * self.batch_size
            yield list(range(first, first + self.batch_size))


def _classes_at(label: np.ndarray, points: np.ndarray) -> np.ndarray:
    return label[0][tuple(points.T)]


def _rarity(cases: CachedCases) -> np.ndarray:
    """By class, one over the number of cases that have it, so that a class that few have drawn gets its share too."""
    drawn = [np.unique(_classes_at(label, points)) for _, label, points, _ in map(cases.arrays, range(len(cases)))]
    return 1 / np.bincount(np.concatenate(drawn), minlength=256).clip(min=1)
