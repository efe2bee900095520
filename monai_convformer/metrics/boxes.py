"""Boxes round the classes of a map, so that no score has to read the whole image."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

Box = tuple[slice, ...]


def class_boxes(labels: np.ndarray, num_classes: int) -> list[Box | None]:
    """The tightest box round each of classes 1 to `num_classes`, or None where it is absent."""
    if labels.strides[0] < labels.strides[-1]:  # as NIfTI is read
        return [box and box[::-1] for box in class_boxes(labels.T, num_classes)]
    outer: Box = ()
    for axis in range(labels.ndim):  # far faster than find_objects, which then gets the foreground alone
        held = np.flatnonzero(labels[outer].max(tuple(other for other in range(labels.ndim) if other != axis)))
        if not len(held):
            return [None] * num_classes
        outer += (slice(int(held[0]), int(held[-1]) + 1),)
    if num_classes == 1:
        return [outer]
    return [
        box and tuple(slice(at.start + side.start, at.start + side.stop) for at, side in zip(outer, box, strict=True))
        for box in ndimage.find_objects(labels[outer].astype(np.min_scalar_type(num_classes)), num_classes)
    ]


def around(boxes: Sequence[Box | None], dims: int) -> Box:
    """One box round those that there are, with a voxel to spare where the image has one."""
    present = [box for box in boxes if box] or [(slice(0, 0),) * dims]
    return tuple(
        slice(max(min(side.start for side in sides) - 1, 0), max(side.stop for side in sides) + 1)
        for sides in zip(*present, strict=True)
    )
