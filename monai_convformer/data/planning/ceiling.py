"""What a grid loses: how the true labels score after the trip to it and back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from monai_convformer.data.grid import Grid, resize
from monai_convformer.data.label_space import UNLABELLED
from monai_convformer.data.layouts import Case
from monai_convformer.data.scatter import LEAST_PIECES, LEAST_VOXELS
from monai_convformer.data.task import Task
from monai_convformer.data.transforms import LoadScand, ToWorkingGridd

CASES = 4  # that are measured, since each is read once more
LEAST_DICE, LEAST_KEPT = 0.95, 0.9
FINENESS = (1, 1.3, 1.7, 2.2, 3)  # tried in turn, along each axis


@dataclass(frozen=True)
class Ceiling:
    dice: float  # the mean over the classes
    pieces: int  # of the classes that come in many
    kept: int

    @classmethod
    def of(cls, task: Task, cases: Sequence[Case]) -> "Ceiling":
        """Over a few of the `cases`, evenly spread. Each class makes the trip by itself, within a box round it."""
        load, to_grid, scores, kept = LoadScand(task), ToWorkingGridd(task), defaultdict(list), []
        for case in cases[:: -(-len(cases) // CASES)]:
            loaded = load({"image": case.images, "label": case.labels})
            grid = to_grid.grid(loaded["scan"])
            for index, mask, back in _trips(grid.arranged(loaded["label"])[0], grid):
                scores[index].append(2 * np.count_nonzero(mask & back) / (mask.sum() + back.sum()))
                kept += _pieces_kept(mask, back)
        return cls(float(np.mean([np.mean(one) for one in scores.values()] or [1])), len(kept), sum(kept))

    @property
    def is_low(self) -> bool:
        return self.dice < LEAST_DICE or self.kept < LEAST_KEPT * self.pieces

    def __str__(self) -> str:
        return f"Dice {self.dice:.3f}" + f" and {self.kept} of {self.pieces} separate pieces" * bool(self.pieces)


def fine_enough(plan: Callable[[float], Task], cases: Sequence[Case]) -> tuple[Task, Ceiling]:
    """The first of ever finer plans whose grid loses little."""
    before = None
    for task in map(plan, FINENESS):
        if task != before and not (ceiling := Ceiling.of(task, cases)).is_low:
            break
        before = task
    return task, ceiling


def _trips(classes: np.ndarray, grid: Grid) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    ratio = np.minimum(np.divide(grid.shape, grid.scan_shape), 1)
    for index, box in enumerate(ndimage.find_objects(classes), 1):
        if box and index != UNLABELLED:
            mask = np.pad(classes[box] == index, [(side, side) for side in np.ceil(2 / ratio).astype(int)])
            coarse = resize(torch.from_numpy(mask).float(), np.round(mask.shape * ratio).astype(int).tolist()) > 0.5
            yield index, mask, (resize(coarse.float(), mask.shape) > 0.5).numpy()


def _pieces_kept(mask: np.ndarray, back: np.ndarray) -> list[bool]:
    pieces, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    sizes, left = (np.bincount(pieces[part], minlength=count + 1)[1:] for part in (mask, back))
    kept = (left > 0)[sizes >= LEAST_VOXELS]
    return kept.tolist() if len(kept) >= LEAST_PIECES else []
