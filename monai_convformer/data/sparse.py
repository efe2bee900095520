"""Volumes of which only some slices were annotated, and the others left empty."""

from itertools import pairwise

import numpy as np

LEAST_OVERLAP = 0.2  # Dice of one drawn slice with the next, which separate lesions that each fill one slice lack


def drawn_slices(foreground: np.ndarray) -> tuple[int, np.ndarray] | None:
    """The one axis along which no two neighbouring slices hold anything, and the slices that do."""
    if foreground.ndim != 3:
        return None
    held = [np.flatnonzero(foreground.any(axis=tuple({0, 1, 2} - {axis}))) for axis in range(3)]
    axes = [axis for axis, slices in enumerate(held) if len(slices) and not (np.diff(slices) == 1).any()]
    return (axes[0], held[axes[0]]) if len(axes) == 1 and foreground.shape[axes[0]] > 2 else None


def shows_gaps(foreground: np.ndarray) -> bool:
    """Whether a structure goes on from one drawn slice to the next, across empty ones."""
    if (found := drawn_slices(foreground)) is None or len(found[1]) < 2:
        return False
    planes = np.moveaxis(foreground, found[0], 0)[found[1]]
    return max(2 * (one & other).sum() / (one.sum() + other.sum()) for one, other in pairwise(planes)) >= LEAST_OVERLAP


def undrawn_slices(foreground: np.ndarray) -> tuple[slice | np.ndarray, ...] | None:
    """An index of the slices that say nothing. Where every nth was drawn, those beyond the next one are truly empty."""
    if (found := drawn_slices(foreground)) is None:
        return None
    axis, drawn = found
    others, gaps = np.setdiff1d(np.arange(foreground.shape[axis]), drawn), np.diff(drawn)
    if len(gaps) > 1 and not (gaps % gaps.min()).any():
        others = others[(others > drawn[0] - gaps.min()) & (others < drawn[-1] + gaps.min())]
    return (*[slice(None)] * axis, others)
