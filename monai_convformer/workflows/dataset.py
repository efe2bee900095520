"""From a dataset's folder to a task, a split, and every problem found on the way."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from monai_convformer.data.layouts import Case, Listing, find_dataset
from monai_convformer.data.parallel import map_cases
from monai_convformer.data.phantom import write_phantom
from monai_convformer.data.planning import choose_preset, describe, plan
from monai_convformer.data.splits import Split, split_cases, without_leaks
from monai_convformer.data.survey import Facts, survey
from monai_convformer.data.task import Task, read_choices
from monai_convformer.data.transforms import LoadScand, ToWorkingGridd, class_map
from monai_convformer.trained.locations import shipped_tasks
from monai_convformer.utils.errors import MOST_SHOWN, UserError, did_you_mean, refuse
from monai_convformer.workflows.options import Options, TrainOptions

logger = logging.getLogger(__name__)

TASK_OF_LAYOUT = {"mmwhs": "mmwhs", "mmwhs-mr": "mmwhs-mr", "isic": "isic2017", "busi": "ultrasound"}
VALIDATION_FRACTION = 0.15


@dataclass(frozen=True)
class Study:
    task: Task
    split: Split
    facts: dict[str, Facts]

    def __str__(self) -> str:
        counts = ", ".join(f"{len(cases)} {side}" for side, cases in self.split.sides().items())
        return f"  cases    {counts}\n{describe(self.task)}"


def list_dataset(options: Options) -> Listing:
    """The dataset in `dataset_dir` or, without one, the phantom."""
    if options.dataset_dir is None:
        logger.info("No --dataset_dir was given: using the built-in heart phantom.")
    listing = find_dataset(options.dataset_dir or write_phantom(options.cache / "phantom"))
    for note in listing.notes:
        logger.info(note)
    return listing


def as_data(case: Case, labels_key: str = "label") -> dict[str, Any]:
    return {"name": case.name, "image": case.images, labels_key: case.labels}


def typed_choices(options: TrainOptions) -> dict[str, Any]:
    """The task's keys that the user set, in a task file or as options."""
    typed = options.model_dump(include={"preset", "variant"}, exclude_none=True)
    if options.task is None:
        return typed
    shipped = shipped_tasks()
    if not options.task.is_file() and str(options.task) not in shipped:
        raise UserError(
            f"--task: {options.task} is neither a file nor one of {', '.join(shipped)}."
            f"{did_you_mean(str(options.task), shipped)}"
        )
    choices = read_choices(options.task if options.task.is_file() else shipped[str(options.task)])
    if "architecture" in choices and choices.get("preset") != typed.get("preset", choices.get("preset")):
        raise UserError(f"--preset: {options.task} already holds an architecture. Remove that key, or this option.")
    return choices | typed


def layout_choices(listing: Listing) -> dict[str, Any]:
    """The keys of the paper's task whose layout the dataset has, if there is one."""
    name = TASK_OF_LAYOUT.get(listing.layout)
    return read_choices(shipped_tasks()[name]) if name else {}


def study(
    options: TrainOptions, seed: int, fixed: Mapping[str, Any], every_problem: bool = False, base: Task | None = None
) -> Study:
    """Plan the task around the `fixed` keys and the network of `base`, the task of a model to fine-tune.

    Problems raise one error, which `every_problem` makes complete.
    """
    most = None if every_problem else MOST_SHOWN
    listing = list_dataset(options)
    problems = list(listing.problems)
    if not every_problem:
        refuse(problems)
    facts, unreadable = survey(listing.cases, options.cache)
    problems += unreadable
    cases = [case for case in listing.cases if case.name in facts]

    inherited = base.model_dump(include={"preset", "variant", "architecture"}) if base else {}
    choices = {**({} if options.task else layout_choices(listing)), **inherited, **fixed}
    preset = choose_preset(options.device, options.iterations, options.minutes) if options.dataset_dir else "tiny"
    choices = {"name": "planned", "preset": preset, "validation_fraction": VALIDATION_FRACTION, **choices}
    # Blank slices are alike in every patient, and say nothing about who is who.
    digests = {name: name if case.blank else case.pixels for name, case in facts.items()}
    try:
        split = split_cases(cases, seed, choices["validation_fraction"], options.fold, digests=digests)
        split, leaks = without_leaks(split, digests)
        for leak in leaks:
            logger.warning(leak)
        if not split.train:
            raise UserError(f"{listing.root}: holds no labelled case to train on.")
        if choices["validation_fraction"] and not split.val:
            logger.warning(
                "There is no validation, since all cases share a patient or an image. The last weights are kept."
            )
        known = [facts[case.name] for case in split.train + split.val]
        planner = partial(plan, listing=listing, facts=known, source=str(options.task or "task"))
        task = _plan_for_network(base, choices, planner) if base else planner(choices)
    except UserError as error:
        refuse([*problems, str(error)], most)
        raise

    if every_problem:
        load, resample = LoadScand(task), ToWorkingGridd(task)
        problems += map_cases(lambda case: resample(load(as_data(case, "reference")))["grid"], cases, "Checking")[1]
    else:
        problems += map_cases(lambda case: class_map(facts[case.name].labels(case.labels[0]), task), cases, "")[1]
    refuse(problems, most)
    return Study(task, split, facts)


def _plan_for_network(base: Task, choices: dict[str, Any], planner: Callable[[dict[str, Any]], Task]) -> Task:
    """The weights fix the network's dimensions, strides and kernels. The grid and the patch follow the new data."""
    if (choices["preset"], choices["variant"]) != (base.preset, base.variant):
        raise UserError(f"--finetune: the model is {base.preset} ({base.variant}). Leave the preset and variant to it.")
    task = planner(choices)
    if task.spatial_dims != base.spatial_dims:
        if task.image_dims == 2 or choices.keys() & {"patch", "spacing", "slice_axis"}:
            raise UserError(
                f"--finetune: the model's network is {base.spatial_dims}D, and this task needs {task.spatial_dims}D."
            )
        choices = choices | {"slice_axis": 2 if base.spatial_dims == 2 else None}
    return planner(base.model_dump(include={"strides", "kernels"}) | choices)
