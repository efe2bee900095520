"""What the network sees of an image: the task's keys for the grid, the patch and the stages."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_convformer.data.planning import geometry
from monai_convformer.data.planning.recipes import Recipe
from monai_convformer.data.survey import Facts
from monai_convformer.utils.errors import UserError

ACROSS, MOST_ACROSS = 4, 6  # voxels across the thinnest class of a volume: with a patch of 64^3, and with larger ones

Keys = dict[str, Any]


def plan_view(task: Keys, facts: Sequence[Facts], recipe: Recipe, source: str, detail: float, fineness: float) -> float:
    """Set the keys that `task` lacks, and return the share of a typical image that a patch shows."""
    is_open = not any(task.get(key) for key in ("size", "scale", "spacing"))
    may_trim = task.get("trim", is_open and geometry.has_idle_margins(facts))
    seen = [case.model_copy(update={"shape": case.trimmed}) if may_trim and case.trimmed else case for case in facts]
    task.setdefault("size", None)
    if task["image_dims"] == 2:
        task.setdefault("slice_axis", None)
        task.setdefault("spacing", None)
        voxel, limit = [1.0, 1.0], float(recipe.patch_voxels[2])
        if is_open:
            task |= geometry.picture_grid(seen, recipe.patch_voxels[2], fineness)
        task.setdefault("keep_shape", is_open and bool(task["size"]))
        task.setdefault("trim", may_trim and bool(task["size"]))
        shape = task["size"] or geometry.typical_shape(facts) * task["scale"]
    else:
        asked, planned = len(task.get("patch") or task.get("spacing") or ()), geometry.slice_axis(facts)
        slices = task.setdefault("slice_axis", {3: None, 2: 2 if planned is None else planned}.get(asked, planned))
        task["trim"], limit = may_trim, recipe.patch_voxels[3 if slices is None else 2]
        if not task.get("spacing"):
            usual, task["spacing"] = (_spacing(task, seen, recipe, more, fineness) for more in (1, detail))
            limit *= min(detail, math.prod(usual) / math.prod(task["spacing"]))  # to keep the field of view
        voxel, extent = task["spacing"], geometry.typical_extent(seen, slices)
        if len(voxel) != len(extent):
            raise UserError(f"{source}: spacing must have {len(extent)} values.")
        shape = extent / voxel
    patch = task.setdefault("patch", geometry.patch(shape, voxel, limit))
    if len(patch) != len(shape):
        raise UserError(f"{source}: patch must have {len(shape)} sides.")
    strides, kernels = geometry.stages(patch, voxel, recipe.stem_voxels[len(shape)])
    task.setdefault("strides", strides)
    task.setdefault("kernels", kernels)
    return float(np.minimum(patch, shape).prod() / np.prod(shape))


def _spacing(task: Keys, facts: Sequence[Facts], recipe: Recipe, detail: float, fineness: float) -> list[float]:
    if (slices := task["slice_axis"]) is not None:
        pixels = recipe.patch_voxels[2] * fineness**2
        return geometry.spacing(facts, slices, pixels, geometry.LEAST_THICKNESS * fineness, refine=False)
    voxels = recipe.patch_voxels[3] * detail
    across = min(ACROSS * voxels ** (1 / 3) / 64, MOST_ACROSS)
    # The conv stem halves a large patch, which a finer grid than the scan's own makes up for.
    is_halved = bool(geometry.typical_shape(facts).prod() > recipe.stem_voxels[3])
    has_gaps = task.get("sparse_slices") or task.get("ignore")  # which make every structure seem thin
    return geometry.spacing(facts, None, voxels * fineness**3, across * fineness, refine=is_halved and not has_gaps)
