"""The flat margins of an image: a frame round a picture, or the emptiness round a masked body."""

import numpy as np

Margins = tuple[tuple[int, int], ...]  # before and after, along each axis


def flat_margins(image: np.ndarray) -> Margins:
    """The rows, columns or planes at the edges of (channels, *shape) that each hold one value throughout.

    An image that consists of nothing else has none.
    """
    margins, before = [[0, 0] for _ in image.shape[1:]], None
    while image.shape != before:  # without its side bars, a picture may show more flat rows
        before = image.shape
        for axis, margin in enumerate(margins, 1):
            for end in (0, -1):
                planes = np.moveaxis(image, axis, 0)[:: 1 + 2 * end]
                count = next((index for index, plane in enumerate(planes) if not _is_flat(plane)), None)
                if count is None:
                    return ((0, 0),) * len(margins)
                margin[end] += count
                image = np.moveaxis(planes[count:][:: 1 + 2 * end], 0, axis)
    return tuple((first, last) for first, last in margins)


def within(array: np.ndarray, margins: Margins) -> np.ndarray:
    """A view of `array` without the `margins` of its last axes."""
    return array[..., *(slice(first, -last or None) for first, last in margins)]


def _is_flat(plane: np.ndarray) -> bool:
    return all(channel.min() == channel.max() for channel in plane)
