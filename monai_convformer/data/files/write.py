"""Writing a mask that overlays its image."""

from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image

from monai_convformer.errors import UserError
from monai_convformer.storage import atomic_write

from .nifti import geometry_header
from .scan import Scan
from .values import COLOUR, compact, to_colours


def mask_suffix(scan: Scan) -> str:
    return ".png" if scan.is_picture else ".nii.gz"


def write_mask(path: str | Path, values: np.ndarray, image: Scan) -> None:
    """Write label values in the image's spatial shape. Of the image's header, only the geometry is carried over."""
    if values.shape != image.shape:
        raise ValueError(f"a mask of shape {values.shape} is not on the grid of {image.source}, {image.shape}")
    values = compact(values)
    if image.is_picture and values.min() < 0:
        raise UserError(f"{path}: a PNG cannot hold the label value {values.min()}. Use values from 0 upwards.")
    with atomic_write(Path(path)) as partial:
        if image.is_picture:
            _as_picture(values).save(partial, format="PNG")
        else:
            _as_nifti(values, image).to_filename(partial)


def _as_picture(values: np.ndarray) -> Image.Image:
    if values.max() >= COLOUR:
        return Image.fromarray(to_colours(values).astype(np.uint8))
    return Image.fromarray(values if values.dtype == np.uint8 else values.astype(np.uint16))


def _as_nifti(values: np.ndarray, image: Scan) -> nib.Nifti1Image:
    header = geometry_header(image.affine, image.shape) if image.header is None else image.header
    kind = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    return kind(values.reshape(header.get_data_shape()), None, header, dtype=values.dtype)
