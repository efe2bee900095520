"""A prediction in the form that MONAI Label writes to a file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from monai_convformer.data.files import Scan, mask_suffix


class ForMonaiLabeld(Transform):
    """Leave MONAI Label nothing to restore: `pred` is on the scan's grid already, and only needs its geometry."""

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        scan, classes = data["scan"], data["label_space"].decide(torch.as_tensor(data["pred"]))[None]
        # It writes with ITK, for which a picture's first axis runs along a row.
        classes, affine = (classes[0].T, None) if scan.is_picture else _as_volume(classes, scan)
        return {
            **data,
            "image": None,  # the working grid's, whose geometry it would take from a MetaTensor
            "image_meta_dict": {"original_affine": affine},
            "pred": classes,
            "result_extension": data.get("result_extension") or mask_suffix(scan),  # a JPEG would invent labels
        }


def _as_volume(classes: np.ndarray, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """A single slice gets back the axis that it lay across."""
    if len(scan.shape) == 3:
        return classes, scan.affine
    sides = (*scan.header.get_data_shape(), 1, 1)[:3] if scan.header else (*scan.shape, 1)
    across = max(axis for axis in range(3) if sides[axis] == 1)
    return classes.reshape(1, *sides), scan.affine[:, np.insert([0, 1, 3], across, 2)]
