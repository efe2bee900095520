"""Masks of the part of a picture that the camera saw, which fundus datasets keep beside their labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from monai_convformer.data.files.names import PICTURE, suffix_of
from monai_convformer.data.layouts.entries import Entry, Match
from monai_convformer.data.layouts.looks import pixels_of, spread
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.words import FIELD_OF_VIEW, spaced

_LEAST_AREA, _AGREEMENT = 0.4, 0.9


def fields_of_view(matches: Mapping[Entry, Match | None]) -> list[Path]:
    """The masks that are called so, unlike their images, and the folders of masks that look like it."""
    named = [
        mask.path for mask, match in matches.items() if _is_named(mask) and not any(map(_is_named, _images(match)))
    ]
    pictures = [
        (mask.path, match.images[0].path)
        for mask, match in matches.items()
        if match and mask.in_mask_folder and not match.structure and suffix_of(mask.path) in PICTURE
    ]
    folders = grouped(pictures, lambda pair: pair[0].parent).values()
    return named or [mask for pairs in folders if len(pairs) > 1 and _are_fields(spread(pairs, 5)) for mask, _ in pairs]


def _images(match: Match | None) -> tuple[Entry, ...]:
    return match.images if match else ()


def _is_named(entry: Entry) -> bool:
    return bool(FIELD_OF_VIEW.search(spaced(" ".join((*entry.place, entry.stem)))))


def _are_fields(pairs: Sequence[tuple[Path, Path]]) -> bool:
    """Whether the masks are large, alike, and just where their images are not black."""
    first = None
    for mask_path, image_path in pairs:
        if (mask := pixels_of(mask_path)) is None or mask.ndim != 2:
            return False
        inside = mask > mask.max() / 2
        first = inside if first is None else first
        if not _LEAST_AREA < inside.mean() < 1 or not _agree(inside, first):
            return False
        if (image := pixels_of(image_path)) is None or image.shape != inside.shape:
            return False
        if not _agree(inside, image > np.median(image[inside]) / 3):
            return False
    return True


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and (one & other).sum() >= _AGREEMENT * (one | other).sum()
