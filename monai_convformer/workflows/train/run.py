"""A training run: its folder, its task and split, and whether it starts or goes on."""

import json
import logging
import os
import platform
import re
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout
from monai.bundle import ConfigParser
from torch import nn

from monai_convformer import __version__
from monai_convformer.data.cache import trim_cache
from monai_convformer.data.learned import Learned, marks_of
from monai_convformer.data.scope import Scope
from monai_convformer.data.splits import Split
from monai_convformer.data.survey import survey
from monai_convformer.data.task import Task, read_task
from monai_convformer.data.transforms import refuse_unrepeatable_steps
from monai_convformer.options import TrainOptions
from monai_convformer.trained.encoders import is_named
from monai_convformer.trained.locations import (
    CARD,
    CHECKPOINT,
    LOCK,
    LOGS,
    RECORD,
    SPLIT,
    TASK,
    WEIGHTS,
    stock_preprocessing,
)
from monai_convformer.trained.model import TrainedModel
from monai_convformer.trained.record import HOLDS_MODEL, Progress, Record, alias, read_record
from monai_convformer.trained.terms import encoder_terms, handed_on
from monai_convformer.trained.upgrade import PLANNED_ENCODER, RECIPE
from monai_convformer.trained.weights import load_state
from monai_convformer.trained.write import write_bundle
from monai_convformer.utils.distributed import from_first_rank, refuse_lone_rank, world_size
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import PARTIAL, SETTLED_SECONDS, digest, write_json
from monai_convformer.utils.validation import checked
from monai_convformer.workflows.config import Config
from monai_convformer.workflows.dataset import (
    Study,
    as_data,
    budget_of,
    list_dataset,
    resumed_study,
    study,
    typed_choices,
)
from monai_convformer.workflows.encoder import load_encoder, with_encoder_at_hand

logger = logging.getLogger(__name__)

COMPILE_FROM = {"iterations": 10_000, "minutes": 15}  # below this, compiling costs more time than it saves
LOCK_SECONDS = 6  # a killed run's workers can hold its lock for five more
OWN_NAMES = {path.parts[0] for path in (TASK, WEIGHTS, CARD, LOGS)} | {"LICENSE", CHECKPOINT.as_posix()}


class Run:
    """Plans the training and claims its folder. Rank 0 does the work, and the other ranks are told the result."""

    def __init__(self, options: TrainOptions, config: Config) -> None:
        refuse_lone_rank()
        self.options, self.config = options, config
        self._began = time.time() - SETTLED_SECONDS  # files' clocks are coarse
        self._lock: BaseFileLock | None = None
        self.folder, self.task, self.split, self.record, self._has_checkpoint = from_first_rank(self._start)
        self.seed = self.record.seed
        self.train_data, self.val_data = ([*map(as_data, side)] for side in (self.split.train, self.split.val))
        self.log_dir = str(self.folder / LOGS)
        self._random_state = torch.get_rng_state()
        torch.manual_seed(self.seed)  # for the network's initial weights

    @property
    def compile(self) -> bool:
        if self.options.compile is not None:
            return self.options.compile
        is_long = any((getattr(self.record, unit) or 0) >= least for unit, least in COMPILE_FROM.items())
        return is_long and self.options.on_gpu

    def initial(self, network: nn.Module) -> nn.Module:
        """`network` on the device, with the weights to fine-tune or those of its pretrained encoder."""
        if self.options.finetune and not self._has_checkpoint:
            TrainedModel(self.options.finetune).transfer(network, self.task)
        elif self.task.pretrained and not (self._has_checkpoint or self.record.progress.finished):
            load_encoder(network, self.task.pretrained, self.options.pretrained)
        return network.to(self.options.device)

    def repeatable(self, preprocessing: Any) -> Any:
        """`preprocessing`, once a trial has shown that predictions can repeat and undo it."""
        if not self._has_checkpoint:
            refuse_unrepeatable_steps(preprocessing, self.split.train[0].images)
        return preprocessing

    def begin(self) -> dict[str, Any] | None:
        """Claim the folder, and return its checkpoint or else write the bundle.

        Until now nothing was written, so a mistake leaves no folder that blocks the next try.
        """
        if self.record.phantom and self.config.parser.get(HOLDS_MODEL):
            raise UserError(
                "Give dataset_dir or another option of training: without any, this is the bundle's own model."
            )
        network_def = self.config.resolved("network_def")
        self._trim_cache()
        self._claim()
        for leftover in [*self.folder.glob(f"{PARTIAL}*"), *self.folder.glob(f"*/{PARTIAL}*")]:
            leftover.unlink()
        write_json(self.folder / SPLIT, self.split.names())
        if (self.folder / CHECKPOINT).is_file():
            return load_state(self.folder / CHECKPOINT, " Restore a copy, or --finetune the run into a new folder.")
        self.record = self.record.model_copy(update={"network_def": network_def, "progress": Progress()})
        write_bundle(self.folder, self.task, self.record)
        return None

    def _trim_cache(self) -> None:
        size = trim_cache(cache := self.options.cache, self.options.cache_gb * 1e9, in_use_since=self._began)
        logger.info(f"The cache of preprocessed cases is {cache}, and holds {size / 1e6:,.0f} MB.")

    def end(self) -> None:
        torch.set_rng_state(self._random_state)
        self.release()

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def _start(self) -> tuple[Path, Task, Split, Record, bool]:
        options = self.options
        if options.iterations and options.minutes:
            raise UserError("Give --iterations or --minutes, not both.")
        if options.resume and options.output_dir is None:
            raise UserError("--resume needs the --output_dir of the run to go on with.")
        self.folder = options.output_dir or Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self._refuse_occupied()
        if options.resume and (self.folder / RECORD).is_file():
            self._claim()  # only to say at once that the run is still going
            self.release()
            found, record = self._resume(read_record(self.folder), read_task(self.folder / TASK))
        else:
            found, record = self._plan()
        logger.info(f"Plan, saved as {self.folder / TASK}:\n{found}")
        if options.baseline:
            logger.info(f"The network is {options.baseline}, on that patch and with that recipe.")
        return self.folder, found.task, found.split, record, (self.folder / CHECKPOINT).is_file()

    def _plan(self) -> tuple[Study, Record]:
        options = self.options
        base = TrainedModel(options.finetune) if options.finetune else None
        preprocessing = _own_preprocessing(self.config.plain())
        found = self._planned_study(base)
        budget = budget_of(options, found.task.iterations)
        own = {"iterations": budget.iterations, "minutes": budget.minutes, "preprocessing": preprocessing}
        own["phantom"] = options.dataset_dir is None
        return found, self._new_record(found, base.record.met if base else Learned(), **own)

    def _planned_study(self, base: TrainedModel | None) -> Study:
        options, choices = self.options, typed_choices(self.options)
        takes_encoder = PLANNED_ENCODER in str(self.config.parser["network_def"])
        choices = choices if takes_encoder else {"pretrained": None} | choices
        found = study(options, options.seed or 0, choices, base=base)
        if found.task.pretrained and not takes_encoder:
            raise UserError(f"network_def takes no pretrained encoder, but the task has {found.task.pretrained.name}.")
        return found if base else replace(found, task=with_encoder_at_hand(found.task, choices, options))

    def _new_record(self, found: Study, before: Learned, **own: Any) -> Record:
        options, threads = self.options, f"{torch.get_num_threads()} CPU threads"
        packages = {name: version(name) for name in ("monai", "torch", "numpy", "pytorch-ignite", "numba")}
        record = Record(
            versions={"monai-convformer": __version__, "python": platform.python_version(), **packages},
            seed=options.seed or 0,
            fold=options.fold,
            ranks=world_size(),
            device=torch.cuda.get_device_name(options.device) if options.on_gpu else threads,
            task=found.task.model_dump(mode="json"),
            config=self.config.plain(),
            learned_before=sorted(before.images),
            learned_marks=tuple(sorted(before.marks | marks_of(found.split.train, found.facts))),
            scope=self._scope(found),
            **_data_fields(found),
            **own,
        )
        base = TrainedModel(options.finetune, self.config["bundle_root"]) if before.images else None
        inherited = handed_on(base.terms, base.record, record.images) if base else encoder_terms(found.task.pretrained)
        return record.model_copy(update={"inherited_terms": inherited})

    def _scope(self, found: Study) -> Scope:
        return Scope.joining(found.facts[case.name].scope for case in (*found.split.train, *found.split.val))

    def _resume(self, record: Record, task: Task) -> tuple[Study, Record]:
        def refuse(what: str) -> UserError:
            return UserError(f"--resume: {self.folder} was started with {what}. Use a new --output_dir for a new run.")

        record.refuse_edited(task, self.folder, Task.model_fields)
        for name in ("seed", "fold", "iterations", "minutes"):
            if getattr(self.options, name) not in (None, before := getattr(record, name)):
                raise refuse(f"no --{name}" if before is None else f"--{name} {before}")
        now, then = ConfigParser(self.config.plain()), ConfigParser(record.config)
        if changed := [name for name in RECIPE if now.get(name) != then.get(name)]:
            raise refuse(f"another {' and '.join(changed)}, which is in its {RECORD}; repeat those overrides")
        if not (self.folder / CHECKPOINT).is_file():
            learned = TrainedModel(self.options.finetune).record.learned if self.options.finetune else set()
            if learned != set(record.learned_before):
                raise refuse("a --finetune that is needed again" if record.learned_before else "no --finetune")
        if record.ranks != world_size():
            raise refuse(f"{record.ranks} processes")
        choices = typed_choices(self.options)
        if self.options.pretrained:  # which stands above a task file's
            if not is_named(task.pretrained, self.options.pretrained):
                raise refuse(f"the encoder {task.pretrained}" if task.pretrained else "no pretrained encoder")
            choices.pop("pretrained", None)
        if checked(Task, task.model_dump() | choices, "--task: ") != task:
            raise refuse(f"another task, preset or variant, which is in its {TASK}")
        if record.phantom != (self.options.dataset_dir is None):
            raise refuse("the phantom" if record.phantom else "a --dataset_dir, which is needed again")
        found = resumed_study(self.options, task, self._recorded_names(record, task))
        if _data_fields(found) != {"data": record.data, "split": record.aliases}:
            raise refuse(f"other data than {self.options.dataset_dir} now holds")
        return found, record

    def _recorded_names(self, record: Record, task: Task) -> dict[str, list[str]]:
        """From the data, since a run may have been passed on without its logs. A case that is gone keeps its alias."""
        facts, _ = survey(list_dataset(self.options).cases, self.options.cache, task.outlines == "fill")
        names = {alias(name, case.pixels): name for name, case in facts.items()}
        return {side: [names.get(case, case) for case in cases] for side, cases in record.aliases.items()}

    def _refuse_occupied(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"--output_dir: {self.folder} is a file, not a folder.")
        if (self.folder / LOCK).is_file():
            if not self.options.resume:
                raise UserError(f"{self.folder} already holds a run. Add --resume True, or use a new --output_dir.")
        elif taken := sorted(name for name in OWN_NAMES if (self.folder / name).exists()):
            raise UserError(
                f"{self.folder} already holds {', '.join(taken)}, with no run to --resume. Use a new folder."
            )

    def _claim(self) -> None:
        self._refuse_occupied()
        (self.folder / LOCK).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / LOCK).touch(exist_ok=self.options.resume)  # marks the folder as a run's for good
        self._lock = FileLock((self.folder / LOCK).with_suffix(".held"))
        try:
            self._lock.acquire(timeout=LOCK_SECONDS)
        except Timeout as error:
            raise UserError(f"{self.folder} is in use by a run that is still going.") from error


def _own_preprocessing(config: dict[str, Any]) -> Any:
    """The config's preprocessing if it was overridden. Predictions repeat it, where only the task is known."""
    stock = stock_preprocessing()
    own = config.get("preprocessing", stock)
    if others := sorted(set(re.findall(r"@(\w+)", json.dumps(own))) - {"plan", "preprocessing"}):
        raise UserError(f"preprocessing is saved with the model, so it can refer to @plan but not to @{others[0]}.")
    return None if own == stock else own


def _data_fields(found: Study) -> dict[str, Any]:
    sides, pixels = found.split.names(), {name: case.pixels for name, case in found.facts.items()}
    return {
        "data": digest(*(f"{case.pixels}{case.masks}{case.spacing}" for _, case in sorted(found.facts.items()))),
        "split": {side: {alias(name, pixels[name]): pixels[name] for name in names} for side, names in sides.items()},
    }
