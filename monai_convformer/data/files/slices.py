"""The geometry of a stack of DICOM slices."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from monai_convformer.data.files.scan import LPS_TO_RAS
from monai_convformer.utils.errors import UserError

_SAME = 1e-3  # millimetres
# Of a step. A missing slice moves some other by a sixth or more; positions rounded to 0.1 mm stay below that.
_ROUNDING = 0.15
_HOLE = 3.5  # times the gaps around it: more than two slices in a row are missing


class Slice(NamedTuple):
    position: np.ndarray  # of the first pixel, in LPS millimetres
    cosines: np.ndarray  # the direction along a row, then down a column
    spacing: np.ndarray  # between rows, then between columns
    size: tuple[int, int]
    times: np.ndarray  # by each clock that a header may state, and NaN where it does not


class Stack(NamedTuple):
    order: np.ndarray  # (times, places): which slice lies there
    affine: np.ndarray  # of (column, row, plane). A tilted gantry makes it sheared
    positions: tuple[float, ...] = ()  # if the slices are unevenly spaced, where they lie among the planes

    @property
    def depth(self) -> int:
        return round(self.positions[-1]) + 1 if self.positions else self.order.shape[1]

    def evenly(self, slices: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """The planes, each interpolated between the slices on either side."""
        for place in np.interp(range(self.depth), self.positions or range(len(slices)), range(len(slices))):
            if abs(place - round(place)) < 0.01:
                yield slices[round(place)]
            else:
                below, above, share = slices[int(place)], slices[int(place) + 1], np.float32(place % 1)
                yield (1 - share) * below + share * above


def stack_slices(slices: list[Slice], thickness: float, source: Path) -> Stack:
    """Order slices in space and time. `thickness` serves only where all lie in one place."""
    first = slices[0]
    if any(other.cosines.size != 6 or other.spacing.size != 2 for other in slices):
        raise UserError(f"{source}: its slices do not state their orientation and pixel spacing.")
    planes = np.array([[*other.cosines, *other.spacing, *other.size] for other in slices])
    if np.ptp(planes, axis=0).max() > 2e-3:
        raise UserError(f"{source}: its slices differ in orientation, spacing or size. Keep one stack in the folder.")

    along_row, down_column = first.cosines.reshape(2, 3)
    normal, positions = np.cross(along_row, down_column), np.array([other.position for other in slices])
    order = _order(positions @ normal, np.array([other.times for other in slices]), source)
    positions = positions[order[0]]
    step, uneven = _step(positions, normal, source) if len(positions) > 1 else (thickness * normal, ())
    affine = np.eye(4)
    affine[:3] = np.c_[along_row * first.spacing[1], down_column * first.spacing[0], step, positions[0]]
    return Stack(order, LPS_TO_RAS @ affine, uneven)


def _order(heights: np.ndarray, times: np.ndarray, source: Path) -> np.ndarray:
    order = np.argsort(heights)
    places = np.split(order, np.flatnonzero(np.diff(heights[order]) >= _SAME) + 1)
    if len(places) == len(order):
        return order[None]
    if len({len(place) for place in places}) == 1:
        table = np.array(places).T
        for clock in times.T:
            if (np.diff(np.sort(clock[table], axis=0), axis=0) > 0).all():
                return np.take_along_axis(table, np.argsort(clock[table], axis=0), axis=0)
    raise UserError(
        f"{source}: slice positions are repeated, as with several echoes, or with phases that are incomplete or state "
        "no time. Keep one in the folder."
    )


def _step(positions: np.ndarray, normal: np.ndarray, source: Path) -> tuple[np.ndarray, tuple[float, ...]]:
    """From one plane to the next and, for uneven slices, their positions in such steps."""
    span, heights = positions[-1] - positions[0], (positions - positions[0]) @ normal
    gaps, shares = np.diff(heights), heights / heights[-1]
    if np.linalg.norm(positions - positions[0] - np.outer(shares, span), axis=1).max() > _ROUNDING * gaps.mean():
        raise UserError(f"{source}: its slices are shifted against each other. Keep one stack in the folder.")
    if np.abs(shares * len(gaps) - range(len(shares))).max() <= _ROUNDING:
        return span / len(gaps), ()
    if (gaps > _HOLE * ndimage.median_filter(gaps, 5, mode="mirror")).any():
        raise UserError(
            f"{source}: its slices are unevenly spaced, with gaps of {gaps.min():.3g} to {gaps.max():.3g} mm. "
            "Copy any missing slices into the folder."
        )
    # The finest spacing that is usual: two blocks of slices may meet in one narrow gap.
    usual = np.median(gaps[gaps <= 1.1 * np.sort(gaps)[min(len(gaps) // 4, 2)]])
    count = max(len(gaps), round(heights[-1] / usual))
    return span / count, tuple((shares * count).tolist())
