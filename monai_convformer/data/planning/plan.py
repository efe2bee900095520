"""Filling in every key that a task file leaves open."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from monai_convformer.data.channels import usual_channel_names
from monai_convformer.data.layouts import Listing
from monai_convformer.data.planning import content, geometry, meaning
from monai_convformer.data.planning.budget import FEW_CASES, Budget
from monai_convformer.data.planning.content import most, nearly_all
from monai_convformer.data.planning.intensity import plan_intensity
from monai_convformer.data.planning.recipes import RECIPES, Recipe
from monai_convformer.data.planning.screening import stray_values
from monai_convformer.data.survey import Facts
from monai_convformer.data.task import Task
from monai_convformer.networks import PRESETS
from monai_convformer.utils.errors import UserError, refuse
from monai_convformer.utils.validation import checked

ACROSS = 4.0, 6.0  # voxels across the thinnest class of a volume: with a patch of 64^3, and at most
VARIED = {"rotation": 30, "zoom": 0.25, "warp": 0.15}  # for volumes that a run would otherwise learn by heart


def plan(
    choices: Mapping[str, Any],
    listing: Listing,
    facts: Sequence[Facts],
    source: str,
    budget: Budget,
    fineness: float = 1.0,
) -> Task:
    """Complete `choices`, which come from `source` and hold the preset, from the facts of the training cases.

    `fineness` asks for a grid that is so many times finer along each axis.
    """
    _refuse_stale_architecture(choices, source)
    task = meaning.label_meaning(choices, listing, facts)
    if task["numbered"] and listing.label_names:
        task.setdefault("labels", content.label_values(facts, listing.label_names))
    facts = [meaning.as_structures(case, task) for case in facts]
    recipe = RECIPES[task["preset"]]
    image_dims = task.setdefault("image_dims", most([len(case.shape) for case in facts]))
    facts = [case for case in facts if len(case.shape) == image_dims]
    if not facts:
        raise UserError(f"{listing.root}: holds no {image_dims}D images, which {source} asks for.")
    if not any(case.structures for case in facts):
        raise UserError(f"{listing.root}: every training mask is empty, so there is nothing to learn.")

    task.setdefault("channels", most([case.channels for case in facts]))
    names = usual_channel_names([case.images for case in listing.cases])
    task.setdefault("channel_names", names if len(names) == task["channels"] else ())
    task.setdefault("oriented", image_dims == 3 and nearly_all([case.oriented for case in facts]))
    plan_intensity(task, facts, listing)
    declared = {*task.get("labels", {}).values(), *listing.label_names}
    aliases = task.get("label_aliases", {})
    strays = stray_values(facts) - declared - {*aliases.values()}
    if any(case.structures for case in content.without_values(facts, {*strays, *aliases})):
        facts = content.without_values(facts, {*strays, *aliases})
    if "labels" not in task:
        task["labels"] = listing.named(content.label_values(facts, listing.label_names))
        if content.spelled_two_ways(facts) and [*task["labels"].values()] == [0, 255]:
            task["label_aliases"] = {1: 255} | aliases
    refuse(content.label_conflicts(task["labels"], listing))
    meaning.plan_overlaps(task, facts, listing, may_add="labels" not in choices)
    facts = content.without_lone_classes(facts)
    detail = budget.detail if task["preset"] == "tiny" else 1
    seen_share = _plan_geometry(task, facts, recipe, source, detail, fineness)

    dims, whole_image = len(task["patch"]), task["slice_axis"] is None and seen_share > 0.6
    safe = content.mirror_axes(facts, list(task["labels"]))
    seen = np.array([geometry.working_axes(case, task["slice_axis"]) for case in facts])  # stacks may lie any way
    mirrors = [axis for axis, stacks in enumerate(np.isin(seen, safe).T) if nearly_all(stacks)]
    varied = VARIED if dims == 3 and len(facts) < FEW_CASES and budget.outlasts_few_cases else {}
    gentle = {"intensity_jitter": 0.1} if task["soft_tissue"] else {}  # Hounsfield units are calibrated
    defaults = {
        "label_aliases": {},
        "variant": "full",
        "architecture": PRESETS[task["preset"]],
        "batch_size": recipe.batch_size[dims],
        "foreground_share": 0.0 if whole_image else 0.75 if dims == 3 and seen_share < 1 / 8 else 0.5,
        "mirror_axes": mirrors,
        "rotation": 180 if dims == 2 and len(task.get("mirror_axes", mirrors)) == 2 else 20,
        "zoom": 0.35 if dims == 2 else 0.15,
        "warp": 0.08 if dims == 2 else 0.0,
        "batch_dice": not (whole_image or geometry.has_dwarfed_pieces(facts)),
        "iterations": recipe.iterations[dims],
        # Without a test split, the validation cases are the ones to be scored, so they must choose nothing.
        "keep": "best" if any(case.split == "test" for case in listing.cases) else "last",
    }
    return checked(Task, defaults | recipe.training | varied | gentle | task, f"{source}: ")


def _refuse_stale_architecture(choices: Mapping[str, Any], source: str) -> None:
    """Editing `preset` alone in a saved task would train the old network under the new name."""
    for name, size in PRESETS.items():
        if choices.get("architecture") == asdict(size) and name != choices["preset"]:
            raise UserError(
                f"{source}: the preset is {choices['preset']}, but architecture is that of {name}. "
                f"Remove architecture, or set the preset to {name}."
            )


def _plan_geometry(
    task: dict[str, Any], facts: Sequence[Facts], recipe: Recipe, source: str, detail: float, fineness: float
) -> float:
    """Set the grid, the patch and the stages, and return the share of a typical image that a patch shows."""
    is_open = not any(task.get(key) for key in ("size", "scale", "spacing"))
    trimmed = [case.model_copy(update={"shape": case.trimmed or case.shape}) for case in facts]
    is_idle = is_open and geometry.has_idle_margins(facts)
    if task["image_dims"] == 2:
        slices = task.setdefault("slice_axis", None)
        task.setdefault("spacing", None)
        voxel = [1.0, 1.0]
        task.setdefault("size", None)
        if is_open:
            task |= geometry.picture_grid(
                trimmed if task.get("trim", is_idle) else facts, recipe.patch_voxels[2], fineness
            )
        task.setdefault("keep_shape", is_open and bool(task["size"]))
        task.setdefault("trim", is_idle and bool(task["size"]))
        limit: float = recipe.patch_voxels[2]
        shape = task["size"] or geometry.typical_shape(facts) * task["scale"]
    else:
        asked, planned = len(task.get("patch") or task.get("spacing") or ()), geometry.slice_axis(facts)
        slices = task.setdefault("slice_axis", {3: None, 2: 2 if planned is None else planned}.get(asked, planned))
        task.setdefault("size", None)
        facts = trimmed if task.setdefault("trim", is_idle) else facts
        limit = recipe.patch_voxels[3 if slices is None else 2]
        if not task.get("spacing"):
            usual = _spacing(task, facts, recipe, 1, fineness)
            task["spacing"] = _spacing(task, facts, recipe, detail, fineness)
            limit *= min(detail, np.prod(usual) / np.prod(task["spacing"]))  # to keep the field of view
        voxel = task["spacing"]
        extent = geometry.typical_extent(facts, slices)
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


def _spacing(
    task: dict[str, Any], facts: Sequence[Facts], recipe: Recipe, detail: float, fineness: float
) -> list[float]:
    if (slices := task["slice_axis"]) is not None:
        return geometry.spacing(
            facts, slices, recipe.patch_voxels[2] * fineness**2, geometry.LEAST_THICKNESS * fineness, False
        )
    voxels = recipe.patch_voxels[3] * detail
    across = min(ACROSS[0] * voxels ** (1 / 3) / 64, ACROSS[1])
    # The conv stem halves a large patch, which a finer grid than the scan's own makes up for.
    is_halved = bool(geometry.typical_shape(facts).prod() > recipe.stem_voxels[3])
    has_gaps = task.get("sparse_slices") or task.get("ignore")  # which make every structure seem thin
    return geometry.spacing(facts, None, voxels * fineness**3, across * fineness, is_halved and not has_gaps)


def own_grid(task: Task, facts: Sequence[Facts]) -> str:
    """That of a typical case."""
    if task.spacing:
        return f"{_by(geometry.typical_spacing(facts, task.slice_axis).round(2).tolist())} mm"
    return f"{_by(geometry.typical_shape(facts).round().tolist())} pixels"


def _by(values: Sequence[float]) -> str:
    return " x ".join(f"{value:g}" for value in values)


def describe(task: Task) -> str:
    """The plan in a few lines."""
    if task.scale:
        grid = "at their own size" if task.scale == 1 else f"at {task.scale:g} times their size"
    else:
        resized = f"{'fitted into' if task.keep_shape else 'resized to'} {_by(task.size or ())}"
        grid = f"at {_by(task.spacing)} mm" if task.spacing else resized
    grid += ", without flat margins" * task.trim
    slices = "" if task.slice_axis is None else ", slice by slice"
    window = " from {:g} to {:g} HU".format(*task.window) if task.window else ""
    window += " with soft tissue stretched" * (task.soft_tissue and bool(task.window))
    rules = "+".join(task.channel_intensity) or task.intensity
    regions = (f"{name} = {'+'.join(map(str, values))}" for name, values in task.regions.items() if len(values) > 1)
    notes = [
        ", from filled outlines" * (task.outlines == "fill"),
        ", whatever number each object has" * task.numbered,
        f"; as structures, {', '.join(regions)}" * bool(task.regions),
        f"; {', '.join(map(str, task.ignore))} marks unlabelled voxels" * bool(task.ignore),
        "; slices between the drawn ones are unlabelled" * task.sparse_slices,
        "; what was not drawn does not count" * task.partial,
    ]
    return "\n".join(
        [
            f"  images   {task.image_dims}D {rules}{window}, {task.channels} channel(s), {grid}{slices}",
            f"  labels   {', '.join(f'{name} = {value}' for name, value in task.labels.items())}{''.join(notes)}",
            f"  network  {task.spatial_dims}D {task.preset} ({task.variant}), patch {_by(task.patch)}, "
            f"strides {' '.join(''.join(map(str, stage)) for stage in task.strides)}",
            *([f"  encoder  {task.pretrained}, trained at {task.pretrained_rate:g}"] if task.pretrained else []),
            f"  training batch {task.batch_size}, {task.optimizer} at {task.learning_rate:g}, "
            f"mirror axes {list(task.mirror_axes)}, rotation {task.rotation:g} degrees",
        ]
    )
