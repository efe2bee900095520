"""An image in memory, whatever file it came from."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.orientations import aff2axcodes

from monai_convformer.utils.errors import UserError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
MILLIMETRES = {"m": 1000.0, "cm": 10.0, "inch": 25.4, "nm": 1e-6} | dict.fromkeys(
    ("um", "µm", "μm", "micron", "microns"), 0.001
)


@dataclass(frozen=True)
class Scan:
    """A volume in its file's own axis order, or a picture as it is displayed."""

    array: np.ndarray = field(repr=False)  # (channels, *spatial), with 2 or 3 spatial axes
    affine: np.ndarray  # voxel to RAS millimetres; for a picture, a diagonal of the pixel spacing
    oriented: bool  # whether the file says which way is left
    unit: Literal["mm", "pixel"]  # pixel where the file states no spacing
    source: Path
    header: Nifti1Header | None = field(default=None, repr=False)  # a volume's geometry, as its mask will state it
    exif_orientation: int = 1  # the turn that was applied to display a picture
    frames: int = 1  # along an axis that is or may be time; `array` then has every frame of each channel in turn
    slice_positions: tuple[float, ...] = ()  # of an unevenly spaced series: where its slices lie on the last axis
    slice_affine: np.ndarray | None = None  # of a picture that is a DICOM slice: (column, row, 0) to RAS
    other_grids: tuple["Scan", ...] = ()  # where channels lay before they were resampled, without their voxels
    given_turned: int = 1  # of a picture in memory: the EXIF orientation that was applied to the caller's array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(np.linalg.norm(self.affine[:3, : len(self.shape)], axis=0).tolist())

    @property
    def voxel_size(self) -> float:
        """A voxel's volume or a pixel's area. Under a tilted gantry it is less than the product of the spacings."""
        edges = self.affine[:3, : len(self.shape)]
        return float(np.sqrt(np.linalg.det(edges.T @ edges)))

    @property
    def is_picture(self) -> bool:
        return self.header is None and len(self.shape) == 2


def volume_scan(array: np.ndarray, affine: np.ndarray, source: Path, header: Nifti1Header, *, oriented: bool) -> Scan:
    """A scan from a (channels, i, j, k) array. A single slice becomes 2D, whichever axis it lies across."""
    if 1 in array.shape[1:]:
        across = max(axis for axis in range(3) if array.shape[1 + axis] == 1)
        array = array.squeeze(1 + across)
        affine = affine[:, [*(axis for axis in range(3) if axis != across), across, 3]]
    unstated = not oriented and np.allclose(np.linalg.norm(affine[:3, : array.ndim - 1], axis=0), 1)
    return Scan(array, affine, oriented, "pixel" if unstated else "mm", source, header)


def picture_scan(
    pixels: np.ndarray, source: Path, *, spacing: tuple[float, float] | None = None, exif_orientation: int = 1
) -> Scan:
    """A scan from (rows, columns) or (rows, columns, 3) pixels. Grey that was saved as RGB gets one channel."""
    array = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    # A sparse look first spares a photograph the full comparison.
    if len(array) > 1 and all((part[1:] == part[0]).all() for part in (array[:, ::16, ::16], array)):
        array = array[:1].copy()
    affine = np.diag([*(spacing or (1.0, 1.0)), 1.0, 1.0])
    return Scan(array, affine, False, "mm" if spacing else "pixel", source, None, exif_orientation)


def loop_scan(frames: np.ndarray, source: Path, *, spacing: tuple[float, float] | None = None) -> Scan:
    """A scan from (frames, rows, columns, channels) pixels."""
    tall = picture_scan(frames.reshape(-1, *frames.shape[2:]), source, spacing=spacing)
    return replace(tall, array=tall.array.reshape(-1, *frames.shape[1:3]), frames=len(frames))


def turned(array: np.ndarray, orientation: int, *, back: bool = False) -> np.ndarray:
    """(..., rows, columns) as an EXIF orientation has it displayed or, with `back`, stored."""
    orientation = {6: 8, 8: 6}.get(orientation, orientation) if back else orientation
    flips = {2: (-1,), 3: (-2, -1), 4: (-2,), 6: (-1,), 7: (-2, -1), 8: (-2,)}.get(orientation, ())
    return np.flip(array.swapaxes(-2, -1) if orientation >= 5 else array, flips)


def check_affine(affine: np.ndarray, source: Path) -> None:
    axes = affine[:3, :3]
    if not np.isfinite(affine).all() or abs(np.linalg.det(axes)) <= 1e-3 * np.linalg.norm(axes, axis=0).prod():
        raise UserError(f"{source}: the header's geometry is damaged: a spacing is zero or two axes coincide.")


def rescaled(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """Real values from stored ones, in 16 bits where that is exact, as it is for most CT."""
    if (slope, intercept) == (1, 0):
        return stored
    if stored.dtype.kind in "iu" and slope == 1 and intercept == round(intercept):
        extremes = (intercept, int(stored.min()) + intercept, int(stored.max()) + intercept)
        if max(map(abs, extremes)) < 2**15:
            return stored.astype(np.int16) + np.int16(intercept)
    real = stored.astype(np.float32)
    real *= slope
    real += intercept
    return real


def axis_codes(affine: np.ndarray) -> str:
    return "".join(map(str, aff2axcodes(affine)))


def dimensions(sizes: tuple[float, ...]) -> str:
    return " x ".join(f"{size:.4g}" if isinstance(size, float) else str(size) for size in sizes)
