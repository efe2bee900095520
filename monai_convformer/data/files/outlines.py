"""Masks that trace each structure's edge and leave its inside empty."""

import numpy as np
from scipy import ndimage

from monai_convformer.data.files.values import count_values


def filled(values: np.ndarray) -> np.ndarray:
    """The label map with what each value's lines enclose. Of two outlines, the inner one keeps its inside."""
    areas = {value: np.flatnonzero(enclosed(values == value)) for value in count_values(values) if value}
    result = np.array(values, order="C")
    for value in sorted(areas, key=lambda value: -len(areas[value])):
        result.flat[areas[value]] = value
    return result


def enclosed(line: np.ndarray) -> np.ndarray:
    """`line` with its inside. A volume is filled slice by slice, across the axis on which it was drawn."""
    if line.ndim == 2:
        return _enclosed_in_picture(line)
    if line.ndim == 1:  # encloses nothing
        return line
    area = np.zeros_like(line)
    for box in ndimage.find_objects(line.astype(np.uint8)):
        cross = ndimage.generate_binary_structure(2, 1)
        ways = (ndimage.binary_fill_holes(line[box], np.expand_dims(cross, axis)) for axis in range(3))
        area[box] = max(ways, key=np.count_nonzero)
    return area


def _enclosed_in_picture(line: np.ndarray) -> np.ndarray:
    """The picture's edge may close an outline, whose inside then lies between its lines."""
    regions, count = ndimage.label(~line)
    between = np.zeros_like(line)
    for axis in range(2):
        ahead = np.flip(np.logical_or.accumulate(np.flip(line, axis), axis), axis)
        between |= np.logical_or.accumulate(line, axis) & ahead
    inside = np.bincount(regions.ravel(), between.ravel()) >= 0.75 * np.bincount(regions.ravel())
    contact = np.bincount(np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]]), minlength=count + 1)
    if contact[1:].any():
        inside[1 + contact[1:].argmax()] = False
    return inside[regions] | line
