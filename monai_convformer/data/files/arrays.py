"""An image that is already in memory, as the scan that its file would give."""

from dataclasses import replace
from typing import Any

import numpy as np
from monai.data import MetaTensor
from nibabel.orientations import axcodes2ornt
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from monai_convformer.data.files.nifti import geometry_header
from monai_convformer.data.files.objects import SOURCE, own_affine, own_scan, real_values
from monai_convformer.data.files.scan import (
    Scan,
    check_affine,
    dimensions,
    picture_scan,
    turned,
    volume_scan,
)
from monai_convformer.utils.errors import UserError


def array_scan(
    image: Any,
    dims: int,
    channels: int,
    needs_orientation: bool,
    affine: ArrayLike | None = None,
    spacing: ArrayLike | None = None,
    axes: str | None = None,
    channel_axis: int | None = None,
) -> Scan:
    """`image` for a model of `dims` axes and `channels`. docs/prediction.md describes the other arguments."""
    if affine is not None and (spacing is not None or axes is not None):
        raise UserError("Give an affine, or else spacing and axes, not both.")
    if all(given is None for given in (affine, spacing, axes)):
        if (scan := own_scan(image, channel_axis)) is not None:
            return scan
        if isinstance(image, MetaTensor) and dims == 3:
            affine = own_affine(image)
    elif isinstance(image, SpatialImage) or hasattr(image, "GetDirection"):
        raise UserError(f"This {type(image).__name__} has its own geometry. Give no affine, spacing or axes with it.")
    values = real_values(image)
    if dims == 2 and affine is None and axes is None:
        pixels = np.moveaxis(_channels_first(values, dims, {channels, 1, 3}, channel_axis), 0, -1)
        scan = picture_scan(pixels, SOURCE)
        return scan if channels in (1, 3) else replace(scan, array=np.moveaxis(pixels, -1, 0))
    values = _channels_first(values, dims, {channels}, channel_axis)
    oriented = affine is not None or axes is not None
    matrix = _from_spacing(spacing, axes, needs_orientation) if affine is None else _numbers(affine, (4, 4), "affine")
    check_affine(matrix, SOURCE)
    values = values if dims == 3 else values[..., None]
    return volume_scan(values, matrix, SOURCE, geometry_header(matrix, values.shape[1:]), oriented=oriented)


def as_given(values: np.ndarray, scan: Scan) -> np.ndarray:
    """A mask or probabilities, (..., *spatial), with the axes of the array that `scan` was made from."""
    return values if scan.given_turned == 1 else np.ascontiguousarray(turned(values, scan.given_turned, back=True))


def _channels_first(values: np.ndarray, dims: int, counts: set[int], channel_axis: int | None) -> np.ndarray:
    shape = dimensions(values.shape)
    if values.ndim == dims and channel_axis is None:
        return values[None]
    if values.ndim != dims + 1:
        raise UserError(
            f"{SOURCE}: is {shape}, but the model takes one {dims}D image, with one more axis for channels."
        )
    if channel_axis is None:
        ends = [axis for axis in (0, -1) if values.shape[axis] in counts]
        if not ends:
            wanted = " or ".join(map(str, sorted(counts)))
            raise UserError(f"{SOURCE}: is {shape}, but the model takes a {dims}D image with {wanted} channel(s).")
        if len(ends) > 1:
            raise UserError(f"{SOURCE}: is {shape}, so its channels may be first or last. Give channel_axis=0 or -1.")
        channel_axis = ends[0]
    return np.moveaxis(values, channel_axis, 0)


def _from_spacing(spacing: ArrayLike | None, axes: str | None, needs_orientation: bool) -> np.ndarray:
    if spacing is None:
        raise UserError(f"{SOURCE}: a volume needs its affine (voxel to RAS, in mm), or its spacing and axes.")
    sizes = _numbers(spacing, (3,), "spacing")
    if (sizes <= 0).any():
        raise UserError(f"spacing must be above zero, not {dimensions(tuple(sizes))}.")
    if axes is None and needs_orientation:
        raise UserError(
            f"{SOURCE}: spacing does not say which axis is which, and the model must know. Give its affine, or add the "
            'direction of each axis: axes="RAS" for right, anterior, superior; an axial SimpleITK array has "SPL".'
        )
    try:
        towards, signs = axcodes2ornt(axes or "RAS").T
    except (ValueError, TypeError):
        towards = signs = np.empty(0)
    if sorted(towards) != [0, 1, 2]:
        raise UserError(f"axes must have one letter each of L or R, P or A, and I or S, not {axes!r}.")
    affine = np.diag([0.0, 0, 0, 1])
    affine[towards.astype(int), range(3)] = signs * sizes
    return affine


def _numbers(given: ArrayLike, shape: tuple[int, ...], name: str) -> np.ndarray:
    try:
        numbers = np.asarray(given).astype(float)
    except (ValueError, TypeError):
        numbers = np.empty(0)
    if numbers.shape != shape or not np.isfinite(numbers).all():
        raise UserError(f"{name} must be {dimensions(shape)} finite numbers.")
    return numbers
