"""A training run: its folder, its task and split, and whether it starts or goes on."""

import logging
import os
import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout
from torch import nn

from .. import __version__
from ..data.task import Task, read_task
from ..distributed import from_first_rank, world_size
from ..errors import UserError
from ..storage import digest
from ..validation import checked
from .bundle import write_bundle
from .bundle_runner import running_config
from .locations import CARD, CHECKPOINT, LOCK, LOGS, RECORD, TASK, WEIGHTS
from .model import TrainedModel
from .options import TrainOptions, refuse_lone_rank
from .record import Record, read_record
from .study import Study, as_data, study, typed_choices

logger = logging.getLogger(__name__)

PHANTOM_MINUTES = 1.5
COMPILE_FROM = {"iterations": 10_000, "minutes": 15}  # below this, compiling costs more time than it saves
INHERITED = {"preset", "variant", "architecture", "strides", "kernels", "patch", "slice_axis", "image_dims"}
OWN_NAMES = {path.parts[0] for path in (TASK, WEIGHTS, CARD, CHECKPOINT, LOGS)} | {"LICENSE"}


class Run:
    """Plans the training and claims its folder. Rank 0 does the work, and the other ranks are told the result."""

    def __init__(self, options: TrainOptions) -> None:
        refuse_lone_rank()
        self.options = options
        self._lock: BaseFileLock | None = None
        self.folder, self.task, self.split, self.record = from_first_rank(self._start)
        self.seed = self.record.seed
        self.train_data, self.val_data = ([*map(as_data, side)] for side in (self.split.train, self.split.val))
        self.log_dir = str(self.folder / LOGS)
        torch.manual_seed(self.seed)  # for the network's initial weights

    @property
    def compile(self) -> bool:
        if self.options.compile is not None:
            return self.options.compile
        is_long = any((getattr(self.record, unit) or 0) >= least for unit, least in COMPILE_FROM.items())
        return is_long and self.options.on_gpu

    def initial(self, network: nn.Module) -> nn.Module:
        """`network` on the device, with the weights to fine-tune if there are any."""
        if self.options.finetune:
            TrainedModel(self.options.finetune).transfer(network, self.task)
        return network.to(self.options.device)

    def begin(self, network_def: dict[str, Any]) -> None:
        """Write the bundle. Until now nothing was written, so a mistake leaves no folder that blocks the next try."""
        if self._lock is None:
            self._claim()
        for leftover in self.folder.glob("*/.partial-*"):
            leftover.unlink()
        if not (self.options.resume and (self.folder / CHECKPOINT).is_file()):
            self.record = write_bundle(
                self.folder, self.task, self.record.model_copy(update={"network_def": network_def})
            )

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def _start(self) -> tuple[Path, Task, Any, Record]:
        options = self.options
        if options.iterations and options.minutes:
            raise UserError("Give --iterations or --minutes, not both.")
        if options.resume and options.output_dir is None:
            raise UserError("--resume needs the --output_dir of the run to go on with.")
        self.folder = options.output_dir or Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self._refuse_occupied()
        if options.resume and (self.folder / RECORD).is_file():
            self._claim()
            found, record = self._resume(read_record(self.folder), read_task(self.folder / TASK))
        else:
            found, record = self._plan()
        logger.info(f"Plan, saved as {self.folder / TASK}:\n{found}")
        return self.folder, found.task, found.split, record

    def _plan(self) -> tuple[Study, Record]:
        options, seed = self.options, self.options.seed or 0
        base = TrainedModel(options.finetune) if options.finetune else None
        inherited = base.task.model_dump(include=INHERITED) if base else {}
        found = study(options, seed, inherited | typed_choices(options))
        minutes = options.minutes or (None if options.iterations or options.dataset_dir else PHANTOM_MINUTES)
        packages = {name: version(name) for name in ("monai", "torch", "numpy", "pytorch-ignite", "numba")}
        return found, Record(
            versions={"monai-convformer": __version__, "python": platform.python_version(), **packages},
            seed=seed,
            fold=options.fold,
            iterations=None if minutes else options.iterations or found.task.iterations,
            minutes=minutes,
            ranks=world_size(),
            device=torch.cuda.get_device_name(options.device)
            if options.on_gpu
            else f"{torch.get_num_threads()} CPU threads",
            phantom=options.dataset_dir is None,
            config=running_config(),
            learned_before=sorted(base.record.learned) if base else [],
            **_data_fields(found),
        )

    def _resume(self, record: Record, task: Task) -> tuple[Study, Record]:
        def refuse(what: str) -> UserError:
            return UserError(f"--resume: {self.folder} was started with {what}. Use a new --output_dir for a new run.")

        for name in ("seed", "fold", "iterations", "minutes"):
            if getattr(self.options, name) not in (None, getattr(record, name)):
                raise refuse(f"--{name} {getattr(record, name)}")
        if record.ranks != world_size():
            raise refuse(f"{record.ranks} processes")
        if checked(Task, task.model_dump() | typed_choices(self.options), "--task: ") != task:
            raise refuse(f"another task, preset or variant, which is in its {TASK}")
        if record.phantom != (self.options.dataset_dir is None):
            raise refuse("the phantom" if record.phantom else "a --dataset_dir, which is needed again")
        found = study(self.options.model_copy(update={"fold": record.fold}), record.seed, task.model_dump())
        if _data_fields(found) != record.model_dump(include={"data", "split"}):
            raise refuse(f"other data than {self.options.dataset_dir} now holds")
        return found, record

    def _refuse_occupied(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"--output_dir: {self.folder} is a file, not a folder.")
        if (self.folder / LOCK).is_file():
            if not self.options.resume:
                raise UserError(f"{self.folder} already holds a run. Add --resume True, or use a new --output_dir.")
        elif taken := sorted(name for name in OWN_NAMES - {LOCK.parts[0]} if (self.folder / name).exists()):
            raise UserError(
                f"{self.folder} already holds {', '.join(taken)}, with no run to --resume. Use a new folder."
            )

    def _claim(self) -> None:
        self._refuse_occupied()
        (self.folder / LOCK).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / LOCK).touch(exist_ok=self.options.resume)  # marks the folder as a run's for good
        self._lock = FileLock((self.folder / LOCK).with_suffix(".held"))
        try:
            self._lock.acquire(timeout=2)
        except Timeout as error:
            raise UserError(f"{self.folder} is in use by a run that is still going.") from error


def _data_fields(found: Study) -> dict[str, Any]:
    sides = found.split.names()
    return {
        "data": digest(*(found.facts[name].pixels + found.facts[name].masks for name in sorted(found.facts))),
        "split": {side: {name: found.facts[name].pixels for name in names} for side, names in sides.items()},
    }
