"""A round of fine-tuning on the cases that MONAI Label hands to a bundle."""

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import nn

from monai_convformer.data.files import content_digest, names, write_mask
from monai_convformer.data.files.read import read_file
from monai_convformer.data.files.scan import picture_scan
from monai_convformer.data.files.values import whole_numbers
from monai_convformer.data.layouts import Case
from monai_convformer.data.layouts.patients import with_patients
from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.learned import Learned
from monai_convformer.data.scope import Scope
from monai_convformer.data.splits import Split, recorded_split
from monai_convformer.data.survey import survey
from monai_convformer.data.task import Task
from monai_convformer.data.ties import Ties
from monai_convformer.options import TrainOptions
from monai_convformer.trained.locations import CHECKPOINT, OWN_BUNDLE, RECORD, WEIGHTS, shipped_models
from monai_convformer.trained.model import TrainedModel
from monai_convformer.trained.record import Record, read_record
from monai_convformer.trained.weights import load_weights
from monai_convformer.trained.write import copy_bundle, write_progress
from monai_convformer.utils.distributed import from_first_rank
from monai_convformer.utils.errors import UserError, refuse
from monai_convformer.utils.storage import atomic_write
from monai_convformer.workflows.config import Config
from monai_convformer.workflows.dataset import Study
from monai_convformer.workflows.train.run import Run

logger = logging.getLogger(__name__)

ROUNDS = Path("rounds")  # in the bundle; round 0 is the model as it came
LEARNING_RATE_SHARE = 0.1  # of the task's, so that a few new cases do not wipe out what the model knew
LEAST_STEPS = 10  # in an epoch: a handful of cases is less than one batch
FOR_NEW_RUNS = ("dataset_dir", "output_dir", "task", "preset", "variant", "fold", "finetune", "resume")

Handed = Sequence[Mapping[str, str]]


class Round(Run):
    """An ordinary run in the bundle's `rounds/N`, with the bundle's task. Its model replaces the bundle's when done."""

    def __init__(
        self,
        options: TrainOptions,
        config: Config,
        bundle_root: Path,
        train: Handed,
        val: Handed,
        epochs: int,
        weights: str | None,
    ) -> None:
        self.base = TrainedModel(None, bundle_root)
        self.handed, self.epochs, self.weights = (train, val), epochs, Path(weights or self.base.weights)
        origin = self.weights.parent.parent  # may be a round that was stopped, of which the bundle knows nothing
        self.learned = self.base.record.met | (read_record(origin).met if (origin / RECORD).is_file() else Learned())
        super().__init__(options, config)

    @property
    def plan(self) -> Task:
        """The task as this round trains on it. The saved one keeps the dataset's own label values."""
        rate = LEARNING_RATE_SHARE * self.task.learning_rate
        return with_indices(self.task).model_copy(update={"learning_rate": rate})

    def initial(self, network: nn.Module) -> nn.Module:
        load_weights(network, self.weights)
        return network.to(self.options.device)

    def publish(self) -> None:
        from_first_rank(self._publish)

    def _publish(self) -> None:
        bundle, first = self.base.folder, self.base.folder / ROUNDS / "0"
        if not (first / RECORD).is_file():
            copy_bundle(bundle, first)
        write_progress(bundle, self.task, read_record(self.folder))  # first, so that no case is learned unrecorded
        with atomic_write(bundle / WEIGHTS) as partial:
            shutil.copyfile(self.folder / WEIGHTS, partial)
        (self.folder / CHECKPOINT).unlink()  # several times the model's size, and a round is never resumed
        logger.info(f"{bundle} now holds this model. The earlier ones are in {bundle / ROUNDS}.")

    def _start(self) -> tuple[Path, Task, Split, Record, bool]:
        options, base, shipped = self.options, self.base, shipped_models().values()
        if typed := [name for name in options.changed if name in FOR_NEW_RUNS]:
            raise UserError(f"--{typed[0]} is for a new run. A list in train#dataset#data fine-tunes {base.folder}.")
        if shipped and any(base.folder.samefile(own) for own in (OWN_BUNDLE, *shipped)):
            raise UserError(f"{base.folder} is a shipped model. Fine-tune a copy, as scripts/monailabel.sh does.")
        if not isinstance(self.epochs, int) or self.epochs < 1:
            raise UserError(f"max_epochs must be a whole number from 1 upwards, not {self.epochs!r}.")
        found = self._study()
        steps = self.epochs * max(LEAST_STEPS, math.ceil(len(found.split.train) / base.task.batch_size))
        budget = {"iterations": None if options.minutes else options.iterations or steps, "minutes": options.minutes}
        record = self._new_record(found, self.learned, phantom=False, preprocessing=base.record.preprocessing, **budget)
        recipe = {key: base.record.config[key] for key in base.record.config.keys() & {"network_def"}}
        record = record.model_copy(update={"config": record.config | recipe})  # from which a new run plans its own
        folder = base.folder / ROUNDS / str(max(round_numbers(base.folder), default=0) + 1)
        logger.info(f"Fine-tuning {self.weights} in {folder}:\n{found}")
        return folder, found.task, found.split, record, False

    def _scope(self, found: Study) -> Scope:
        return Scope.joining([self.base.scope, super()._scope(found)])

    def _study(self) -> Study:
        train, val = ([self._case(item) for item in side] for side in self.handed)
        facts, problems = survey([*train, *val], self.options.cache)
        refuse(problems)
        cases = with_patients([*train, *val], Findings(Path()))
        ties, learned = Ties.of(cases, facts), self.learned.among(cases, facts)
        # The split shifts as labels arrive, and a case that the model learns or has learned cannot validate it.
        unfit = learned | {case.name for case in train}
        unseen = {name for group in ties.groups(cases) if unfit.isdisjoint(group) for name in group}
        split = recorded_split(cases, {"train": facts.keys() - unseen, "val": unseen, "test": ()})
        if not split.train:
            raise UserError("There is no labelled case to train on. Submit a label first, or lower val_split.")
        return Study(self.base.task, split, facts, ties)

    def _case(self, item: Mapping[str, str]) -> Case:
        image, label = Path(item["image"]), Path(item["label"])
        if names.suffix_of(image) in names.PICTURE and names.suffix_of(label) not in names.PICTURE:
            label = _as_picture(label, self.options.cache)
        return Case(image.name, (image,), (label,))


def round_numbers(bundle: Path) -> list[int]:
    return sorted(int(folder.name) for folder in (bundle / ROUNDS).glob("*") if folder.name.isdecimal())


def with_indices(task: Task) -> Task:
    """`task` for labels that number the classes from 0. Its own values stay valid if none could be misread."""
    index = {value: number for number, value in enumerate(task.labels.values())}
    index |= {alias: index[value] for alias, value in task.label_aliases.items()}
    is_distinct = all(value == number or value >= task.num_classes for value, number in index.items())
    labels = {name: number for number, name in enumerate(task.labels)}
    return task.model_copy(update={"labels": labels, "label_aliases": index if is_distinct else {}})


def _as_picture(label: Path, cache: Path) -> Path:
    """Viewers of volumes save a picture's label as a volume of one slice, whose first axis runs along a row."""
    scan = read_file(label, as_mask=True)
    if scan.array.shape[:-2] != (1,):
        raise UserError(f"{label}: is a volume, and its image is a picture.")
    path, pixels = cache / content_digest(label) / f"{label.name}.png", scan.array[0].T
    write_mask(path, whole_numbers(pixels, label), picture_scan(pixels, label))
    return path
