"""What a task's labels mean: from stored values to the network's outputs, and back."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_convformer.data.files import Labels
from monai_convformer.data.files.labels import classes_of
from monai_convformer.data.files.outlines import filled
from monai_convformer.data.files.values import translate
from monai_convformer.data.sparse import undrawn_slices
from monai_convformer.data.task import Task
from monai_convformer.data.window_logits import Logits, WindowLogits
from monai_convformer.metrics import score_case, score_structures
from monai_convformer.metrics.overlap import Counts
from monai_convformer.ops import upsampled_argmax

Row = dict[str, Any]

CERTAIN = 20.0  # a lead in logits that leaves the other classes no probability to speak of
UNLABELLED = 255  # in a class map: a voxel that counts in neither the loss nor the scores
VOID_NAMES = ("ignore", "ignored", "void", "unlabeled", "unlabelled")
SLAB_VOXELS = 2**20


def is_void_name(name: str | None) -> bool:
    return (name or "").casefold() in VOID_NAMES


@dataclass(frozen=True)
class Truth:
    """A label as it was drawn. `codes` is a class map, but overlaps that no class stands for have further numbers."""

    codes: np.ndarray
    members: np.ndarray  # (codes, structures): what each code is part of
    known: np.ndarray  # (structures,): which were drawn
    classes: np.ndarray  # to train on, with those overlaps as UNLABELLED
    counted: np.ndarray | None = None  # the labelled voxels, unless all are

    def mask(self, structure: int) -> np.ndarray:
        return self.members[:, structure][self.codes]


class LabelSpace:
    """The network has an output for each *class*. Classes exclude each other, and class 0 is the background.

    What is drawn, measured and scored is a *structure*: one class or, where structures overlap, several.
    A *class map* holds each voxel's class as uint8. *Scores* are (classes, *spatial): logits, or anything that ranks
    the classes as they do.
    """

    def __init__(self, task: Task) -> None:
        self.names, self.values, self.aliases = task.class_names, [*task.labels.values()], task.label_aliases
        self.is_binary, self.fills_outlines = task.image_dims == 2 and len(self.names) == 2, task.outlines == "fill"
        self.ignore, self.numbered, self.sparse_slices = task.ignore, task.numbered, task.sparse_slices
        self.structures, self.overlapping, self.partial = (
            [*task.regions] or self.names[1:],
            bool(task.regions),
            task.partial,
        )
        self.regions = task.region_classes or [[index] for index in range(1, len(self))]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def members(self) -> np.ndarray:
        """(256, structures): whether each class is part of each structure."""
        members = np.zeros((256, len(self.regions)), bool)
        for index, region in enumerate(self.regions):
            members[region, index] = True
        return members

    def truth(self, labels: Labels, ignore: Sequence[int] = (), every_slice: bool = False) -> Truth:
        """`ignore` adds stored values that mark unlabelled voxels. With `every_slice`, an empty one is background."""
        members, names = self.members, {name.casefold() for name in labels.names.values()}
        known = np.array([name.casefold() in names for name in self.structures])
        known = known if labels.partial and known.any() else np.ones_like(known)
        meanings, code_of, count = self._meanings(labels, (*self.ignore, *ignore), members), {}, len(self)
        for value in labels.counts:
            parts = [meanings[part] for part in labels.overlaps.get(value, [value])]
            if any(part is None for part in parts):
                code_of[value] = UNLABELLED
                continue
            drawn = np.any(parts, axis=0)  # type: ignore[arg-type]
            misses = (members[:count] != drawn) @ np.where(known, len(known), 1)  # those in undrawn ones break ties
            if misses.min() >= len(known) and count < UNLABELLED:
                members[count], misses, count = drawn, np.append(misses, 0), count + 1
            code_of[value] = int(misses.argmin())
        codes = translate(labels.values, code_of).astype(np.uint8, copy=False)
        codes = filled(codes) if self.fills_outlines else codes
        has_void = len(self) <= UNLABELLED and UNLABELLED in code_of.values()
        if self.sparse_slices and not (has_void or every_slice) and (undrawn := undrawn_slices(codes > 0)):
            codes[undrawn], has_void = UNLABELLED, True
        classes = np.where(codes < len(self), codes, np.uint8(UNLABELLED)) if count > len(self) else codes
        return Truth(codes, members, known, classes, codes != UNLABELLED if has_void else None)

    def _meanings(self, labels: Labels, ignore: Sequence[int], members: np.ndarray) -> dict[int, np.ndarray | None]:
        """The structures that each drawn value stands for, or None for unlabelled."""
        ours = {name.casefold() for name in (*self.names, *self.structures)}
        others = {value for value, name in labels.names.items() if name.casefold() not in ours}
        void = {
            v
            for v in labels.drawn_values
            if (is_void_name(labels.names[v]) if v in others else v in ignore and v not in labels.names)
        }
        # Of files for single structures, a task may take only some.
        unused = others - void if labels.partial and len(others) < len(labels.names) else set()
        values = [value for value in labels.drawn_values if value not in void | unused]
        # Where a name is both a class's and a structure's, a label map means the first, and a layer the second.
        apart = [name for name in self.structures if labels.layered or labels.partial or name not in self.names]
        rows = [*members[: len(self)], *np.eye(len(self.structures), dtype=bool)[[*map(self.structures.index, apart)]]]
        if self.numbered:
            found = {value: int(value != 0) for value in values}
        else:
            found = classes_of(labels, values, self.values, [*self.names, *apart], self.aliases, self.is_binary)
        return (
            {value: rows[index] for value, index in found.items()}
            | dict.fromkeys(unused, rows[0])
            | dict.fromkeys(void)
        )

    def counts(self, prediction: np.ndarray, label: np.ndarray, known: Sequence[bool] = ()) -> dict[str, Counts]:
        """Of each `known` structure, or of all, between two class maps."""
        table = np.zeros(256 * 256, np.int64)
        slabs = (np.array_split(part, -(-label.size // SLAB_VOXELS)) for part in (prediction, label))
        for ours, theirs in zip(*slabs, strict=True):
            table += np.bincount((theirs.astype(np.uint16) << 8 | ours).ravel(), minlength=len(table))
        table = table.reshape(256, 256)[: len(self)]  # without the unlabelled
        sizes = [(table[:, part].sum(), table[part].sum(), table[np.ix_(part, part)].sum()) for part in self.regions]
        return {
            name: Counts._make(map(int, (*size, table.sum())))
            for name, size, is_known in zip(self.structures, sizes, [*known] or [True] * len(sizes), strict=True)
            if is_known
        }

    def score(
        self, prediction: np.ndarray | Truth, truth: Truth, spacing: Sequence[float], tolerance: float
    ) -> list[Row]:
        """Each structure's scores, as it was drawn. `prediction` is a class map, or another tool's label files."""
        ours = prediction if isinstance(prediction, Truth) else Truth(prediction, self.members, truth.known, prediction)
        if not self.overlapping and truth.known.all() and all(one.classes is one.codes for one in (ours, truth)):
            maps = (one.codes if one.counted is None else one.codes * one.counted for one in (ours, truth))
            return score_case(next(maps), next(maps), self.structures, spacing, tolerance, truth.counted)
        rows = []
        for index, name in enumerate(self.structures):
            reference = truth.mask(index) if truth.known[index] else None
            rows += score_structures([ours.mask(index)], [reference], [name], spacing, tolerance, truth.counted)
        return rows

    def apart(self, stored: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each structure's name and boolean mask, from a map of stored values."""
        for name, region in zip(self.structures, self.regions, strict=True):
            yield name, np.isin(stored, np.take(self.values, region))

    def labelled(self, classes: np.ndarray) -> np.ndarray:
        """A class map to show, with the unlabelled as background."""
        return classes * (classes < len(self)) if len(self) <= UNLABELLED else classes

    def stored(self, classes: np.ndarray) -> np.ndarray:
        """A class map in the dataset's own label values."""
        return np.array(self.values, np.min_scalar_type(max(self.values)))[classes]

    def activate(self, logits: Logits) -> Tensor:
        return logits.float().softmax(0)

    def entropy(self, probabilities: Tensor) -> Tensor:
        """(1, *spatial), from 0 where one class is certain to 1 where all are equally likely."""
        return torch.special.entr(probabilities).sum(0, keepdim=True) / math.log(len(self))

    def mean(self, logits: Logits, count: int, other: Tensor) -> Tensor:
        """The logits of the mean probabilities, from those of `count` models and one more model's."""
        total = logits.float().log_softmax(0) + math.log(count)
        return torch.logaddexp(total, other.to(total).log_softmax(0), out=total).log_softmax(0)

    def decide(self, scores: Logits) -> np.ndarray:
        """The class map. One channel is a class map already, as stock post-processing may have made it."""
        if isinstance(scores, WindowLogits):
            return scores.survey[0]
        scores = scores.as_subclass(Tensor)
        classes = scores[0] if len(scores) == 1 else scores.max(dim=0).indices  # several times faster than argmax
        return classes.to(torch.uint8).cpu().numpy()

    def decide_resized(self, scores: Tensor, shape: Sequence[int]) -> np.ndarray:
        """The class map of 3D `scores` once they are interpolated to `shape`, without the memory for that."""
        return upsampled_argmax(scores, [*shape]).numpy()

    def as_scores(self, prediction: Logits | np.ndarray) -> Logits:
        """Scores as they are, without any metadata, and a class map of one channel as one-hot scores."""
        if isinstance(prediction, WindowLogits):
            return prediction
        prediction = torch.as_tensor(prediction).as_subclass(Tensor)
        if len(prediction) > 1:
            return prediction
        return torch.cat([prediction == index for index in range(len(self))]).float()

    def background_at(self, scores: Tensor, where: Tensor) -> Tensor:
        scores = scores.masked_fill(where, 0)
        scores[0].masked_fill_(where, CERTAIN)
        return scores
