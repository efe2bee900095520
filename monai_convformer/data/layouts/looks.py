"""What a few files look like, for where their names do not say what they are."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from monai_convformer.data.files.read import read_file
from monai_convformer.utils.errors import UserError

T = TypeVar("T")

_FLAT = 0.8  # of the neighbours in a mask's structures are equal; noise leaves far fewer in an image
_MOST_VALUES = 128


def spread(items: Sequence[T], count: int = 3) -> list[T]:
    """The first, the last and some between."""
    return [items[index] for index in sorted({*np.linspace(0, len(items) - 1, count).astype(int).tolist()})]


def pixels_of(path: Path) -> np.ndarray | None:
    """The brightest channel. A file that cannot be read is named later, with its cause."""
    try:
        return read_file(path).array.max(axis=0)
    except UserError:
        return None


def looks_like_mask(path: Path) -> bool | None:
    """Whether the file has flat areas of few values, or None if it cannot be read."""
    if (pixels := pixels_of(path)) is None:
        return None
    inside = (pixels[1:] != pixels.min()) & (pixels[:-1] != pixels.min())
    if not inside.any():
        return True
    values = pixels[1:][inside]
    is_flat = np.mean(values == pixels[:-1][inside]) >= _FLAT
    return bool(is_flat and len(np.unique(values[:: 1 + len(values) // 10**6])) <= _MOST_VALUES)
