"""How much of a training step goes to its data."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

from ignite.engine import Events

from monai_convformer.workflows import BudgetTrainer
from scripts.benchmark_cpu.bench import Bench, Row, by
from scripts.benchmark_cpu.inputs import train
from scripts.timing import Timing

BATCHES, QUICK_BATCHES = [(8, 128, 128), (2, 64, 64, 64)], [(2, 32, 32), (2, 16, 16, 16)]
STEPS = 12  # with the first, which is not counted
PHANTOM_SIDE = 170  # millimetres


def data_rows(bench: Bench) -> Iterator[Row]:
    """Training through the bundle on cached phantoms, with `tiny`, where data weighs most."""
    for batch in QUICK_BATCHES if bench.quick else BATCHES:
        waiting, augmenting, step = map(Timing, bench.forked(partial(_mean_times, bench, batch)))
        for name, part in (("waiting for patches", waiting), ("augmenting them", augmenting)):
            work = f"`tiny`, {batch[0]} of {by(batch[1:])}: {name}"
            yield Row(work, part, "The whole step", step, f"{part.seconds / step.seconds:.1%} of it")


def _mean_times(bench: Bench, batch: tuple[int, ...]) -> list[float]:
    steps: list[list[float]] = []

    def note(*_: Any) -> None:
        steps[-1].append(time.perf_counter())

    class Stopwatch:
        def attach(self, trainer: BudgetTrainer) -> None:
            augment = trainer.augmentation

            def timed(batch: Any) -> Any:
                batch = augment(batch)
                note()
                return batch

            trainer.augmentation = timed
            trainer.add_event_handler(Events.GET_BATCH_STARTED, lambda: steps.append([time.perf_counter()]))
            trainer.add_event_handler(Events.GET_BATCH_COMPLETED | Events.ITERATION_COMPLETED, note)

    size, *patch = batch
    keys = {"batch_size": size, "patch": patch, "spacing": [PHANTOM_SIDE / side / 1.5 for side in patch]}
    only_steps = {"train#handlers": [Stopwatch()], "train#trainer#max_epochs": 1}
    train(bench, "loading", keys, preset="tiny", iterations=STEPS, **only_steps)
    whole = [marks for marks in steps[1:] if len(marks) == 4]  # the trainer fetches one batch more than it uses
    return [fmean(marks[end] - marks[start] for marks in whole) for start, end in ((0, 1), (1, 2), (0, 3))]
