"""From closed contours to pixels and back. A pixel's centre is at its indices, and a contour in a contour is a hole."""

import itertools
from collections.abc import Sequence

import numpy as np

_ON = 0.02  # of a pixel: how far rounding moves a point that was meant to be on a centre
# Just short of a pixel's edge, so that a reader that rounds each point to a pixel finds the same mask.
_REACH = 0.48


def crossings(contours: Sequence[np.ndarray], shape: tuple[int, ...]) -> int:
    """About how much work `fill` has."""
    return int(sum(np.abs(np.diff(contour[:, 0].clip(0, shape[0]))).sum() for contour in contours))


def fill(contours: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres are inside an odd number of the (points, 2) contours, or on one."""
    snapped = [np.where(np.abs(points - np.rint(points)) <= _ON, np.rint(points), points) for points in contours]
    starts, ends = np.concatenate(snapped), np.concatenate([np.roll(points, -1, axis=0) for points in snapped])
    low, high = np.sort([starts[:, 0], ends[:, 0]], axis=0)
    first, stop = (np.ceil(side).clip(0, shape[0]).astype(int) for side in (low, high))
    edge = np.repeat(np.arange(len(first)), stop - first)
    rows = np.arange(len(edge)) + (stop - np.cumsum(stop - first))[edge]
    step = (ends - starts)[edge]
    columns = starts[edge, 1] + (rows - starts[edge, 0]) * step[:, 1] / step[:, 0]

    flips = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(flips, (rows, np.ceil(columns).clip(0, shape[1]).astype(int)), True)
    mask = np.logical_xor.accumulate(flips, axis=1)[:, :-1]

    points = np.concatenate([starts, np.c_[rows, columns]])
    centres = np.rint(points)
    is_on = ((np.abs(points - centres) < 1e-6) & (centres >= 0) & (centres < shape)).all(axis=1)
    mask[*centres[is_on].astype(int).T] = True
    for index in np.flatnonzero((low == high) & (low % 1 == 0) & (low >= 0) & (low < shape[0])):
        left, right = sorted((starts[index, 1], ends[index, 1]))
        mask[int(low[index]), max(0, int(np.ceil(left))) : max(0, int(np.floor(right)) + 1)] = True
    return mask


def trace(mask: np.ndarray) -> list[np.ndarray]:
    """Contours along the edges of a 2D mask's pixels, from which `fill` gives the mask again."""
    padded, corners = np.pad(mask, 1), []
    for down, right in itertools.product((-1, 1), repeat=2):
        below, beside, across = (
            padded[1 + i : 1 + i + mask.shape[0], 1 + j : 1 + j + mask.shape[1]]
            for i, j in ((down, 0), (0, right), (down, right))
        )
        turns = mask & ((~below & ~beside) | (below & beside & ~across))
        corners.append(np.argwhere(turns) + _REACH * np.array([down, right]))
    points = np.concatenate(corners)
    # Along a row or a column, the corners are joined two by two.
    partners = np.empty((2, len(points)), int)
    for partner, order in zip(partners, (np.lexsort(points.T), np.lexsort(points.T[::-1])), strict=True):
        partner[order] = order.reshape(-1, 2)[:, ::-1].ravel()
    contours, seen = [], set[int]()
    for start in range(len(points)):
        ring, at = list[int](), start
        while at not in seen:
            seen.add(at)
            ring.append(at)
            at = int(partners[len(ring) % 2, at])
        if ring:
            contours.append(points[ring])
    return contours
