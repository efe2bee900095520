"""From a dataset's folder to a task, a split, the cases to score, and every problem found on the way."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from monai_convformer.data.frame_cases import with_frames_as_cases
from monai_convformer.data.label_space import LabelSpace
from monai_convformer.data.layouts import Case, Listing, find_dataset
from monai_convformer.data.layouts.guess import with_saved_guess
from monai_convformer.data.layouts.records import Fold
from monai_convformer.data.parallel import map_cases
from monai_convformer.data.phantom import write_phantom
from monai_convformer.data.planning import Budget, describe, fine_enough, label_conflicts, own_grid, plan, screening
from monai_convformer.data.planning.budget import FEW_CASES
from monai_convformer.data.planning.meaning import as_structures, label_meaning
from monai_convformer.data.splits import FOLDS, Split, divided_scans, recorded_split, split_cases, without_leaks
from monai_convformer.data.survey import Facts, survey
from monai_convformer.data.task import Task, read_choices
from monai_convformer.data.ties import Ties
from monai_convformer.data.transforms import LoadScand, ToWorkingGridd
from monai_convformer.options import DatasetOptions, EvaluateOptions, PlanOptions
from monai_convformer.trained.locations import shipped_tasks
from monai_convformer.trained.model import TrainedModel
from monai_convformer.utils.distributed import from_first_rank
from monai_convformer.utils.errors import MOST_SHOWN, UserError, did_you_mean, refuse
from monai_convformer.workflows.encoder import plan_encoder

logger = logging.getLogger(__name__)

TASK_OF_LAYOUT = {"mmwhs": "mmwhs", "mmwhs-mr": "mmwhs-mr", "isic": "isic2017", "busi": "ultrasound"}
PHANTOM_MINUTES = 1.5
VALIDATION_FRACTION = 0.15


@dataclass(frozen=True)
class Study:
    task: Task
    split: Split
    facts: dict[str, Facts]
    ties: Ties
    grid: str = ""  # what the planned grid does to the data's own

    def __str__(self) -> str:
        counts = ", ".join(f"{len(cases)} {side}" for side, cases in self.split.sides().items())
        groups = self.ties.describe(sorted(self.split.train + self.split.val, key=lambda case: case.name))
        grid = f"\n  grid     {self.grid}" * bool(self.grid)
        return f"  cases    {counts}\n  groups   {groups}{grid}\n{describe(self.task)}"


def list_dataset(options: DatasetOptions) -> Listing:
    """The dataset in `dataset_dir` or, without one, the phantom."""
    if options.dataset_dir is None:
        logger.info("No --dataset_dir was given: using the built-in heart phantom.")
    listing = find_dataset(options.dataset_dir or write_phantom(options.cache / "phantom"))
    listing = with_frames_as_cases(listing, options.cache)
    for note in listing.notes:
        logger.info(note)
    return with_saved_guess(listing, options.cache)


def as_data(case: Case, labels_key: str = "label") -> dict[str, Any]:
    return {"name": case.name, "image": case.images, labels_key: case.labels}


def typed_choices(options: PlanOptions) -> dict[str, Any]:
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


def fold_numbers(listing: Listing, folds: int | None = None) -> list[int]:
    """What `--fold` may be: the dataset's own folds or, without any, those of so many that are drawn."""
    given = listing.folds
    refuse(given.problems)
    if given.by_number and folds not in (None, len(given.by_number)):
        raise UserError(f"{given.source}: gives {len(given.by_number)} folds, which are kept, and not {folds}.")
    return list(given.by_number or range(FOLDS if folds is None else folds))


def study(
    options: PlanOptions,
    seed: int,
    fixed: Mapping[str, Any],
    every_problem: bool = False,
    base: TrainedModel | None = None,
    folds: int | None = None,
) -> Study:
    """Plan the task around the `fixed` keys and the network of `base`, a model to fine-tune.

    `options.fold` is one of `fold_numbers(listing, folds)`. Problems raise one error, which `every_problem` makes
    complete.
    """
    most, folds = None if every_problem else MOST_SHOWN, folds or options.folds
    listing = list_dataset(options)
    problems = [*listing.problems, *(listing.folds.problems if every_problem or options.fold is not None else ())]
    if not every_problem:
        refuse(problems)
    inherited = base.task.model_dump(include={"preset", "variant", "architecture"}) if base else {}
    choices = {**({} if options.task else layout_choices(listing)), **inherited, **fixed}
    budget = budget_of(options, choices.get("iterations"))
    preset, fraction = budget.preset if options.dataset_dir else "tiny", _validation_fraction(listing, budget)
    choices = {"name": "planned", "preset": preset, "validation_fraction": fraction, **choices}

    facts, unreadable = survey(listing.cases, options.cache, choices.get("outlines") == "fill")
    cases = [case for case in listing.cases if case.name in facts]
    keys = label_meaning(choices, listing, [*facts.values()])
    choices |= {key: keys[key] for key in ("ignore", "numbered", "sparse_slices")}
    surveyed, ties = [(case, as_structures(facts[case.name], keys)) for case in cases], Ties.of(cases, facts)
    inverted = screening.inverted_masks(surveyed, choices)
    problems += [*unreadable, *inverted, *screening.outline_masks(surveyed, choices)]
    try:
        learned = base.learned(cases, facts) if base else set()
        fold = _chosen_fold(listing, options.fold, folds)
        split = split_cases(cases, seed, choices["validation_fraction"], fold, folds or FOLDS, ties, learned)
        problems += divided_scans(split, ties)
        split, leaks = without_leaks(split, ties)
        for leak in leaks:
            logger.warning(leak)
        if not split.train:
            raise UserError(f"{listing.root}: holds no labelled case to train on.")
        if choices["validation_fraction"] and not split.val:
            why = "the model has learned the cases" if learned else "all cases share a patient, a scan or an image"
            logger.warning(f"There is no validation, since {why}. The last weights are kept.")
        known = [facts[case.name] for case in split.train + split.val]
        task = (planned := partial(_planned, options, choices, listing, known, budget, base))(1)
    except UserError as error:
        refuse(problems if inverted else [*problems, str(error)], most)  # they mislead the planner
        raise

    odd = screening.odd_cases(surveyed, task)
    problems += odd.values()
    cases = [case for case in cases if case.name not in odd]
    if every_problem:
        load, resample = LoadScand(task), ToWorkingGridd(task)
        _, failed = map_cases(lambda case: resample(load(as_data(case, "reference")))["grid"], cases, "Checking")
    else:
        space = LabelSpace(task)
        _, failed = map_cases(lambda case: space.truth(facts[case.name].labels(Path(case.labels[0]))).known, cases, "")
    refuse([*problems, *failed], most)
    task, ceiling = fine_enough(planned, split.train)
    grid = f"the data's own is {own_grid(task, known)}; on the one below, the true labels would score {ceiling}"
    return Study(task, split, facts, ties, grid)


def budget_of(options: PlanOptions, task_steps: int | None) -> Budget:
    """The options' or, without one, the phantom's or the task's."""
    if options.iterations or options.minutes:
        return Budget(options.device, options.iterations, options.minutes)
    return Budget(options.device, task_steps) if options.dataset_dir else Budget(options.device, None, PHANTOM_MINUTES)


def _validation_fraction(listing: Listing, budget: Budget) -> float:
    """A long run on few cases needs them all. A test split can still score it."""
    sides = [case.split for case in listing.cases]
    is_few = "test" in sides and len(sides) - sides.count("test") < FEW_CASES
    return 0.0 if is_few and budget.outlasts_few_cases else VALIDATION_FRACTION


def _planned(
    options: PlanOptions,
    choices: dict[str, Any],
    listing: Listing,
    facts: Sequence[Facts],
    budget: Budget,
    base: TrainedModel | None,
    fineness: float,
) -> Task:
    source = str(options.task or "task")
    planner = partial(plan, listing=listing, facts=facts, source=source, budget=budget, fineness=fineness)
    task = _plan_for_network(base.task, choices, planner) if base else planner(choices)
    return plan_encoder(task, choices, options, is_finetuned=base is not None)


def resumed_study(options: DatasetOptions, task: Task, names: Mapping[str, Collection[str]]) -> Study:
    """A run's own task and split, which it keeps whatever would be drawn or refused today."""
    listing = list_dataset(options)
    if not {name for side in names.values() for name in side} <= {case.name for case in listing.cases}:
        refuse(listing.problems)
    facts, unreadable = survey(listing.cases, options.cache, task.outlines == "fill")
    refuse(unreadable)
    return Study(task, recorded_split(listing.cases, names), facts, Ties.of(listing.cases, facts))


def _chosen_fold(listing: Listing, fold: int | None, folds: int | None) -> int | Fold | None:
    given = listing.folds
    if folds and fold is None:
        raise UserError("--folds needs the --fold to validate on. `convformer crossval` trains them all.")
    if fold is None or not given.source:
        if given.by_number:
            logger.info(f"{given.source} gives {len(given.by_number)} folds. --fold validates on one of them.")
        return fold
    if fold not in (numbers := fold_numbers(listing, folds)):
        raise UserError(f"--fold {fold}: the folds of {given.source} are {', '.join(map(str, numbers))}.")
    chosen = given.by_number[fold]
    unused = sum(case.split != "test" for case in listing.cases) - len(chosen.train | chosen.val)
    logger.info(f"Validating on fold {fold} of {given.source}{f', which leaves out {unused} cases' * bool(unused)}.")
    return chosen


def _plan_for_network(base: Task, choices: dict[str, Any], planner: Callable[[dict[str, Any]], Task]) -> Task:
    """The weights fix the network's dimensions, strides and kernels. The grid and the patch follow the new data."""
    if (choices["preset"], choices["variant"]) != (base.preset, base.variant):
        raise UserError(f"--finetune: the model is {base.preset} ({base.variant}). Leave the preset and variant to it.")
    task = planner(choices)
    if "pretrained" in choices and task.pretrained != base.pretrained:
        raise UserError("--finetune: the task's pretrained is not the model's. Leave that key out.")
    if task.spatial_dims != base.spatial_dims:
        if task.image_dims == 2 or choices.keys() & {"patch", "spacing", "slice_axis"}:
            raise UserError(
                f"--finetune: the model's network is {base.spatial_dims}D, and this task needs {task.spatial_dims}D."
            )
        choices = choices | {"slice_axis": 2 if base.spatial_dims == 2 else None}
    return planner(base.model_dump(include={"strides", "kernels"}) | choices | {"pretrained": base.pretrained})


def held_out_cases(options: EvaluateOptions, model: TrainedModel) -> list[dict[str, Any]]:
    """The labelled test split or, without one, the whole dataset; either way less what the model was trained on."""
    if options.dataset_dir is None and not model.record.phantom:
        raise UserError("Give --dataset_dir: the labelled dataset to score.")
    cases = from_first_rank(lambda: unseen_cases(list_dataset(options), model, options.cache))
    return [case | {"pixel_spacing": options.pixel_spacing} for case in cases]


def unseen_cases(listing: Listing, model: TrainedModel, cache: Path) -> list[dict[str, Any]]:
    refuse([*listing.problems, *label_conflicts(model.task.labels, listing)])
    cases = cases_to_score(listing)
    facts, problems = survey(cases, cache)
    refuse(problems)
    keys = model.task.model_dump() | {"ignore": (*model.task.ignore, *listing.ignore)}
    refuse(screening.inverted_masks([(case, as_structures(facts[case.name], keys)) for case in cases], keys))
    learned, watched = model.learned(cases, facts), model.choosers
    unseen = [case for case in cases if case.name not in learned]
    if not unseen:
        raise UserError(f"{listing.root}: the model was trained on all of these cases or patients. None can be scored.")
    logger.info(f"Scoring {len(unseen)} cases, and leaving out {len(learned)} whose image or patient was learned.")
    return [
        as_scored(case) | {"ignore": listing.ignore, "validated": facts[case.name].pixels in watched} for case in unseen
    ]


def cases_to_score(listing: Listing) -> Sequence[Case]:
    return [case for case in listing.cases if case.split == "test"] or listing.cases


def as_scored(case: Case) -> dict[str, Any]:
    return as_data(case, "reference") | {"patient": case.group}
