"""Label values: how they are stored, counted and translated, without sorting or widening a whole volume."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from monai_convformer.utils.errors import UserError

COLOUR = 1 << 24  # a colour's value is COLOUR + 0xRRGGBB, which keeps blue (0x0000FF) apart from white (255)
_CHUNK = 1 << 22


def integer_type(low: int, high: int) -> np.dtype:
    """The smallest type that holds a range, of those that every viewer reads."""
    kinds = (np.uint8, np.int16, np.uint16, np.int32)
    return np.dtype(next(kind for kind in kinds if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max))


def compact(values: np.ndarray) -> np.ndarray:
    return values.astype(integer_type(int(values.min()), int(values.max())), copy=False)


def whole_numbers(values: np.ndarray, source: Path) -> np.ndarray:
    """Compact integers. Floats are rounded if they are off by no more than saving them explains; NaN is 0."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, copy=False)
        for plane in np.moveaxis(values, -1, 0):
            rounded = np.rint(plane)
            if (off := np.abs(plane - rounded) > 0.01).any():
                raise UserError(
                    f"{source}: holds labels that are not whole numbers, such as {plane[off][0]:.3f}. "
                    "Resample labels with nearest-neighbour interpolation."
                )
            plane[...] = rounded
    if max(-float(values.min()), float(values.max())) >= COLOUR:
        raise UserError(f"{source}: holds values beyond {COLOUR:,}, so it is not a label map.")
    return compact(values)


def count_values(values: np.ndarray) -> dict[int, int]:
    """Voxels by value, in rising order. A label map is a few long runs, so only the runs are sorted."""
    counts: Counter[int] = Counter()
    flat = values.ravel(order="K")
    for offset in range(0, flat.size, _CHUNK):
        chunk = flat[offset : offset + _CHUNK]
        starts = np.flatnonzero(np.r_[True, chunk[1:] != chunk[:-1]])
        found, run_value = np.unique(chunk[starts], return_inverse=True)
        totals = np.bincount(run_value, weights=np.diff(starts, append=chunk.size))
        counts.update(dict(zip(found.tolist(), totals.astype(int).tolist(), strict=True)))
    return dict(sorted(counts.items()))


def translate(values: np.ndarray, mapping: Mapping[int, int]) -> np.ndarray:
    """Replace each value by its entry in `mapping`, which must cover them all."""
    size = max(0, *mapping) + 1 - min(0, *mapping)  # negative values index from the end
    table = np.zeros(size, integer_type(min(mapping.values()), max(mapping.values())))
    table[list(mapping)] = list(mapping.values())
    return table[values]


def from_colours(rgb: np.ndarray) -> np.ndarray:
    """Values from (3, ...) colours. A grey keeps its level, as it would in a file that has no other colour."""
    red, green, blue = rgb.astype(np.int32)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def to_colours(values: np.ndarray) -> np.ndarray:
    """The (..., 3) colours that values stand for."""
    values = values.astype(np.int32)[..., None]
    return np.where(values >= COLOUR, values >> np.array([16, 8, 0], np.int32) & 255, values)


def spell(values: Iterable[int]) -> str:
    words = [f"#{value - COLOUR:06x}" if value >= COLOUR else str(value) for value in values]
    return ", ".join(words[:30]) + (f" and {len(words) - 30} more" if len(words) > 30 else "")
