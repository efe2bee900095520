"""Keeping a run's model and checkpoint, and picking the run up from them."""

import logging
import math
import shlex
from typing import Any

from ignite.engine import Events
from monai.engines import Evaluator

from monai_convformer.trained.locations import CHECKPOINT, WEIGHTS
from monai_convformer.trained.record import Progress
from monai_convformer.trained.weights import save_state, save_weights
from monai_convformer.trained.write import write_progress
from monai_convformer.utils.distributed import from_first_rank
from monai_convformer.utils.errors import UserError
from monai_convformer.workflows.train.run import Run
from monai_convformer.workflows.train.trainer import BudgetTrainer

logger = logging.getLogger(__name__)


class RunSaver:
    """Saves the best model after validation, and a checkpoint then, every `minutes`, and when the run is stopped.

    Every rank takes the same decisions, by the trainer's shared clock, and rank 0 writes.
    """

    def __init__(self, run: Run, evaluator: Evaluator, minutes: float) -> None:
        self.run, self.evaluator, self.seconds = run, evaluator, 60 * minutes
        self.progress, self.epochs_done, self.saved_at = run.record.progress, 0, 0.0

    def attach(self, trainer: BudgetTrainer) -> None:
        trainer.add_event_handler(Events.STARTED, self._started)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._stepped)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._validated)
        trainer.add_event_handler(Events.TERMINATE, self._stopped)
        trainer.add_event_handler(Events.COMPLETED, self._completed)
        trainer.on_exit.callback(self.run.end)
        self.evaluator.add_event_handler(Events.STARTED, self._before_validation, trainer)
        self.evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._cut_validation_short, trainer)

    def _started(self, trainer: BudgetTrainer) -> None:
        if self.progress.finished:
            trainer.terminate()
            return
        checkpoint = from_first_rank(self.run.begin)
        self.progress = Progress()
        if checkpoint is not None:
            try:
                self.progress, self.epochs_done = Progress(**checkpoint["progress"]), checkpoint["epochs_done"]
                trainer.restore(checkpoint, self.epochs_done)
            except (KeyError, RuntimeError, ValueError) as error:
                raise UserError(f"{self.run.folder / CHECKPOINT}: is not a checkpoint of this run.") from error
            self.saved_at = trainer.seconds
            logger.info(f"Resuming after step {trainer.state.iteration}.")

    def _stepped(self, trainer: BudgetTrainer) -> None:
        if trainer.seconds - self.saved_at >= self.seconds and not trainer.skipped:
            self._save(trainer)

    def _before_validation(self, trainer: BudgetTrainer) -> None:
        """Validation has its own ways to fail, and the first must not take the training so far with it."""
        if self.progress.saved_iteration is None and not trainer.skipped:
            self._offer_model(trainer, None)
            self._save(trainer)

    def _cut_validation_short(self, trainer: BudgetTrainer) -> None:
        if trainer.signal:
            self.evaluator.terminate_epoch()

    def _validated(self, trainer: BudgetTrainer) -> None:
        finished, validation, epoch = trainer.progress == 1, self.evaluator.state, trainer.state.epoch
        if finished and validation.epoch != epoch:  # val_interval passed over the last epoch
            self.evaluator.run(epoch)
        if trainer.stop_if_signalled():  # the score may lack cases, so a resumed run validates again
            return
        self.epochs_done = epoch
        if validation.epoch == epoch:
            score = float(validation.metrics.get(validation.key_metric_name, math.nan))
            self._offer_model(trainer, None if math.isnan(score) else score)
        if finished or not trainer.skipped:
            self._save(trainer, finished)

    def _stopped(self, trainer: BudgetTrainer) -> None:
        if trainer.stop_reason:
            self._offer_model(trainer, None)
            if trainer.diverged:
                from_first_rank(self._write_progress)
            else:
                self._save(trainer)

    def _completed(self, trainer: BudgetTrainer) -> None:
        folder, step = shlex.quote(str(self.run.folder)), self.progress.saved_iteration
        if trainer.stop_reason or step is None:
            holds = "no model" if step is None else f"the model from step {step}"
            can_go_on = trainer.stop_reason and not trainer.diverged
            again = f"\nTo go on, repeat the command with: --output_dir {folder} --resume True" if can_go_on else ""
            raise UserError(f"{trainer.stop_reason or 'The weights are not finite.'} {folder} holds {holds}.{again}")
        score = self.progress.validation_dice
        logger.info(f"The run is finished{'' if score is None else f', with validation Dice {score:.4f}'}: {folder}")

    def _offer_model(self, trainer: BudgetTrainer, score: float | None) -> None:
        """Keep the averaged weights if they beat the saved ones or, where no score decides, are newer and sound."""
        network, best = trainer.average.network, self.progress.validation_dice
        if self.run.task.keep == "best" and best is not None:
            wanted = score is not None and score >= best
        else:
            wanted = self.progress.saved_iteration is None or not trainer.skipped or trainer.progress == 1
        if wanted and all(tensor.isfinite().all() for tensor in network.state_dict().values()):
            self._update(saved_iteration=trainer.state.iteration, validation_dice=score)
            self._update(**self.evaluator.state.metric_details.get("specks", {}), largest_component=())
            from_first_rank(lambda: save_weights(self.run.folder / WEIGHTS, network))

    def _save(self, trainer: BudgetTrainer, finished: bool = False) -> None:
        self._update(iterations=trainer.state.iteration, minutes=round(trainer.seconds / 60, 2), finished=finished)
        own = {"progress": self.progress.model_dump(), "epochs_done": self.epochs_done}
        from_first_rank(lambda: save_state(self.run.folder / CHECKPOINT, trainer.snapshot() | own))
        from_first_rank(self._write_progress)
        self.saved_at = trainer.seconds

    def _write_progress(self) -> None:
        write_progress(self.run.folder, self.run.task, self.run.record.model_copy(update={"progress": self.progress}))

    def _update(self, **changes: Any) -> None:
        self.progress = self.progress.model_copy(update=changes)
