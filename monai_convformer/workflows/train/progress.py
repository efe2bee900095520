"""Training's progress bar, and TensorBoard's curves."""

import logging
import math

from ignite.engine import Events
from monai.engines import Evaluator

from monai_convformer.utils.distributed import rank
from monai_convformer.utils.progress import progress_bar
from monai_convformer.workflows.train.trainer import BudgetTrainer

logger = logging.getLogger(__name__)

LOG_EVERY = 10  # steps
WARM_STEPS, TIMED_STEPS = 5, 30  # the run's length is told from the steps between these


class TrainingProgress:
    """Shows the share of the budget that is spent and the time left, and writes the curves to `log_dir`."""

    def __init__(self, evaluator: Evaluator, log_dir: str) -> None:
        self.evaluator, self.log_dir, self.score = evaluator, log_dir, ""
        self.warm_at: float | None = None

    def attach(self, trainer: BudgetTrainer) -> None:
        if rank() == 0:
            trainer.add_event_handler(Events.STARTED, self._started)
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self._stepped)
            self.evaluator.add_event_handler(Events.COMPLETED, self._validated, trainer)
            trainer.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE, self._close_if_done)

    def _started(self, trainer: BudgetTrainer) -> None:
        if trainer.should_terminate:  # a finished run, whose curves a new writer would purge
            return
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and predictions do not need it

        layout = "Training {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left{postfix}"
        self.bar = progress_bar(total=1.0, initial=trainer.progress, bar_format=layout, smoothing=0.02)
        self.curves = SummaryWriter(self.log_dir, purge_step=trainer.state.iteration + 1)
        trainer.on_exit.callback(self.bar.close)
        trainer.on_exit.callback(self.curves.close)

    def _stepped(self, trainer: BudgetTrainer) -> None:
        step, loss = trainer.state.iteration, trainer.state.output[0]["loss"]
        self.bar.set_postfix_str(f"step {step}, loss {loss:.3f}{self.score}", refresh=False)
        self.bar.update(max(trainer.progress - self.bar.n, 0))
        if step == WARM_STEPS:
            self.warm_at = trainer.seconds
        elif step == TIMED_STEPS and trainer.iterations and self.warm_at is not None:
            minutes = (trainer.seconds - self.warm_at) / (TIMED_STEPS - WARM_STEPS) * trainer.iterations / 60
            if minutes >= 2:
                self.bar.clear()
                logger.info(
                    f"The {trainer.iterations:,} steps should take about {minutes:,.0f} minutes, plus validation."
                )
        if (step - 1) % LOG_EVERY == 0:
            self.curves.add_scalar("loss", loss, step)
            self.curves.add_scalar("learning_rate", trainer.optimizer.param_groups[0]["lr"], step)

    def _validated(self, trainer: BudgetTrainer) -> None:
        if trainer.signal:  # validation was cut short
            return
        for name, value in reversed(self.evaluator.state.metrics.items()):  # so that the bar keeps the first
            if not isinstance(value, float) or math.isnan(value):
                continue
            self.curves.add_scalar(name, value, trainer.state.iteration)
            self.score = f", {name} {value:.4f}"

    def _close_if_done(self, trainer: BudgetTrainer) -> None:
        if hasattr(self, "bar") and (trainer.progress == 1 or trainer.should_terminate):
            self.bar.n = trainer.progress
            self.bar.close()
            self.curves.flush()  # for the report
