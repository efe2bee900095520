"""A cross-validation's folder: its folds, their one plan, and the settings that it goes on with."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from monai_convformer.data.layouts import Case, Listing
from monai_convformer.data.splits import Split, split_cases
from monai_convformer.data.task import Task
from monai_convformer.options import CrossvalOptions, ScoringOptions, TrainOptions
from monai_convformer.trained.locations import RECORD
from monai_convformer.trained.members import list_members
from monai_convformer.trained.model import TrainedModel
from monai_convformer.trained.record import alias, is_finished
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import check_format, digest, read_json, to_json, write_json
from monai_convformer.utils.validation import Checked, checked
from monai_convformer.workflows.dataset import Study, fold_numbers, list_dataset, study, typed_choices
from monai_convformer.workflows.encoder import with_encoder_at_hand

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SETUP = Path("configs/setup.json")
EVALUATION, LOGS = "evaluation", "logs"
SCORING = (*ScoringOptions.model_fields, "amp", "mirror")
FREE = {  # options that may change when a cross-validation goes on
    *SCORING,
    *("resume", "fold", "compile", "checkpointing", "cache_gb", "num_workers", "val_interval", "checkpoint_minutes"),
}
PLANNED, REPEATED = ("task", "preset", "variant"), ("iterations", "minutes", "seed", "folds")
KEPT = (*PLANNED, *REPEATED, "pretrained")  # by --resume
BY_CONTENT = ("task", "finetune", "pretrained")  # whose settings are not the words that were typed


class Setup(Checked):
    """What all folds share. Like a run's record, it holds no path."""

    format_version: Literal[1] = 1
    settings: dict[str, Any]  # the options that were given, other than the `FREE` ones
    data: str  # a digest of the images, the labels and each fold's cases
    task: Task


class CrossValidation:
    """Plans the folds in `output_dir`, or makes sure that they are those that were begun there."""

    def __init__(self, options: CrossvalOptions) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("Run crossval without torchrun: it starts a process for each GPU by itself.")
        self.options, self.folder = options, options.output_dir
        self.base = TrainedModel(options.finetune) if options.finetune else None
        listing, before = list_dataset(options), self._begun()
        settings = self._settings(listing, before)
        self.runs = {number: self.folder / f"fold{number}" for number in fold_numbers(listing, settings["folds"])}
        if options.fold not in (None, *self.runs):
            raise UserError(f"--fold {options.fold}: the folds are {', '.join(map(str, self.runs))}.")

        # Keeping the best weights would let a fold's own held-out cases choose them.
        fixed = before.task.model_dump() if before else typed_choices(options) | {"keep": "last"}
        fixed = {"pretrained": None} | fixed if options.baseline else fixed
        seed, first = settings.get("seed", 0), options.model_copy(update={"fold": min(self.runs)})
        found = study(first, seed, fixed, base=self.base, folds=len(self.runs))
        if before and found.task.pretrained != before.task.pretrained:
            raise self._started_with("another --pretrained")
        if not (before or self.base):  # so that all folds have the encoder, or none does
            found = replace(found, task=with_encoder_at_hand(found.task, fixed, options))
        self.cases, self.facts, self.source = listing.cases, found.facts, listing.folds.source
        splits = self._splits(listing, found, seed)
        self.setup = before or Setup(settings=settings, data=_data_digest(found, splits), task=found.task)
        if self.setup.data != _data_digest(found, splits):
            raise self._started_with(f"other data or folds than {listing.root} now holds")
        if not any(self._unbiased(case) for split in splits for case in split.val):
            raise UserError(f"--finetune: {options.finetune} has learned these cases, or was chosen by them.")
        if not before:
            write_json(self.folder / SETUP, self.setup.model_dump(mode="json"))
            list_members(self.folder, [run.name for run in self.runs.values()])

    def unfinished(self) -> list[int]:
        return [number for number, run in self.runs.items() if not is_finished(run)]

    def train_options(self, number: int, task_file: Path) -> dict[str, Any]:
        """Those of `train` for one fold, other than the device."""
        passed = {*self.options.changed} & TrainOptions.model_fields.keys() - {*PLANNED}
        given = {name: getattr(self.options, name) for name in sorted(passed)}
        repeated = {name: value for name, value in self.setup.settings.items() if name in REPEATED}
        return given | repeated | {"task": task_file, "fold": number, "output_dir": self.runs[number], "resume": True}

    def held_out(self) -> dict[int, list[Case]]:
        """The cases that each fold scores. What its run recorded decides, and no case is scored twice."""
        shares: dict[int, list[Case]] = {}
        for number, run in self.runs.items():
            model, taken = TrainedModel(run), {case.name for share in shares.values() for case in share}
            val = model.record.aliases["val"]
            names = {name for name, facts in self.facts.items() if alias(name, facts.pixels) in val}
            names -= model.learned(self.cases, self.facts) | taken
            shares[number] = [case for case in self.cases if case.name in names and self._unbiased(case)]
        return shares

    def _begun(self) -> Setup | None:
        """A mistake that kept every fold from starting binds the next try to nothing."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"--output_dir: {self.folder} is a file, not a folder.")
        if not (path := self.folder / SETUP).is_file():
            ours = [*(self.folder / name for name in (SETUP.parent, EVALUATION, LOGS)), *self.folder.glob("fold[0-9]*")]
            if taken := sorted(one.name for one in ours if one.is_file() or any(one.glob("[!.]*"))):
                raise UserError(f"{self.folder} already holds {', '.join(taken)}. Use a new --output_dir.")
        if not any(self.folder.glob(f"fold[0-9]*/{RECORD.as_posix()}")):
            return None
        if isinstance(content := read_json(path), dict):
            check_format(content.get("format_version"), FORMAT_VERSION, path)
        return checked(Setup, content, f"{path}: ")

    def _settings(self, listing: Listing, before: Setup | None) -> dict[str, Any]:
        """An option that is left out is at its default or, with --resume, as it was."""
        options = self.options
        if options.iterations and options.minutes:
            raise UserError("Give --iterations or --minutes, not both.")
        now = {name: getattr(options, name) for name in options.changed if name not in FREE}
        now = {name: value.name if isinstance(value, Path) else value for name, value in now.items()}
        if options.task:
            choices = typed_choices(options.model_copy(update={"preset": None, "variant": None}))
            now["task"] = digest(to_json(to_jsonable_python(choices)))
        if self.base:
            now["finetune"] = self.base.digest
        if before and options.resume:
            now = {name: value for name, value in before.settings.items() if name in KEPT} | now
        now = {"seed": 0} | now | {"folds": len(fold_numbers(listing, now.get("folds")))}
        if before:
            self._refuse_changed(before.settings, now)
        return now

    def _refuse_changed(self, then: dict[str, Any], now: dict[str, Any]) -> None:
        for name in sorted(then | now):
            if then.get(name) != now.get(name):
                shown = f"another --{name}" if name in BY_CONTENT else f"--{name} {then.get(name)}"
                raise self._started_with(shown if name in then else f"no --{name}")

    def _splits(self, listing: Listing, found: Study, seed: int) -> list[Split]:
        learned = self.base.learned(self.cases, self.facts) if self.base else set()
        folds = [listing.folds.by_number.get(number, number) for number in self.runs]
        return [split_cases(self.cases, seed, 0, fold, len(folds), found.ties, learned) for fold in folds]

    def _unbiased(self, case: Case) -> bool:
        """Whether the case had no say in the weights that the folds started from."""
        return not self.base or self.facts[case.name].pixels not in self.base.choosers

    def _started_with(self, what: str) -> UserError:
        return UserError(f"{self.folder} was started with {what}. Repeat that to go on, or use a new --output_dir.")


def _data_digest(found: Study, splits: list[Split]) -> str:
    contents = (f"{name}{case.pixels}{case.masks}{case.spacing}" for name, case in sorted(found.facts.items()))
    return digest(*contents, *(str(split.names()) for split in splits))
