"""A round of fine-tuning on the cases that MONAI Label hands to a bundle."""

import logging
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from monai_convformer.data.layouts import Case
from monai_convformer.data.layouts.patients import with_patients
from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.learned import Learned
from monai_convformer.data.parallel import map_cases
from monai_convformer.data.scope import Scope
from monai_convformer.data.splits import Split, recorded_split
from monai_convformer.data.survey import survey
from monai_convformer.data.task import Task
from monai_convformer.data.ties import Ties
from monai_convformer.data.viewer_labels import as_dataset_mask, saved_segments
from monai_convformer.options import TrainOptions
from monai_convformer.trained.locations import CHECKPOINT, OWN_BUNDLE, RECORD, WEIGHTS, shipped_models
from monai_convformer.trained.model import TrainedModel
from monai_convformer.trained.record import Record, read_record
from monai_convformer.trained.weights import load_weights
from monai_convformer.trained.write import copy_bundle, write_progress
from monai_convformer.training.part_way import PartWay
from monai_convformer.utils.distributed import from_first_rank
from monai_convformer.utils.errors import UserError, refuse
from monai_convformer.utils.storage import atomic_write
from monai_convformer.workflows.config import Config
from monai_convformer.workflows.dataset import Study
from monai_convformer.workflows.infer.evaluator import CaseEvaluator
from monai_convformer.workflows.train.judge import Judge
from monai_convformer.workflows.train.round_status import ROUNDS, own_dice, round_numbers
from monai_convformer.workflows.train.run import Run
from monai_convformer.workflows.train.verdict import TOO_FEW, choose_judges

logger = logging.getLogger(__name__)

LEARNING_RATE_SHARE = 0.1  # of the task's, so that a few new cases do not wipe out what the model knew
MOST_IN_BATCH = 4
CASES_PER_STEP = 8  # of an epoch: more steps on a few cases gained nothing
CASES_FOR_HALF = 8  # with so many to learn from, the model goes half of the way to the trained weights
FOR_NEW_RUNS = (
    *("dataset_dir", "output_dir", "fold", "finetune", "resume"),
    *("task", "preset", "variant", "baseline", "pretrained"),
)

Handed = Sequence[Mapping[str, Path]]


class Round(Run):
    """An ordinary run in the bundle's `rounds/N`, with its task. If no worse, its model becomes the bundle's."""

    def __init__(
        self,
        options: TrainOptions,
        config: Config,
        bundle_root: Path,
        train: Handed,
        val: Handed,
        epochs: int,
        weights: Path | None,
    ) -> None:
        self.base = TrainedModel(None, bundle_root)
        self.handed, self.epochs, self.weights = (train, val), epochs, Path(weights or self.base.weights)
        origin = self.weights.parent.parent  # may be a round that was not served, of which the bundle knows nothing
        self.learned = self.base.record.met | (read_record(origin).met if (origin / RECORD).is_file() else Learned())
        super().__init__(options, config)

    @property
    def plan(self) -> Task:
        """The task as this round trains on it."""
        task = self.base.task
        rates = {key: LEARNING_RATE_SHARE * getattr(task, key) for key in ("learning_rate", "pretrained_rate")}
        return task.model_copy(update=rates | {"weight_decay": 0, "batch_size": min(MOST_IN_BATCH, task.batch_size)})

    def initial(self, network: nn.Module) -> nn.Module:
        load_weights(network, self.weights)
        return network.to(self.options.device)

    def average(self, network: nn.Module) -> PartWay:
        count = len(self.split.train)
        return PartWay(network, self.task.average, count / (count + CASES_FOR_HALF))

    def judge(self, evaluator: CaseEvaluator) -> Judge:
        """The model must be as good as the one that it starts from, and as the one that is served."""
        return Judge(self.folder, self.epochs, [*{self.weights.resolve(), self.base.weights.resolve()}], evaluator)

    def publish(self, judge: Judge) -> None:
        from_first_rank(lambda: self._publish(judge))

    def _publish(self, judge: Judge) -> None:
        outcome = judge.decide(own_dice(self.base.folder))
        (self.folder / CHECKPOINT).unlink()  # several times the model's size, and a round is never resumed
        if outcome.is_served:
            self._replace_model()
            decision = f"Round {self.folder.name} is now served: {outcome.reason}."
        else:
            decision = f"Round {self.folder.name} is not served, and the model stays as it was: {outcome.reason}."
        judge.conclude(outcome, decision)
        logger.info(f"{decision} Every round's model is in {self.folder.parent}.")

    def _replace_model(self) -> None:
        bundle, first = self.base.folder, self.base.folder / ROUNDS / "0"
        if not (first / WEIGHTS).is_file():
            copy_bundle(bundle, first)
        write_progress(bundle, self.task, read_record(self.folder))  # first, so that no case is learned unrecorded
        with atomic_write(bundle / WEIGHTS) as partial:
            shutil.copyfile(self.folder / WEIGHTS, partial)

    def _start(self) -> tuple[Path, Task, Split, Record, bool]:
        options, base, shipped = self.options, self.base, shipped_models().values()
        if typed := [name for name in options.changed if name in FOR_NEW_RUNS]:
            raise UserError(f"--{typed[0]} is for a new run. A list in train#dataset#data fine-tunes {base.folder}.")
        if shipped and any(base.folder.samefile(own) for own in (OWN_BUNDLE, *shipped)):
            raise UserError(f"{base.folder} is a shipped model. Fine-tune a copy, as scripts/monailabel.sh does.")
        if not isinstance(self.epochs, int) or self.epochs < 1:
            raise UserError(f"max_epochs must be a whole number from 1 upwards, not {self.epochs!r}.")
        found = self._study()
        steps = self.epochs * math.ceil(len(found.split.train) / CASES_PER_STEP)
        budget = {"iterations": None if options.minutes else options.iterations or steps, "minutes": options.minutes}
        record = self._new_record(found, self.learned, phantom=False, preprocessing=base.record.preprocessing, **budget)
        recipe = {key: base.record.config[key] for key in base.record.config.keys() & {"network_def"}}
        record = record.model_copy(update={"config": record.config | recipe})  # from which a new run plans its own
        folder = base.folder / ROUNDS / str(max(round_numbers(base.folder), default=0) + 1)
        logger.info(f"Fine-tuning {self.weights} in {folder}:\n{replace(found, task=self.plan)}")
        if not found.split.val:
            logger.warning(f"This round will not be served, since {TOO_FEW}.")
        return folder, found.task, found.split, record, False

    def _scope(self, found: Study) -> Scope:
        """Never narrower than before: what the model set no limit to, a few new cases do not limit."""
        unlimited = {key: ranges for key, ranges in self.base.scope if ranges == ()}
        return Scope.joining([self.base.scope, super()._scope(found)]).model_copy(update=unlimited)

    def _study(self) -> Study:
        cases = self._cases([*self.handed[0], *self.handed[1]])
        facts, problems = survey(cases, self.options.cache)
        refuse(problems)
        order, asked = [case.name for case in cases], [case.name for case in cases[len(self.handed[0]) :]]
        cases = with_patients(cases, Findings(Path()))
        ties, learned = Ties.of(cases, facts), self.learned.among(cases, facts)
        # The split shifts as labels arrive, and a case that the model has learned cannot judge it.
        fresh = sorted(filter(learned.isdisjoint, ties.groups(cases)), key=lambda group: order.index(min(group)))
        judges = choose_judges(fresh, {name for name in order if facts[name].structures}, asked, len(cases))
        split = recorded_split(cases, {"train": facts.keys() - judges, "val": judges, "test": ()})
        # Choosing the best epoch by the judges would flatter the round in their eyes.
        return Study(self.base.task.model_copy(update={"keep": "last"}), split, facts, ties)

    def _cases(self, items: Handed) -> list[Case]:
        if not items:
            raise UserError("There is no labelled case to train on. Submit a label first.")
        segments = saved_segments([item["label"] for item in items])
        root = os.path.commonpath([item["image"].parent for item in items])  # links can lead to files of one name

        def case(item: Mapping[str, Path]) -> Case:
            image, label = item["image"], item["label"]
            mask = as_dataset_mask(image, label, self.base.task, segments[label], self.options.cache)
            return Case(image.relative_to(root).as_posix(), (image,), (mask,))

        cases, problems = map_cases(case, items, "Reading labels")
        refuse(problems)
        return cases
