"""Keeping a run's model and checkpoint, and picking the run up from them."""

import logging
import shlex
import time
from typing import Any

from ignite.engine import Events
from monai.engines import Evaluator

from ..distributed import from_first_rank, rank
from ..errors import UserError
from .bundle import write_progress
from .bundle_runner import resolved_component
from .locations import CHECKPOINT, WEIGHTS
from .record import Progress
from .run import Run
from .trainer import BudgetTrainer
from .weights import load_state, save_state, save_weights

logger = logging.getLogger(__name__)


class RunSaver:
    """Saves the best model after validation, and a checkpoint then, every `minutes`, and when the run is stopped."""

    def __init__(self, run: Run, evaluator: Evaluator, minutes: float) -> None:
        self.run, self.evaluator, self.seconds = run, evaluator, 60 * minutes
        self.progress, self.epochs_done, self.saved_at = run.record.progress, 0, time.monotonic()

    def attach(self, trainer: BudgetTrainer) -> None:
        trainer.add_event_handler(Events.STARTED, self._started)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._stepped)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._validated)
        trainer.add_event_handler(Events.TERMINATE, self._stopped)
        trainer.add_event_handler(Events.COMPLETED, self._completed)

    def _started(self, trainer: BudgetTrainer) -> None:
        if self.progress.finished:
            trainer.terminate()
            return
        if rank() == 0:
            self.run.begin(resolved_component("network_def"))
        path = self.run.folder / CHECKPOINT
        checkpoint = from_first_rank(lambda: load_state(path) if self.run.options.resume and path.is_file() else None)
        self.progress = Progress()
        if checkpoint:
            try:
                self.progress, self.epochs_done = Progress(**checkpoint["progress"]), checkpoint["epochs_done"]
                trainer.restore(checkpoint, self.epochs_done)
            except (KeyError, RuntimeError, ValueError) as error:
                raise UserError(f"{path}: is not a checkpoint of this network. Repeat the run's overrides.") from error
            logger.info(f"Resuming after step {trainer.state.iteration}.")

    def _stepped(self, trainer: BudgetTrainer) -> None:
        if time.monotonic() - self.saved_at >= self.seconds:
            self._save(trainer)

    def _validated(self, trainer: BudgetTrainer) -> None:
        self.epochs_done = trainer.state.epoch
        finished, validation = trainer.progress == 1, self.evaluator.state
        if finished and validation.epoch != self.epochs_done:  # val_interval passed over the last epoch
            self.evaluator.run(self.epochs_done)
        if validation.epoch == self.epochs_done:
            score, best = validation.metrics.get(validation.key_metric_name), self.progress.validation_dice
            if score is None or best is None or score >= best or self.run.task.keep == "last":
                self._save_model(trainer, score)
        self._save(trainer, finished)

    def _stopped(self, trainer: BudgetTrainer) -> None:
        if trainer.stop_reason:
            if self.progress.validation_dice is None or self.run.task.keep == "last":
                self._save_model(trainer, None)
            self._save(trainer)

    def _completed(self, trainer: BudgetTrainer) -> None:
        self.run.release()
        folder = shlex.quote(str(self.run.folder))
        if trainer.stop_reason:
            again = f"\nTo go on, repeat the command with: --output_dir {folder} --resume True"
            raise UserError(f"{trainer.stop_reason} {folder} holds a usable model.{'' if trainer.diverged else again}")
        score = self.progress.validation_dice
        logger.info(f"The run is finished{'' if score is None else f', with validation Dice {score:.4f}'}: {folder}")

    def _save_model(self, trainer: BudgetTrainer, score: float | None) -> None:
        self._update(saved_iteration=trainer.state.iteration, validation_dice=score)
        if rank() == 0:
            save_weights(self.run.folder / WEIGHTS, trainer.average.network)

    def _save(self, trainer: BudgetTrainer, finished: bool = False) -> None:
        self._update(iterations=trainer.state.iteration, minutes=round(trainer.seconds / 60, 2), finished=finished)
        if rank() == 0:
            own = {"progress": self.progress.model_dump(), "epochs_done": self.epochs_done}
            save_state(self.run.folder / CHECKPOINT, trainer.snapshot() | own)
            write_progress(
                self.run.folder, self.run.task, self.run.record.model_copy(update={"progress": self.progress})
            )
        self.saved_at = time.monotonic()

    def _update(self, **changes: Any) -> None:
        self.progress = self.progress.model_copy(update=changes)
