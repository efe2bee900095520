"""Which plane of an image to show, and which way up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

SEARCH_SIDE = 128  # a slice is chosen from about this many voxels a side


@dataclass(frozen=True)
class Plane:
    """A picture as it is, or a slice of a volume in RAS order as radiologists view it: the patient's right on the left.

    Args:
        cut: for each spatial axis, the slice's index, or None for the two that are shown.
        size: the width and height to draw it at.
    """

    cut: tuple[int | None, ...]
    size: tuple[int, int]
    is_picture: bool

    @classmethod
    def of(cls, cut: Sequence[int | None], extent: Sequence[float], scale: float, is_picture: bool) -> "Plane":
        """`extent` is the image's length along each axis, and `scale` the pixels that a unit of it gets."""
        first, second = (max(1, round(side * scale)) for side, at in zip(extent, cut, strict=True) if at is None)
        return cls(tuple(cut), (second, first) if is_picture else (first, second), is_picture)

    def picture(self, image: np.ndarray, window: Sequence[float] | None = None) -> Image.Image:
        """The plane of a (channels, *spatial) image, in RGB. Of a scan's channels, it shows the first."""
        values = self._take(image[: 3 if self.is_picture and len(image) == 3 else 1])
        if not (self.is_picture and values.dtype == np.uint8):
            low, high = window or np.percentile(values, [0.5, 99.5])
            values = np.clip((values.astype(np.float32) - low) * (255 / (high - low or 1)), 0, 255).astype(np.uint8)
        bands = [Image.fromarray(band).resize(self.size, Image.Resampling.BILINEAR) for band in values]
        return Image.merge("RGB", bands * (3 // len(bands)))

    def classes(self, classes: np.ndarray) -> Image.Image:
        return Image.fromarray(self._take(classes).astype(np.uint8)).resize(self.size, Image.Resampling.NEAREST)

    def locate(self, points: np.ndarray) -> np.ndarray:
        """The x and y at which (..., dims) points appear. They run from 0 to 1 across the image."""
        shown = points[..., [at is None for at in self.cut]]
        return (shown[..., ::-1] if self.is_picture else 1 - shown) * self.size

    def _take(self, array: np.ndarray) -> np.ndarray:
        plane = array[..., *(slice(None) if at is None else at for at in self.cut)]
        plane = plane if self.is_picture else plane.swapaxes(-1, -2)[..., ::-1, ::-1]
        # Reading all of a large photograph would take longer than the rest together.
        down, across = max(1, plane.shape[-2] // (2 * self.size[1])), max(1, plane.shape[-1] // (2 * self.size[0]))
        return plane[..., down // 2 :: down, across // 2 :: across]


def cut_across(axis: int, index: int) -> list[int | None]:
    return [index if other == axis else None for other in range(3)]


def fullest_slice(maps: Sequence[np.ndarray], axis: int) -> int:
    """The slice that shows the most of the most classes in the class maps, or else the middle one."""
    stacks = [np.moveaxis(classes, axis, 0) for classes in maps]
    sparse = tuple(slice(None, None, max(1, side // SEARCH_SIDE)) for side in stacks[0].shape)
    shown = sum(np.array([np.sqrt(np.bincount(one.ravel())[1:]).sum() for one in stack[sparse]]) for stack in stacks)
    if np.any(shown):
        return int(np.argmax(shown)) * sparse[0].step
    occupied = np.flatnonzero(sum(stack.any(axis=(1, 2)) for stack in stacks))  # what is small can slip through
    return int(occupied[len(occupied) // 2]) if len(occupied) else len(stacks[0]) // 2
