"""What a model is for: the kind of scans that it learned from, and whether another lies far outside them."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from monai.transforms import Transform

from monai_convformer.data.files import Scan, is_hounsfield
from monai_convformer.data.files.scan import dimensions
from monai_convformer.data.task import Task
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.validation import Checked

# How far a scan may lie outside what was learned. Other scanners and protocols stay well within these.
LARGER, SMALLER = 2.5, 4.0  # fields of view, on every axis
COARSER = 4.0  # voxels, on their finest axis
UNSET = 2.0  # a spacing of exactly 1, and the field of view that it gives, on some axis
BRIGHTER = 0.3
EVEN = (0.35, 0.65)  # the brightness of an image with nothing in it but noise, which any dataset may have
SAMPLES = 50_000

Range = tuple[float, float]


class Scope(Checked):
    """Each range is the lowest and highest value among the scans. What is not known, or has no meaning, is empty."""

    about: str = ""
    hounsfield: tuple[bool, ...] = ()  # whether the scans were CT; both, if some were
    voxel: tuple[Range, ...] = ()  # millimetres, from a volume's finest axis to its coarsest
    field_of_view: tuple[Range, ...] = ()  # millimetres, from its shortest side to its longest
    brightness: tuple[Range, ...] = ()  # of each channel: where its mean lies between its darkest and brightest values

    @classmethod
    def of(cls, scan: Scan) -> Self:
        levels = [_brightness(channel) for channel in ([scan.array] if scan.is_picture else scan.array)]
        brightness = () if None in levels else _ranges(levels)
        if len(scan.shape) == 2:
            return cls(brightness=brightness)
        voxel, sides = _ranges(sorted(scan.spacing)), _ranges(sorted(np.multiply(scan.spacing, scan.shape)))
        return cls(hounsfield=(is_hounsfield(scan),), voxel=voxel, field_of_view=sides, brightness=brightness)

    @classmethod
    def joining(cls, scopes: Iterable["Scope"]) -> Self:
        scopes = list(scopes)

        def hull(key: str) -> tuple[Range, ...]:
            known = [ranges for scope in scopes if (ranges := getattr(scope, key))]
            return tuple((min(map(min, axis)), max(map(max, axis))) for axis in zip(*known, strict=False))

        return cls(
            about=next((scope.about for scope in scopes if scope.about), ""),
            hounsfield=tuple(sorted({kind for scope in scopes for kind in scope.hounsfield})),
            **{key: hull(key) for key in ("voxel", "field_of_view", "brightness")},
        )

    @classmethod
    def told_by(cls, task: Task) -> Self:
        """For a run that recorded none. Scans were at least about a patch, and no more where one showed them whole."""
        if task.spacing is None:
            return cls()
        patch, depth = sorted(np.multiply(task.spacing, task.patch).tolist()), [(0.0, 1e6)] * (3 - task.spatial_dims)
        return cls(
            hounsfield=(task.intensity == "ct",) if task.channels == 1 else (),
            voxel=((0, max(task.spacing)), (0, 1e6), (0, 1e6)),
            field_of_view=(*depth, *((side / 2, 1e6 if task.foreground_share else 1.5 * side) for side in patch)),
        )

    def objection(self, scan: Scan) -> str | None:
        """Why `scan` is far from all of these."""
        its = Scope.of(scan)
        if its.hounsfield == (True,) and self.hounsfield == (False,):
            return "is a CT, by its Hounsfield units, and the model learned from no CT"
        if its.voxel and self.voxel and (reason := self._of_geometry(its)):
            return reason
        if self.hounsfield != (True,):  # a CT's values mean the same, however much air is around the patient
            for (level, _), (low, high) in zip(its.brightness, self.brightness, strict=False):
                if not min(low - BRIGHTER, EVEN[0]) <= level <= max(high + BRIGHTER, EVEN[1]):
                    return (
                        f"is much {'brighter' if level > high else 'darker'} than any image that the model learned "
                        f"from: its mean is at {level:.0%} of its range, against {low:.0%} to {high:.0%}. "
                        "It may be inverted, or of another modality"
                    )
        return None

    def _of_geometry(self, its: "Scope") -> str | None:
        voxel, sides = (np.array(ranges)[:, 0] for ranges in (its.voxel, its.field_of_view))
        (finest, coarsest), (least, most) = np.array(self.voxel).T, np.array(self.field_of_view).T
        size = f"is {dimensions(tuple(sides.tolist()))} mm across"
        if (sides > LARGER * most).all():
            return f"{size}, far more than the model's scans of at most {dimensions(tuple(most.tolist()))} mm"
        if (sides[1:] < least[1:] / SMALLER).all():  # a few slices of a scan are still that scan
            return f"{size}, far less than the model's scans, whose longest side was at least {least[-1]:.4g} mm"
        if voxel[0] > COARSER * coarsest[0]:
            return f"has voxels of {voxel[0]:.3g} mm and more, far coarser than the model's of {coarsest[0]:.3g} mm"
        is_odd = ((finest > UNSET) | (coarsest < 1 / UNSET)).any()
        if (voxel == 1).all() and is_odd and ((sides < least / UNSET) | (sides > most * UNSET)).any():
            return "has a spacing of exactly 1, as where none was set, and the model never saw such voxels"
        return None

    def describe(self, task: Task) -> str:
        kind = {(True,): "CT volumes", (False,): "volumes other than CT"}.get(self.hounsfield, "volumes")  # type: ignore[arg-type]
        return self.about or f"{', '.join(task.class_names[1:])} in {kind if task.image_dims == 3 else '2D images'}"


class RefuseOutOfScoped(Transform):
    """Refuse a case whose `scan` is far from what the model learned, unless `any_scan` is set."""

    def __init__(self, scope: Scope, any_scan: bool = False) -> None:
        self.scope, self.any_scan = scope, any_scan

    def __call__(self, data: Any) -> Any:
        if not self.any_scan and (reason := self.scope.objection(data["scan"])):
            raise UserError(f"{data['scan'].source}: {reason}. To segment it all the same, set the option any_scan.")
        return data


def _ranges(values: Sequence) -> tuple[Range, ...]:
    return tuple((float(f"{value:.4g}"),) * 2 for value in values)  # type: ignore[misc]


def _brightness(values: np.ndarray) -> float | None:
    step = max(1, int((values.size / SAMPLES) ** (1 / 3)))
    values = values[..., ::step, ::step] if values.size > SAMPLES else values
    if values.dtype == np.uint8:  # a picture's levels are counted much sooner than its pixels are sorted
        counts = np.bincount(values.ravel("K"))
        ranks = np.array([0.01, 0.99]) * (values.size - 1)
        below, above = counts.cumsum().searchsorted([np.floor(ranks), np.ceil(ranks)], "right")
        low, high = below + (above - below) * (ranks % 1)
        mean = np.arange(len(counts)).clip(low, high) @ counts / values.size
    else:
        low, high = np.percentile(values := values.astype(np.float32), [1, 99])
        mean = values.clip(low, high).mean()
    return float((mean - low) / (high - low)) if low < high else None
