"""Scoring the masks of another tool as `evaluate` scores a model's."""

import logging
from pathlib import Path
from typing import Any

from monai_convformer.data.files import read_labels, read_scan
from monai_convformer.data.files.frame_links import linked_file
from monai_convformer.data.files.pixel_spacing import with_spacing
from monai_convformer.data.frame_cases import masks_by_frame
from monai_convformer.data.label_space import LabelSpace
from monai_convformer.data.layouts import Listing
from monai_convformer.data.layouts.walk import walk
from monai_convformer.data.outputs import written_by_us
from monai_convformer.data.parallel import map_cases
from monai_convformer.data.planning import Budget, plan
from monai_convformer.data.survey import survey
from monai_convformer.data.task import Task
from monai_convformer.options import PlanOptions, ScoreOptions
from monai_convformer.reports.evaluation import MASKS
from monai_convformer.trained.model import TrainedModel
from monai_convformer.utils.errors import UserError, refuse
from monai_convformer.utils.validation import checked
from monai_convformer.workflows.dataset import (
    as_scored,
    cases_to_score,
    layout_choices,
    list_dataset,
    typed_choices,
    unseen_cases,
)
from monai_convformer.workflows.infer.extras import EXTRAS, STRUCTURES
from monai_convformer.workflows.infer.scores import Scores, dataset_name

logger = logging.getLogger(__name__)


def score_masks(**typed: Any) -> None:
    """Score the folder `masks` against `dataset_dir`: its labelled test split or, without one, all of it.

    With a `model`, the cases and classes are those that its own evaluation has.
    """
    options = checked(ScoreOptions, typed, "--")
    if not options.masks.is_dir():
        raise UserError(f"--masks: {options.masks} is not a folder.")
    if options.masks.resolve().is_relative_to((options.output_dir / MASKS).resolve()):
        raise UserError(
            f"--output_dir: {options.output_dir} is for the evaluation that saved these masks. Give another."
        )
    if options.model and options.task:
        raise UserError("Give --model or --task, not both.")
    listing = list_dataset(options)
    refuse(listing.problems)
    if options.model:
        model = TrainedModel(options.model)
        names = {case["name"] for case in unseen_cases(listing, model, options.cache)}
        cases = [case for case in listing.cases if case.name in names]
    else:
        cases = list(cases_to_score(listing))
    masks = masks_by_frame(_candidates(options.masks, listing), options.masks, cases, listing, options.cache)
    task = model.task if options.model else _task_of(listing, options)
    scores, space = Scores(task, options), LabelSpace(task)

    def score(case: dict[str, Any]) -> None:
        scan = with_spacing(read_scan(case["image"]), options.pixel_spacing, task.pixel_spacing)
        theirs = space.truth(read_labels(masks[case["name"]], scan), every_slice=True)
        scores.add(case, scan, theirs, space.truth(read_labels(case["reference"], scan), listing.ignore))

    refuse(map_cases(score, [*map(as_scored, cases)], "Scoring")[1])
    folder, dataset = options.masks.resolve().name, dataset_name(options.dataset_dir)
    scores.write(f"Scores of {folder} on {dataset}", {"Masks": folder, "Dataset": dataset}, {"weights": []})


def _candidates(folder: Path, listing: Listing) -> list[Path]:
    """The files that can be predicted masks. A label must not stand in for one that is missing beside it."""
    files = walk(folder)
    extra_folders = {STRUCTURES, *(extra.folder for extra in EXTRAS.values())}
    extras = written_by_us(
        file for file in files if extra_folders & {*file.relative_to(folder).parts[:-1]} and "_seg." not in file.name
    )
    dataset = {linked_file(Path(path)).resolve() for case in listing.cases for path in (*case.images, *case.labels)}
    others = [file for file in files if file not in extras and file.resolve() not in dataset]
    if files and not others:
        raise UserError(f"--masks: {folder} holds only the dataset's own files. Give the folder of predictions.")
    return others


def _task_of(listing: Listing, options: ScoreOptions) -> Task:
    """The task that training would plan, for its classes. Unless they are declared, every case can add one."""
    typed = PlanOptions(task=options.task, device=options.device)
    choices = typed_choices(typed) if options.task else layout_choices(listing)
    declared = listing.label_names or "labels" in choices
    facts, problems = survey(cases_to_score(listing) if declared else listing.cases, options.cache)
    refuse(problems)
    defaults = {"name": "planned", "preset": "tiny", "validation_fraction": 0}
    return plan(defaults | choices, listing, list(facts.values()), str(options.task or "task"), Budget(typed.device))
