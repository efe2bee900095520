"""Scores that count lesions, not voxels. A lesion is a connected part of a mask; a shared corner connects."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csgraph, eye_array, hstack

LESION_SCORES = ("lesion_precision", "lesion_recall", "lesion_f1")
LEAST_IOU = 0.1  # a match needs more, so that neither a speck nor a flood finds a lesion
SIZES, DIAMETERS = ("small", "medium", "large"), (10, 20)  # the diameters part the sizes
OUTCOMES = ("found", "missed", "false")
LESION_COUNTS = tuple(f"{size}_lesions_{outcome}" for size in SIZES for outcome in OUTCOMES)


class Lesions:
    """A mask's lesions, found from its runs along the last axis: far fewer than its voxels."""

    def __init__(self, mask: np.ndarray) -> None:
        padded = np.zeros([side + 1 for side in mask.shape], bool)  # so that nothing touches the next row or slice
        padded[(slice(-1),) * mask.ndim] = mask
        changes = np.flatnonzero(np.diff(padded.ravel(), prepend=False))
        self.starts, self.stops = changes[::2], changes[1::2]
        steps = [step for step in product((-1, 0, 1), repeat=mask.ndim - 1) if step > (0,) * (mask.ndim - 1)]
        shifts = np.dot(steps, padded.strides[:-1])  # to the rows that touch a row and come after it
        touching = np.hstack([self.meeting(self.starts + shift - 1, self.stops + shift + 1) for shift in shifts])
        graph = coo_array((np.ones(touching.shape[1], bool), tuple(touching)), (len(self.starts),) * 2)
        self.of_run = csgraph.connected_components(graph, directed=False)[1]
        self.voxels = np.bincount(self.of_run, self.stops - self.starts)

    def meeting(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """(2, pairs): the indices of a given run and of one of these that it overlaps."""
        first = np.searchsorted(self.stops, starts, "right")
        number = np.searchsorted(self.starts, stops) - first
        given = np.repeat(np.arange(len(starts)), number)
        return np.stack([given, np.arange(len(given)) + (first + number - number.cumsum())[given]])

    def sizes(self, spacing: np.ndarray) -> np.ndarray:
        """An index into `SIZES` for each, by the diameter of the disc or ball of its area or volume."""
        limits = np.power(DIAMETERS, len(spacing)) * math.pi / (2 * len(spacing))
        return np.digitize(self.voxels * spacing.prod(), limits)


def lesion_scores(prediction: np.ndarray, reference: np.ndarray, spacing: np.ndarray) -> dict[str, float]:
    """The `LESION_SCORES` and `LESION_COUNTS` of two masks. A pair has the size of its reference."""
    predicted, true = Lesions(prediction), Lesions(reference)
    right, found = _matched(predicted, true)
    sizes = true.sizes(spacing)
    groups = sizes[found], sizes[~found], predicted.sizes(spacing)[~right]
    counts = np.column_stack([np.bincount(group, minlength=len(SIZES)) for group in groups])
    rates = (rate or 0.0 for rate in _rates(*map(len, groups)).values())
    return dict(zip(LESION_SCORES + LESION_COUNTS, [*rates, *counts.ravel().tolist()], strict=True))


def lesions_by_size(rows: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The counts and rates of the lesions of all `rows` together, for each of `SIZES` and for `all`."""
    totals = {size: Counter(dict.fromkeys(OUTCOMES, 0)) for size in (*SIZES, "all")}
    for row in rows:
        for column, (size, outcome) in zip(LESION_COUNTS, product(SIZES, OUTCOMES), strict=True):
            for group in (size, "all"):
                totals[group][outcome] += row.get(column) or 0
    return {size: {**counts, **_rates(*counts.values())} for size, counts in totals.items()}


def _matched(predicted: Lesions, true: Lesions) -> tuple[np.ndarray, np.ndarray]:
    """Which lesions of each have a partner. Each gets one at most, so that the sum of the IoUs is highest."""
    ours, theirs = true.meeting(predicted.starts, predicted.stops)
    lengths = np.minimum(predicted.stops[ours], true.stops[theirs])
    lengths -= np.maximum(predicted.starts[ours], true.starts[theirs])
    keys = predicted.of_run[ours].astype(np.int64) * len(true.voxels) + true.of_run[theirs]
    pairs, of_overlap = np.unique(keys, return_inverse=True)
    left, right = np.divmod(pairs, len(true.voxels))
    shared = np.bincount(of_overlap, lengths)
    iou = shared / (predicted.voxels[left] + true.voxels[right] - shared)
    enough = iou > LEAST_IOU
    left, right, iou = left[enough], right[enough], iou[enough]
    rivals = (np.bincount(left)[left] > 1) | (np.bincount(right)[right] > 1)
    chosen = _best_pairs(left[rivals], right[rivals], iou[rivals])
    taken = np.zeros(len(predicted.voxels), bool), np.zeros(len(true.voxels), bool)
    for marks, lesions, winners in zip(taken, (left, right), chosen, strict=True):
        marks[lesions[~rivals]] = marks[winners] = True
    return taken


def _best_pairs(left: np.ndarray, right: np.ndarray, iou: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The solver leaves no row without a partner, so each gets a spare column that is worth less than any lesion."""
    if not len(iou):
        return left, right
    (ours, rows), (theirs, columns) = (np.unique(side, return_inverse=True) for side in (left, right))
    worth = hstack([coo_array((1 + iou, (rows, columns))), eye_array(len(ours))], "csr")
    rows, columns = csgraph.min_weight_full_bipartite_matching(worth, maximize=True)
    real = columns < len(theirs)
    return ours[rows[real]], theirs[columns[real]]


def _rates(found: int, missed: int, false: int) -> dict[str, float | None]:
    totals = {"precision": found + false, "recall": found + missed, "f1": found + (missed + false) / 2}
    return {name: found / total if total else None for name, total in totals.items()}
