"""Writing a mask that overlays its image."""

import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image

from monai_convformer.data.files.names import TIFF, suffix_of
from monai_convformer.data.files.nifti import geometry_header
from monai_convformer.data.files.scan import Scan
from monai_convformer.data.files.values import COLOUR, compact, to_colours
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import atomic_write


def mask_suffix(scan: Scan) -> str:
    """A TIFF stack has no place in space that a NIfTI mask could share, and a PNG holds no loop."""
    if scan.is_picture:
        return ".png" if scan.frames == 1 else ".tif"
    return ".tif" if suffix_of(scan.source) in TIFF and len(scan.shape) == 3 else ".nii.gz"


def write_mask(path: str | Path, values: np.ndarray, image: Scan) -> None:
    """`save_mask`, whole or not at all."""
    with atomic_write(Path(path)) as partial:
        save_mask(partial, values, image)


def save_mask(path: Path, values: np.ndarray, image: Scan) -> None:
    """Save label values, (*spatial) or (frames, *spatial). Of the image's header, only the geometry is carried over."""
    has_frames = image.frames > 1 and values.shape == (image.frames, *image.shape)
    if values.shape != image.shape and not has_frames:
        raise ValueError(f"a mask of shape {values.shape} is not on the grid of {image.source}, {image.shape}")
    values = values if values.dtype == np.uint8 else compact(values)
    if suffix_of(path) in TIFF or (has_frames and image.is_picture):
        from monai_convformer.data.files.tiff import save_tiff

        save_tiff(path, values, image)
    elif not image.is_picture:
        save_nifti(path, np.moveaxis(values, 0, -1) if has_frames else values, image)
    elif values.min() < 0:
        raise UserError(f"{image.source}: a PNG cannot hold the label value {values.min()}. Use values from 0 upwards.")
    else:
        _as_picture(values).save(path, format="PNG", compress_type=zlib.Z_RLE)  # a mask is long runs


def save_nifti(path: Path, values: np.ndarray, image: Scan, slope: float = 1) -> None:
    """Save (*spatial) or (*spatial, channels) values on a volume's grid. Readers multiply them by `slope`."""
    header = geometry_header(image.affine, image.shape) if image.header is None else image.header
    kind = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    shape, channels = header.get_data_shape(), values.shape[len(image.shape) :]
    shape = (*shape, 1)[:3] + channels if channels else shape
    volume = kind(values.reshape(shape), None, header, dtype=values.dtype)
    volume.header.set_slope_inter(slope, 0)
    volume.to_filename(path)


def as_in_file(values: np.ndarray, image: Scan) -> np.ndarray:
    """(..., *spatial), or (..., frames, *spatial) for a scan over time, with the axes that nibabel gives its file.

    A loop of pictures keeps its frames first, and a model of 2D images gives a single slice's two axes.
    """
    dims = len(image.shape)
    if image.header is None or (dims == 2 and image.frames == 1):
        return values
    sides = image.header.get_data_shape()
    if image.frames == 1:
        return values.reshape(*values.shape[:-dims], *sides)
    return np.moveaxis(values, -1 - dims, -1).reshape(*values.shape[: -1 - dims], *(*sides, 1)[:3], image.frames)


def _as_picture(values: np.ndarray) -> Image.Image:
    if values.max() >= COLOUR:
        return Image.fromarray(to_colours(values).astype(np.uint8))
    return Image.fromarray(values if values.dtype == np.uint8 else values.astype(np.uint16))
