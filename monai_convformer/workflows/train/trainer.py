"""The training engine."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents, SupervisedTrainer

from monai_convformer.training import TrainingStep, WeightAverage
from monai_convformer.training.memory import step_bytes
from monai_convformer.training.samples import Augmentation
from monai_convformer.utils.distributed import largest_over_ranks, rank
from monai_convformer.utils.errors import UserError, is_out_of_memory
from monai_convformer.utils.free_memory import free_bytes

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
MOST_SKIPPED_STEPS = 25  # in a row; a float16 scaler can need 16 to find its range
TRAINING_PER_VALIDATION = 20  # under a budget in minutes, validations are left out to keep this ratio of times
LOWER_MEMORY = "Lower batch_size or patch in a task file, choose a smaller --preset, or add --checkpointing True."


class BudgetTrainer(SupervisedTrainer):
    """Trains for `iterations` or `minutes` on an endless loader. An epoch is an equal share of that budget.

    All randomness in a step comes from `seed` and the step's number, so a resumed run needs no generator's state.
    """

    def __init__(
        self,
        iterations: int | None,
        minutes: float | None,
        seed: int,
        augmentation: Callable,
        average: WeightAverage,
        amp: bool = True,
        compile: bool = False,
        **kwargs: Any,
    ) -> None:
        self.iterations, self.minutes, self.seed = iterations, minutes, seed
        patches = kwargs["train_data_loader"].dataset
        self.augmentation: Callable = Augmentation(augmentation, patches.patch, patches.canvas)
        self.average, self.optimizer = average, kwargs["optimizer"]  # MONAI attaches handlers before it sets that
        self.seconds = 0.0
        self.on_exit = ExitStack()  # for what handlers must close however the run ends
        self.stop_reason: str | None = None
        self.signal = 0  # the number of one that this process has received
        self.skipped = 0  # the latest steps in a row that had no finite gradient
        self._epoch_began = self._validation_took = 0.0
        super().__init__(decollate=False, **kwargs)
        if len(patches.cases.arrays(0)[3]) and not getattr(self.loss_function, "regions", None):
            raise UserError(
                f"The loss {type(self.loss_function).__name__} would take what is unlabelled or undrawn for "
                "background. This task needs DeepDiceCELoss."
            )
        self.step = TrainingStep(self.network, self.loss_function, self.optimizer, self.inferer, amp, compile)
        self.add_event_handler(Events.GET_BATCH_STARTED, self._keep_time)
        if self.state.device.type == "cpu":
            self._check_memory()

    @property
    def progress(self) -> float:
        """The share of the budget that is spent, the same on every rank."""
        spent = self.seconds / (60 * self.minutes) if self.minutes else self.state.iteration / (self.iterations or 1)
        return min(spent, 1.0)

    @property
    def diverged(self) -> bool:
        return self.skipped >= MOST_SKIPPED_STEPS

    def snapshot(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._stateful().items()}
        return parts | {"iteration": self.state.iteration, "seconds": self.seconds}

    def restore(self, snapshot: dict[str, Any], epochs_done: int) -> None:
        for name, part in self._stateful().items():
            if snapshot[name]:  # a scaler that was off has no state
                part.load_state_dict(snapshot[name])
        self.state.iteration, self.seconds = snapshot["iteration"], snapshot["seconds"]
        self.state.epoch = min(epochs_done, self.state.max_epochs - 1)

    def run(self) -> None:  # type: ignore[override]
        self._clock_start: float | None = None
        with self._noting_signals(), self.on_exit, closing(self._batches()) as batches:
            Engine.run(self, batches, self.state.max_epochs)

    def stop_if_signalled(self) -> bool:
        """Stop all ranks if any has received a signal."""
        (number,) = largest_over_ranks([self.signal], self.state.device)
        return self._stop_for(number)

    def _stateful(self) -> dict[str, Any]:
        return {
            "network": self.network,
            "average": self.average.network,
            "optimizer": self.optimizer,
            "scaler": self.step.scaler,
        }

    def _batches(self) -> Any:
        """One pass over the loader for the whole run: Ignite would start it again at each epoch."""
        loader: Any = self.data_loader
        loader.batch_sampler.start = self.state.iteration
        batches = iter(loader)
        try:
            yield from batches
        except UserError as error:  # torch puts a worker's traceback in front of the message
            raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None
        finally:
            # Python ends leftover workers with SIGTERM and waits for them, which is for ever: they ignore it.
            getattr(batches, "_shutdown_workers", lambda: None)()

    def _keep_time(self) -> None:
        if self._clock_start is None:
            self._clock_start = time.monotonic() - self.seconds
        before = self.seconds
        self.seconds, stop = largest_over_ranks([time.monotonic() - self._clock_start, self.signal], self.state.device)
        if self.state.output is None:  # the first step of an epoch
            self._epoch_began, self._validation_took = self.seconds, self.seconds - before
        due = int(self.progress * self.state.max_epochs + 1e-9)
        too_soon = self.minutes and self.seconds - self._epoch_began < TRAINING_PER_VALIDATION * self._validation_took
        if self.diverged:
            self._stop(f"{self.skipped} steps in a row had no finite gradient. Lower the task's learning_rate.")
        elif not self._stop_for(stop) and due >= self.state.epoch and (self.progress == 1 or not too_soon):
            self.state.epoch, self.state.output = due, None
            self.terminate_epoch()

    def _stop_for(self, number: float) -> bool:
        if number:
            self._stop(f"Stopped by {signal.Signals(int(number)).name}.")
        return bool(number)

    def _stop(self, reason: str) -> None:
        self.stop_reason = reason
        self.terminate()

    def _iteration(self, engine: Engine, batchdata: dict[str, torch.Tensor]) -> Any:
        device, iteration = self.state.device, self.state.iteration
        _seed_torch(np.random.SeedSequence([self.seed, rank(), iteration]), device)
        try:
            batch = self.augmentation({key: value.to(device, non_blocking=True) for key, value in batchdata.items()})
            loss = self.step(*(batch[key] for key in ("image", "label", "known") if key in batch))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"{device} has too little memory for this training step. {LOWER_MEMORY}") from error
        self.skipped = self.skipped + 1 if loss is None else 0
        self.average.update(iteration)
        # One dictionary for each sample, as MONAI's handlers, metrics and post-processing expect.
        self.state.batch = [
            {"image": image, "label": label} for image, label in zip(batch["image"], batch["label"], strict=True)
        ]
        pairs = zip(self.state.batch, self.step.logits, strict=True)  # type: ignore[arg-type]
        self.state.output = [one | {"pred": pred, "loss": math.nan if loss is None else loss} for one, pred in pairs]
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _check_memory(self) -> None:
        """A process that outgrows main memory is killed without a word, so that is worked out beforehand."""
        loader: Any = self.data_loader
        shape = [loader.batch_sampler.batch_size, len(loader.dataset.cases.arrays(0)[0]), *loader.dataset.patch]
        try:
            needed, free = step_bytes(self.network, shape, self.step.dtype) / 2**30, free_bytes() / 2**30
        except (RuntimeError, ValueError):  # other networks need not accept the small patch that it is measured on
            return
        if needed > free:
            raise UserError(f"A training step needs {needed:.1f} GiB of memory; {free:.1f} are free. {LOWER_MEMORY}")

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM take effect between two steps or validation cases, when the state is whole."""

        def note(number: int, frame: Any) -> None:
            self.signal = number

        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in STOP_SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _seed_torch(sequence: np.random.SeedSequence, device: torch.device) -> None:
    """`torch.manual_seed` takes a millisecond, since it visits every kind of device."""
    seed = int(sequence.generate_state(1)[0])
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    (torch.default_generator if device.type in ("cpu", "cuda") else torch).manual_seed(seed)


def shield_worker(worker: int) -> None:
    """Terminals and schedulers signal every process of a job, and a dying worker would abort the step in hand."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class PolySchedule:
    """Scales each parameter group's own rate by a linear warm-up and (1 - progress) ** power, over the budget."""

    def __init__(self, warmup: float, power: float) -> None:
        self.warmup, self.power = warmup, power

    def attach(self, trainer: BudgetTrainer) -> None:
        self.rates = [group["lr"] for group in trainer.optimizer.param_groups]  # before a checkpoint brings later ones
        trainer.add_event_handler(Events.GET_BATCH_COMPLETED, self)

    def __call__(self, trainer: BudgetTrainer) -> None:
        ramp = min(1.0, 0.1 + trainer.progress / self.warmup) if self.warmup else 1.0
        for group, rate in zip(trainer.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * ramp * (1 - trainer.progress) ** self.power
