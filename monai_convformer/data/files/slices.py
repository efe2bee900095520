"""The geometry of a stack of DICOM slices."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_convformer.data.files.scan import LPS_TO_RAS
from monai_convformer.utils.errors import UserError


class Slice(NamedTuple):
    position: np.ndarray  # of the first pixel, in LPS millimetres
    cosines: np.ndarray  # the direction along a row, then down a column
    spacing: np.ndarray  # between rows, then between columns
    size: tuple[int, int]


def stack_slices(slices: list[Slice], source: Path) -> tuple[np.ndarray, np.ndarray]:
    """The slices' order in space, and the affine of (column, row, slice). A tilted gantry makes it sheared."""
    first = slices[0]
    if any(other.cosines.size != 6 or other.spacing.size != 2 for other in slices):
        raise UserError(f"{source}: its slices do not state their orientation and pixel spacing.")
    planes = np.array([[*other.cosines, *other.spacing, *other.size] for other in slices])
    if np.ptp(planes, axis=0).max() > 2e-3:
        raise UserError(f"{source}: its slices differ in orientation, spacing or size. Keep one stack in the folder.")

    along_row, down_column = first.cosines.reshape(2, 3)
    positions = np.array([other.position for other in slices])
    heights = positions @ np.cross(along_row, down_column)
    order = np.argsort(heights)
    gaps = np.diff(heights[order])
    if gaps.min() < 1e-3:
        raise UserError(
            f"{source}: slice positions are repeated, as with several phases or echoes. Keep one in the folder."
        )
    positions = positions[order]
    even = np.linspace(positions[0], positions[-1], len(slices))
    # A missing slice moves some other by a sixth of a step or more; positions rounded to 0.1 mm stay below that.
    if np.linalg.norm(positions - even, axis=1).max() > 0.15 * gaps.mean():
        raise UserError(
            f"{source}: its slices are unevenly spaced, with gaps of {gaps.min():.3g} to {gaps.max():.3g} mm. "
            "Copy any missing slices into the folder."
        )
    affine = np.eye(4)
    affine[:3] = np.c_[along_row * first.spacing[1], down_column * first.spacing[0], even[1] - even[0], even[0]]
    return order, LPS_TO_RAS @ affine
