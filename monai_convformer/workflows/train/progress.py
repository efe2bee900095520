"""Progress bars, and TensorBoard's curves."""

import sys

from ignite.engine import Engine, Events
from monai.engines import Evaluator
from tqdm import tqdm

from monai_convformer.utils.distributed import rank
from monai_convformer.workflows.train.trainer import BudgetTrainer

LOG_EVERY = 10  # steps


def _bar(**settings: object) -> tqdm:
    """A log file gets a line now and then, not ten a second."""
    return tqdm(disable=rank() > 0, mininterval=0.5 if sys.stderr.isatty() else 30, miniters=0, **settings)


class TrainingProgress:
    """Shows the share of the budget that is spent and the time left, and writes the curves to `log_dir`."""

    def __init__(self, evaluator: Evaluator, log_dir: str) -> None:
        self.evaluator, self.log_dir, self.score = evaluator, log_dir, ""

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
        self.bar = _bar(total=1.0, initial=trainer.progress, bar_format=layout, smoothing=0.02)
        self.curves = SummaryWriter(self.log_dir, purge_step=trainer.state.iteration + 1)
        trainer.on_exit.callback(self.bar.close)
        trainer.on_exit.callback(self.curves.close)

    def _stepped(self, trainer: BudgetTrainer) -> None:
        step, loss = trainer.state.iteration, trainer.state.output["loss"]
        self.bar.set_postfix_str(f"step {step}, loss {loss:.3f}{self.score}", refresh=False)
        self.bar.update(max(trainer.progress - self.bar.n, 0))
        if (step - 1) % LOG_EVERY == 0:
            self.curves.add_scalar("loss", loss, step)
            self.curves.add_scalar("learning_rate", trainer.optimizer.param_groups[0]["lr"], step)

    def _validated(self, trainer: BudgetTrainer) -> None:
        if trainer.signal:  # validation was cut short
            return
        for name, value in self.evaluator.state.metrics.items():
            self.curves.add_scalar(name, value, trainer.state.iteration)
            self.score = f", {name} {value:.4f}"

    def _close_if_done(self, trainer: BudgetTrainer) -> None:
        if hasattr(self, "bar") and (trainer.progress == 1 or trainer.should_terminate):
            self.bar.n = trainer.progress
            self.bar.close()
            self.curves.flush()  # for the report


class CaseProgress:
    def __init__(self, description: str) -> None:
        self.description = description

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._started)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda _: self.bar.update())
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda _: self.bar.close())

    def _started(self, engine: Engine) -> None:
        self.bar = _bar(total=engine.state.epoch_length, desc=self.description, unit="case", delay=2)
