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
from monai_convformer.data.planning.intensity import least_contrast, plan_intensity
from monai_convformer.data.planning.recipes import RECIPES
from monai_convformer.data.planning.screening import stray_values
from monai_convformer.data.planning.view import plan_view
from monai_convformer.data.survey import Facts
from monai_convformer.data.task import Task
from monai_convformer.networks import PRESETS
from monai_convformer.utils.errors import UserError, refuse
from monai_convformer.utils.validation import checked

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
    detail = budget.detail if task["preset"] == "tiny" and "patch" not in task else 1
    seen_share = plan_view(task, facts, recipe, source, detail, fineness)

    dims, whole_image = len(task["patch"]), task["slice_axis"] is None and seen_share > 0.6
    safe = content.mirror_axes(facts, list(task["labels"]))
    seen = np.array([geometry.working_axes(case, task["slice_axis"]) for case in facts])  # stacks may lie any way
    mirrors = [axis for axis, stacks in enumerate(np.isin(seen, safe).T) if nearly_all(stacks)]
    varied = VARIED if dims == 3 and len(facts) < FEW_CASES and budget.outlasts_few_cases else {}
    gentle = {"intensity_jitter": 0.1} if task["soft_tissue"] else {}  # Hounsfield units are calibrated
    defaults: dict[str, Any] = {
        "least_contrast": least_contrast(facts) if task.get("scale") else 0,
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
