"""Removing specks: stray components of a class. Voxels that share a corner are connected."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from scipy import ndimage
from scipy.sparse import coo_array, csgraph

from monai_convformer.data.transforms import with_meta_of
from monai_convformer.data.window_logits import WindowLogits

Box = tuple[slice, ...]

SHARE_OF_LARGEST = 0.05  # what makes a speck for a model that did not record how large true structures are


def components(classes: np.ndarray) -> Iterator[tuple[int, Box, np.ndarray, np.ndarray]]:
    """Each class that occurs, a box round it with a voxel to spare, the numbers there, and its components' sizes.

    A voxel's number is that of its component among its own class's, from 0. All classes take one pass together, in
    which runs of one class along the last axis are joined.
    """
    flat = (padded := np.pad(classes, 1)).ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    lengths, values = np.diff(starts, append=flat.size), flat[starts]
    joined = _joined(padded, starts)
    numbers, sizes = np.zeros(len(starts), np.int32), {}
    for index in np.unique(values[values > 0]).tolist():
        own = np.flatnonzero(values == index)
        numbers[own] = np.unique(joined[own], return_inverse=True)[1]
        sizes[index] = np.bincount(numbers[own], lengths[own]).astype(int)
    numbered = numbers.repeat(lengths).reshape(padded.shape)[(slice(1, -1),) * padded.ndim]
    for index, tight in enumerate(ndimage.find_objects(classes), 1):
        if tight:
            yield index, _widened(tight), numbered[_widened(tight)], sizes[index]


def _joined(padded: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The component of each run. Of two that touch, one starts beside the other, or just after its end."""
    flat, runs, pairs = padded.ravel(), np.flatnonzero(padded.ravel()[starts]), []
    strides = np.cumprod([1, *padded.shape[:0:-1]])[::-1]
    for step in product(*[(-1, 0, 1)] * (padded.ndim - 1), (-1, 0)):
        beside = starts[runs] + np.dot(step, strides)
        same = flat[beside] == flat[starts[runs]]
        pairs.append(np.array([runs[same], starts.searchsorted(beside[same], "right") - 1], np.int32))
    ends = np.concatenate(pairs, axis=1)
    return csgraph.connected_components(coo_array((np.ones(ends.shape[1], bool), ends), [len(starts)] * 2), False)[1]


def _widened(box: Sequence[slice]) -> Box:
    return tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)


class _Removal:
    """The change to some scores that removes the numbered `specks` of their class map, `best`."""

    def __init__(self, best: np.ndarray, specks: np.ndarray, boxes: Mapping[int, Box], lowest: float) -> None:
        self.best, self.after, self.boxes, self.lowest = best, best.copy(), boxes, lowest
        for number, tight in enumerate(ndimage.find_objects(specks), 1):
            own = specks[box := _widened(tight)] == number
            self.after[box][own] = np.bincount(best[box][ndimage.maximum_filter(own, 3) & ~own]).argmax()
        self.kept = np.pad(best * (specks == 0), 1)

    def __call__(self, scores: np.ndarray, axis: int, first: int) -> None:
        """Change `scores` in place: (classes, planes, ...), the planes across `axis` from `first` onwards."""
        last = first + scores.shape[1]
        best, after = (np.moveaxis(one, axis, 0)[first:last] for one in (self.best, self.after))
        kept, specks = np.moveaxis(self.kept, axis, 0)[first : last + 2].copy(), np.nonzero(best != after)
        owners = best[specks]
        for count, (index, box) in enumerate(self.boxes.items(), 1):
            if box[axis].stop <= first or last <= box[axis].start:
                continue
            own = tuple(at[owners == index] for at in specks)
            scores[after[own], *own] = scores[index][own]
            # All round the specks too, or interpolating to the scan would leave slivers of them.
            within = slice(max(box[axis].start - first, 0), box[axis].stop - first), *box[:axis], *box[axis + 1 :]
            near = kept[tuple(slice(side.start, side.stop + 2) for side in within)] == index
            for along in range(near.ndim):
                near = near.swapaxes(0, along)
                near = (near[:-2] | near[1:-1] | near[2:]).swapaxes(0, along)
            np.copyto(scores[index][within], self.lowest - count, where=~near)


class KeepLargestd(Transform):
    """Change the scores in `pred` so that specks take the class around them, and list them as `removed`.

    Args:
        classes: for each class to clean, the number of voxels below which a component is a speck. A class's largest
            component never is one.
        traces: for each class that a scan may lack, the number of voxels below which all of it is removed.
    """

    def __init__(
        self,
        classes: Mapping[int, float | None],
        names: Sequence[str],
        enabled: bool = True,
        traces: Mapping[int, float] | None = None,
    ) -> None:
        self.classes, self.traces = (classes, traces or {}) if enabled else ({}, {})
        self.names = names

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if not (self.classes or self.traces):
            return dict(data)
        space = data["label_space"]
        logits = space.as_scores(data["pred"])
        best = space.decide(logits)
        scale = np.prod(data["scan"].shape) / best.size if "scan" in data else 1
        removed: list[dict[str, Any]] = []
        specks, boxes = np.zeros(best.shape, np.int32), {}
        for index, box, numbered, sizes in components(best):
            limit = self.classes.get(index, 0)
            is_speck = sizes < min(SHARE_OF_LARGEST * sizes.max() if limit is None else limit, sizes.max())
            is_speck |= sizes.sum() < self.traces.get(index, 0)
            if is_speck.any():
                own, boxes[index] = best[box] == index, box
                specks[box][own] = (is_speck * (len(removed) + is_speck.cumsum()))[numbered[own]]
                removed += [{"class": self.names[index], "voxels": round(size * scale)} for size in sizes[is_speck]]
        if removed and isinstance(logits, WindowLogits):
            logits = replace(logits, edits=(*logits.edits, _Removal(best, specks, boxes, logits.survey[1])))
        elif removed:
            logits = logits.to("cpu", torch.float32, copy=True)  # the case's `logits` stay as they are
            _Removal(best, specks, boxes, float(logits.min()))(logits.numpy(), 0, 0)
        return {**data, "pred": with_meta_of(data["pred"], logits), "removed": removed}
