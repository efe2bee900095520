"""The image objects of nibabel, ITK, Pillow and MONAI, which know more of themselves than their values."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.analyze import AnalyzeHeader
from nibabel.nifti1 import Nifti1Header
from nibabel.spatialimages import SpatialImage
from PIL import Image

from monai_convformer.data.files import names
from monai_convformer.data.files.guards import MAX_VOXELS, check_size, reading
from monai_convformer.data.files.nifti import from_analyze, geometry_header, nifti_scan, read_header, unzipped
from monai_convformer.data.files.pictures import displayed, exif_orientation, over_black
from monai_convformer.data.files.read import read_file
from monai_convformer.data.files.scan import LPS_TO_RAS, Scan, check_affine, picture_scan, turned, volume_scan
from monai_convformer.utils.errors import UserError

SOURCE = Path("The array")  # as messages name it
_AFTER_TRANSPOSING = {1: 5, 2: 6, 3: 7, 4: 8, 5: 1, 6: 2, 7: 3, 8: 4}  # a file's turn, for its transposed pixels


def own_scan(image: Any, channel_axis: int | None) -> Scan | None:
    """The scan that the object's file would give, or None for a bare array."""
    if isinstance(image, SpatialImage):
        return _from_nibabel(image)
    if hasattr(image, "GetDirection"):
        return _from_itk(image)
    if isinstance(image, Image.Image):
        return _turned_picture(np.atleast_3d(displayed(image, as_mask=False)), exif_orientation(image))
    if isinstance(image, MetaTensor) and channel_axis is None:
        return _loaded_nifti(image) or _loaded_picture(image)
    return None


def real_values(image: Any) -> np.ndarray:
    if isinstance(image, torch.Tensor):
        image = image.as_subclass(torch.Tensor).detach().cpu()
        image = image.float() if image.is_floating_point() else image
    values = np.asarray(image)
    if values.dtype.kind not in "biuf" or not values.size:
        raise UserError(f"The image must be a path or an array of real numbers, not this {type(image).__name__}.")
    check_size(values.shape or (1,), MAX_VOXELS, SOURCE)
    # Floats are copied, since NaN is replaced in place.
    return values if values.dtype.kind in "iu" and values.itemsize <= 4 else values.astype(np.float32)


def own_affine(image: MetaTensor) -> np.ndarray | None:
    """A MetaTensor that was given no affine has the identity."""
    affine = image.affine.cpu().numpy()
    if affine.shape != (4, 4) or ("original_affine" not in image.meta and np.array_equal(affine, np.eye(4))):
        return None
    return LPS_TO_RAS @ affine if image.meta.get("space") == "LPS" else affine


def _from_nibabel(image: SpatialImage) -> Scan:
    check_size(image.shape, MAX_VOXELS, SOURCE)
    stated = image.header
    is_current = image.affine is None or np.allclose(image.affine, stated.get_best_affine(), atol=1e-4)
    if isinstance(stated, Nifti1Header) and is_current:
        header = stated.copy()
    elif isinstance(stated, AnalyzeHeader) and not isinstance(stated, Nifti1Header):
        header = from_analyze(stated)
    else:
        header = geometry_header(image.affine, image.shape)
    header.set_slope_inter(1, 0)  # nibabel applies them
    with reading(Path(image.get_filename() or SOURCE)):
        values = np.asanyarray(image.dataobj)
    return nifti_scan(header, lambda: values if values.dtype.names else real_values(values), SOURCE)


def _from_itk(image: Any) -> Scan:
    """SimpleITK's or ITK's, with the axes of their arrays: the slices first."""
    if type(image).__module__.startswith("SimpleITK"):
        from SimpleITK import GetArrayViewFromImage as array_of
    else:
        from itk import array_view_from_image as array_of  # type: ignore[no-redef]
    values, spacing = real_values(np.array(array_of(image))), np.array(image.GetSpacing())
    if len(spacing) > 3:
        raise UserError(f"The image has {len(spacing)} axes. Give one volume, or the path of its file.")
    values = values if values.ndim > len(spacing) else values[..., None]
    if len(spacing) == 2:
        return picture_scan(values, SOURCE)
    affine = np.eye(4)
    affine[:3] = np.c_[(np.array(image.GetDirection()).reshape(3, 3) * spacing)[:, ::-1], tuple(image.GetOrigin())]
    affine = LPS_TO_RAS @ affine
    check_affine(affine, SOURCE)
    return volume_scan(
        np.moveaxis(values, -1, 0), affine, SOURCE, geometry_header(affine, values.shape[:3]), oriented=True
    )


def _loaded_nifti(image: MetaTensor) -> Scan | None:
    """While the grid is still the file's, its header holds: `LoadImage` drops the unit, and has other repairs."""
    meta, file = image.meta, Path(str(image.meta.get("filename_or_obj", "")))
    if "sform_code" not in meta or names.suffix_of(file) not in names.NIFTI or not file.is_file():
        return None
    with reading(file), unzipped(file) as stream:
        header = read_header(stream)
    shape = header.get_data_shape()
    layouts = (shape, (1, *shape), (*shape[3:], *shape[:3]))
    if image.shape not in layouts or not np.array_equal(image.affine.cpu(), meta.get("original_affine", ())):
        return None
    header.set_slope_inter(1, 0)
    values = real_values(image)
    return nifti_scan(header, lambda: values if values.shape == shape else np.moveaxis(values, 0, -1), SOURCE)


def _loaded_picture(image: MetaTensor) -> Scan | None:
    """`LoadImage` puts a picture's columns first, and ignores its EXIF tag and its transparency."""
    meta, file = image.meta, Path(str(image.meta.get("filename_or_obj", "")))
    sides = [side for side in np.asarray(meta.get("spatial_shape", ())).tolist() if side > 1]
    if len(sides) != 2 or not ("width" in meta or names.suffix_of(file) in names.PICTURE or names.is_dicom_file(file)):
        return None
    if meta.get("mode") in ("P", "PA", "CMYK"):
        raise UserError(f"{file}: LoadImage gives its {meta['mode']} values and not its colours. Give its path.")
    pixels = np.atleast_3d(real_values(image).squeeze())
    if pixels.ndim != 3:
        return None
    if pixels.shape[0] <= 4 < pixels.shape[-1]:
        pixels = np.moveaxis(pixels, 0, -1)
    if meta.get("mode") in ("LA", "RGBA") and pixels.shape[-1] == len(meta["mode"]):
        pixels = over_black(pixels, 255 if pixels[..., -1].max() > 1 else 1)

    is_transposed = sides[0] == sides[1] or pixels.shape[:2] != (meta.get("height"), meta.get("width"))
    orientation = 1
    if file.is_file():  # a reader's option or a transform may have turned it back, and only the pixels tell
        stored = read_file(file)
        orientation = 1 if meta.get("format") == "TIFF" else stored.exif_orientation  # Pillow turns a TIFF itself
        original = turned(stored.array[0], orientation, back=True)
        as_is, swapped = (_likeness(plane, original) for plane in (pixels[..., 0], pixels[..., 0].T))
        is_transposed = swapped >= as_is if max(as_is, swapped) > 0.8 else is_transposed
    return _turned_picture(pixels, _AFTER_TRANSPOSING[orientation] if is_transposed else orientation)


def _likeness(one: np.ndarray, other: np.ndarray) -> float:
    """The correlation of two thumbnails, which a change of size or contrast leaves high."""
    planes = (Image.fromarray(np.ascontiguousarray(plane, np.float32)) for plane in (one, other))
    first, second = (np.array(plane.resize((32, 32), Image.Resampling.BOX), float).ravel() for plane in planes)
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1))


def _turned_picture(pixels: np.ndarray, orientation: int) -> Scan:
    shown = np.moveaxis(turned(np.moveaxis(pixels, -1, 0), orientation), 0, -1)
    return replace(picture_scan(np.ascontiguousarray(shown), SOURCE), given_turned=orientation)
