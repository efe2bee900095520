"""Whether a model can serve a scan."""

from dataclasses import replace

import numpy as np

from monai_convformer.data.files.nifti import geometry_header
from monai_convformer.data.files.scan import Scan, check_affine, dimensions
from monai_convformer.utils.errors import UserError

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as Pillow converts
_SAMPLES = 100_000


def conform(
    scan: Scan, *, spatial_dims: int, channels: int, hounsfield: bool, oriented: bool, by_slices: bool = False
) -> Scan:
    """Convert a picture between grey and RGB as the model needs, and refuse what it cannot serve.

    For a model of volumes that works `by_slices`, a single slice becomes a volume that is one voxel thick.
    """
    if scan.is_picture and scan.frames > 1:
        raise UserError(f"{scan.source}: is a loop of {scan.frames} frames. Give one frame at a time.")
    if by_slices and spatial_dims == 3:
        scan = thin_volume(scan)
    if len(scan.shape) != spatial_dims:
        found, needed = ("a 2D image", "a 3D volume") if spatial_dims == 3 else ("a 3D volume", "a 2D image")
        raise UserError(f"{scan.source}: is {found} ({dimensions(scan.shape)}), but the model needs {needed}.")
    if scan.is_picture and {len(scan.array), channels} == {1, 3}:
        scan = replace(scan, array=scan.array.repeat(3, axis=0) if channels == 3 else _grey(scan.array))
    if len(scan.array) != channels:
        cure = "Give every channel" if len(scan.array) < channels else "Of a 4D file, give one volume or phase"
        raise UserError(f"{scan.source}: has {len(scan.array)} channel(s), but the model takes {channels}. {cure}.")
    if oriented and not scan.oriented and not scan.is_picture:
        raise UserError(
            f"{scan.source}: the header has no orientation (in NIfTI, no qform or sform), and the model must know "
            "left from right. Export the scan again with its geometry."
        )
    # Here the scan is meant to be CT, so a few voxels of fat are evidence enough.
    if hounsfield and not all(_could_be_ct(channel, low_percentile=0) for channel in scan.array):
        raise UserError(
            f"{scan.source}: its intensities, {scan.array.min():.4g} to {scan.array.max():.4g}, are not in Hounsfield "
            "units, which the model needs. Give the CT as it was before any rescaling."
        )
    return scan if scan.frames == 1 else replace(scan, frames=1)  # its fourth axis is the channels


def is_hounsfield(scan: Scan) -> bool:
    """Whether every channel has the values of a CT, which may be cropped to soft tissue or clipped to a window."""
    return all(_could_be_ct(channel, low_percentile=0.2) for channel in scan.array)


def thin_volume(scan: Scan) -> Scan:
    """A single slice as a volume that is one voxel thick. Any other scan stays as it is."""
    if len(scan.shape) == 3:
        return scan
    if not scan.is_picture:
        return replace(scan, array=scan.array[..., None])
    if scan.slice_affine is None:
        return scan
    array, affine = scan.array.swapaxes(1, 2)[..., None], scan.slice_affine
    check_affine(affine, scan.source)
    return Scan(array, affine, True, "mm", scan.source, geometry_header(affine, array.shape[1:]), frames=scan.frames)


def _could_be_ct(channel: np.ndarray, low_percentile: float) -> bool:
    step = max(1, int((channel.size / _SAMPLES) ** (1 / channel.ndim)))
    values = channel[(slice(None, None, step),) * channel.ndim].astype(np.float32)
    values = values[values > -1100]  # lower than air is padding outside the field of view
    if not values.size:
        return False
    low, high = np.percentile(values, [low_percentile, 95])
    # Fat or air is well below 0, which neither z-scores nor the ringing of a resampled MRI reach.
    has_negatives = low <= -max(10, 0.05 * high)
    # Only dense bone is this bright, unless the intercept was lost and water lies at 1024.
    return bool(has_negatives and np.mean(values > 800) < 0.2)


def _grey(rgb: np.ndarray) -> np.ndarray:
    grey = np.einsum("c,c...->...", _LUMA, rgb)[None]
    return (grey if rgb.dtype.kind == "f" else np.rint(grey)).astype(rgb.dtype)
