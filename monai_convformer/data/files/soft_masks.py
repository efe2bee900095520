"""Picture masks, whose edges JPEG or resizing may have smeared over many values."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_convformer.data.files.values import COLOUR, count_values, to_colours
from monai_convformer.utils.errors import UserError

_MAX_CLASSES = 100
_VISIBLE = 100  # a mask darker than this holds class numbers, not paint
_NOISE = 5  # what JPEG does to a level away from the edges
_MANY = 16  # so many values that never fill an area are not classes


def crisp(values: np.ndarray, source: Path) -> np.ndarray:
    """Resolve a smeared two-level mask to its two levels, and leave a mask of several classes as it is."""
    counts = count_values(values)
    if len(counts) <= 2:
        return values
    # A class fills an area somewhere; the values of a soft edge only ever form lines and specks.
    areas = _area_values(values)
    if len(counts) > _MANY and len(areas) > len(counts) / 2 and _are_objects(counts, source):
        return values
    specks = [value for value in counts if value not in areas]
    brightness = dict(zip(counts, to_colours(np.array(list(counts))).max(axis=1).tolist(), strict=True))
    top = max(brightness.values())
    level = max((value for value in counts if brightness[value] > top / 2), key=counts.__getitem__, default=0)

    suffix = source.suffix.lower()
    is_lossy = suffix in (".jpg", ".jpeg") or (suffix == ".webp" and b"VP8L" not in source.read_bytes())
    if is_lossy or (top >= _VISIBLE and len(specks) >= _MANY):
        if not _has_two_levels(counts, areas, level):
            raise UserError(
                f"{source}: its {len(counts)} values are neither a binary mask nor flat classes. "
                "Save masks as PNG, and resize them with nearest-neighbour interpolation."
            )
    elif not (top >= _VISIBLE and len(specks) >= 3 and areas == [0, level] and _line_the_edge(values, specks, level)):
        if len(counts) > _MAX_CLASSES:
            raise UserError(f"{source}: has {len(counts)} values, so it is not a mask. Is it a superpixel map?")
        return values
    foreground = np.isin(values, [value for value in counts if brightness[value] > brightness[level] / 2])
    return foreground * values.dtype.type(255 if 240 <= level < 255 else level)  # JPEG's white may fall short


def _are_objects(counts: dict[int, int], source: Path) -> bool:
    """Numbered objects lie on a background, which superpixels lack."""
    return source.suffix.lower() not in (".jpg", ".jpeg") and counts.get(0, 0) > 0.1 * sum(counts.values())


def _area_values(values: np.ndarray) -> list[int]:
    """The values that fill a square of 3 x 3 pixels."""
    across = (values[:, :-2] == values[:, 1:-1]) & (values[:, 2:] == values[:, 1:-1])
    centre = values[1:-1, 1:-1]
    filled = across[:-2] & across[1:-1] & across[2:] & (values[:-2, 1:-1] == centre) & (values[2:, 1:-1] == centre)
    return list(count_values(centre[filled]))


def _has_two_levels(counts: dict[int, int], areas: list[int], level: int) -> bool:
    """Whether the picture is black and `level`, as opposed to smeared classes or a photograph."""
    colours, colour = to_colours(np.array(list(counts))), to_colours(np.array(level))
    from_black = colours.max(axis=1)
    distance = np.minimum(from_black, np.abs(colours - colour).max(axis=1))
    tolerance = (0.3 if level >= COLOUR else 0.1) * colour.max()  # JPEG is harder on colour
    areas_fit = (distance[np.isin(list(counts), areas)] <= tolerance).all()
    mostly_exact = np.average(distance <= _NOISE, weights=list(counts.values())) >= 0.5
    return bool(from_black.min() <= _NOISE and areas_fit and mostly_exact)


def _line_the_edge(values: np.ndarray, specks: list[int], level: int) -> bool:
    beside = ndimage.maximum_filter(values == level, size=5)
    return bool(beside[np.isin(values, specks)].mean() > 0.9)
