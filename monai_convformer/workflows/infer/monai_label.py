"""A prediction in the form that MONAI Label writes to a file."""

from collections.abc import Mapping
from typing import Any

import torch
from monai.transforms import Transform

from monai_convformer.data.files import mask_suffix, names
from monai_convformer.data.files.itk_view import itk_grid, to_itk


class ForMonaiLabeld(Transform):
    """Leave MONAI Label nothing to restore: `pred` is on the scan's grid already, and only needs its geometry."""

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        scan, classes = data["scan"], data["label_space"].decide(torch.as_tensor(data["pred"]))
        suffix = data.get("result_extension") or mask_suffix(scan)  # a JPEG would invent labels
        if scan.is_picture and suffix.lower() in names.PICTURE:
            classes, affine = classes.T, None  # it writes with ITK, for which the first axis runs along a row
        else:
            sides, affine = itk_grid(scan)
            classes = to_itk(classes, scan, sides)[None]
        return {
            **data,
            "image": None,  # the working grid's, whose geometry it would take from a MetaTensor
            "image_meta_dict": {"original_affine": affine},
            "pred": classes,
            "result_extension": suffix,
        }
