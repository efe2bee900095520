"""Resolution, patch, strides and kernels from the sizes of the images and of their structures."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_convformer.data.grid import THICK, thick_axis
from monai_convformer.data.planning.content import nearly_all
from monai_convformer.data.survey import Facts

FEW_SLICES = 32  # with fewer thick slices than this, a 3D patch adds little to a 2D one
LEAST_THICKNESS = 3.0  # voxels across the thinnest structure, below which the grid is not coarsened
MOST_REFINED_VOXELS = 2**24  # a grid finer than the scan's own gives a typical scan no more than this
WORTH_TRIMMING = 0.8  # of a volume, at most, is left without its flat margins
PATCHES_PER_VOLUME = 4  # a grid is coarsened until a patch sees this part of a typical scan
PATCHES_PER_PICTURE = 12  # from within a larger picture its frame cannot be seen, so only the scale matters
STREWN = 2.0  # a class that a line across a picture meets this often needs detail more than context
STREWN_THICKNESS = 16.0  # pixels across such a class
WORTH_SHRINKING = 0.5  # a scale that keeps more of the pixels than this saves too little to pay for the blur
DWARFED = 3.0  # a class this many times thicker than its small pieces hides them from a pooled Dice loss
LEAST_SIDE = 2  # of a feature map


def slice_axis(facts: Sequence[Facts]) -> int | None:
    """The axis to segment slice by slice along, for stacks of a few thick slices."""
    thick = [axis for case in facts if (axis := thick_axis(case.spacing)) is not None and case.shape[axis] < FEW_SLICES]
    return int(np.bincount(thick).argmax()) if len(thick) > len(facts) / 2 else None


def working_axes(case: Facts, slices: int | None) -> list[int]:
    """The axes that the network sees."""
    across = None if slices is None or len(case.shape) == 2 else thick_axis(case.spacing, slices)
    return [axis for axis in range(len(case.shape)) if axis != across]


def typical_extent(facts: Sequence[Facts], slices: int | None) -> np.ndarray:
    """In millimetres."""
    return np.median([np.multiply(case.shape, case.spacing)[working_axes(case, slices)] for case in facts], axis=0)


def typical_spacing(facts: Sequence[Facts], slices: int | None) -> np.ndarray:
    return np.median([np.take(case.spacing, working_axes(case, slices)) for case in facts], axis=0)


def typical_shape(facts: Sequence[Facts]) -> np.ndarray:
    return np.median([case.shape for case in facts], axis=0)


def has_idle_margins(facts: Sequence[Facts]) -> bool:
    """Whether flat margins hold no label, and cutting them off saves work or brings pictures to one scale."""
    if not nearly_all([bool(case.trimmed) for case in facts]):
        return False
    whole, inner = np.log([[np.prod(case.shape), np.prod(case.trimmed or case.shape)] for case in facts]).T
    if len(facts[0].shape) == 3:
        return bool(np.median(inner - whole) < np.log(WORTH_TRIMMING))
    # Slices through a masked organ differ in size, and that size means something.
    return bool(np.ptp(np.percentile(inner, [10, 90])) < np.ptp(np.percentile(whole, [10, 90])) + np.log(1.5))


def spacing(
    facts: Sequence[Facts], slices: int | None, patch_voxels: float, across: float, refine: bool
) -> list[float]:
    """The median spacing, coarsened from the finest axis up for as long as scans are large and structures allow.

    The thinnest class keeps `across` voxels. With `refine`, its thinnest direction sets all axes but a thick one, and
    the grid may be up to twice as fine as the scan's own.
    """
    lowest, extent = typical_spacing(facts, slices), typical_extent(facts, slices)
    needed = _thinnest(facts, slices, [case.spacing for case in facts]) / across
    if refine:
        is_thick, affordable = lowest >= THICK * lowest.min(), (extent.prod() / MOST_REFINED_VOXELS) ** (1 / 3)
        needed = np.minimum(needed, needed[~is_thick].min())
        finest = max(needed[~is_thick].min(), affordable, lowest.min() / 2)
        lowest = np.where(is_thick, lowest, np.minimum(lowest, finest))
    coarsest = np.maximum(lowest, needed)
    floor, chosen = lowest.min(), lowest
    while np.prod(extent / chosen) > PATCHES_PER_VOLUME * patch_voxels and floor < coarsest.max():
        floor *= 1.02
        chosen = np.clip(floor, lowest, coarsest)
    return [float(f"{value:.3g}") for value in chosen]


def picture_grid(facts: Sequence[Facts], patch_voxels: int, fineness: float) -> dict[str, Any]:
    """A `size` for pictures that frame their subject, and a `scale` for those that are a piece of a larger field."""
    shape = typical_shape(facts)
    thinnest = _thinnest(facts, None, [shape / case.shape for case in facts]).min()
    is_strewn = _crossings(facts) >= STREWN
    least = fineness * (STREWN_THICKNESS if is_strewn else LEAST_THICKNESS)
    scale = min(1, max(fineness * np.sqrt(patch_voxels / shape.prod()), least / thinnest))
    if (is_strewn or np.prod(shape * scale) > PATCHES_PER_PICTURE * patch_voxels) and not _grow_with_pictures(facts):
        scale = least / _thinnest(facts, None, [(1, 1)] * len(facts)).min()
        return {"scale": 1.0 if scale**2 > WORTH_SHRINKING else float(f"{scale:.2g}")}
    return {"size": [_round_side(side) for side in shape * scale]}


def has_dwarfed_pieces(facts: Sequence[Facts]) -> bool:
    """Whether most labelled cases have a class with many small pieces beside a large one."""
    cases = [
        any(DWARFED * (part.small_side or np.inf) < min(part.thickness) for part in case.structures.values())
        for case in facts
        if case.structures
    ]
    return sum(cases) > len(cases) / 2


def patch(shape: Sequence[float], voxel: Sequence[float], patch_voxels: float) -> list[int]:
    """The typical image, cut down along its longest sides until it fits."""
    sides = [_round_side(side) for side in shape]
    while np.prod(sides) > 1.15 * patch_voxels:  # rounding alone must not cut a picture that was sized to fit
        longest = int(np.argmax(np.multiply(sides, voxel) * (np.array(sides) > 8)))
        sides[longest] -= _step(sides[longest] - 1)
    return sides


def stages(sides: Sequence[int], voxel: Sequence[float], stem_voxels: int) -> tuple[list[list[int]], list[list[int]]]:
    """Strides and kernels. A thick axis is neither halved nor convolved until the others have caught up."""
    size, step = np.array(sides), np.array(voxel, dtype=float)
    strides, kernels = [], []
    for stage in range(4):
        halve = (step < THICK * step.min()) & (size >= 2 * LEAST_SIDE) & (stage > 0 or size.prod() > stem_voxels)
        stride = np.where(halve, 2, 1)
        size, step = -(-size // stride), step * stride
        strides.append(stride.tolist())
        kernels.append(np.where((step < THICK * step.min()) | halve | (stage == 3), 3, 1).tolist())
    return strides, kernels


def _thinnest(facts: Sequence[Facts], slices: int | None, voxels: Sequence[Sequence[float]]) -> np.ndarray:
    """Along each axis, the typical thickness of the thinnest class, given the size of each case's voxels."""
    by_class = defaultdict(list)
    for case, voxel in zip(facts, voxels, strict=True):
        for value, part in case.structures.items():
            thickness = np.minimum(part.thickness, part.small_side or np.inf)
            by_class[part.name or value].append((thickness * voxel)[working_axes(case, slices)])
    return np.min([np.median(cases, axis=0) for cases in by_class.values()], axis=0)


def _crossings(facts: Sequence[Facts]) -> float:
    """How often a row or column of a typical labelled picture meets its most scattered class."""

    def most(case: Facts) -> float:
        parts = case.structures.values()
        return max(float(np.mean(part.voxels / np.multiply(part.thickness, case.shape[::-1]))) for part in parts)

    return float(np.median([most(case) for case in facts if case.structures]))


def _grow_with_pictures(facts: Sequence[Facts]) -> bool:
    """Whether larger pictures show the same things larger, as from another camera, and not more of them."""
    labelled = [case for case in facts if case.structures]
    sides = np.log([np.prod(case.shape) for case in labelled]) / 2
    widths = np.log([min(np.mean(part.thickness) for part in case.structures.values()) for case in labelled])
    return bool(np.ptp(np.percentile(sides, [10, 90])) > np.log(1.5) and np.var(widths - sides) < np.var(widths))


def _step(side: float) -> int:
    return 16 if side >= 64 else 8 if side >= 16 else 2


def _round_side(side: float) -> int:
    return max(2 * LEAST_SIDE, round(side / _step(side)) * _step(side))
