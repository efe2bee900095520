"""How much of a training step goes to its data."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

from ignite.engine import Events

from monai_convformer.workflows import BudgetTrainer
from scripts.benchmark_cpu.bench import Bench, Row, by
from scripts.benchmark_cpu.compute import BATCHES, QUICK_BATCHES
from scripts.benchmark_cpu.inputs import train
from scripts.timing import Timing

STEPS = {"tiny": 12, "small": 4, "paper": 3}  # with the first, which is not counted
PHANTOM_SIDE = 170  # millimetres


def data_rows(bench: Bench) -> Iterator[Row]:
    """Training through the bundle on cached phantoms, at each preset's small sizes, where data weighs most."""
    for preset, batches in (QUICK_BATCHES if bench.quick else BATCHES).items():
        for batch in batches if bench.quick else batches[::2]:
            waiting, augmenting, step = map(Timing, bench.forked(partial(_mean_times, bench, preset, batch)))
            for name, part in (("waiting for patches", waiting), ("augmenting them", augmenting)):
                work = f"`{preset}`, {batch[0]} of {by(batch[1:])}: {name}"
                yield Row(work, part, "The whole step", step, f"{part.seconds / step.seconds:.1%} of it")


def _mean_times(bench: Bench, preset: str, batch: tuple[int, ...]) -> list[float]:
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
    train(bench, "loading", keys, preset=preset, iterations=STEPS[preset], **only_steps)
    whole = [marks for marks in steps[1:] if len(marks) == 4]  # the trainer fetches one batch more than it uses
    return [fmean(marks[end] - marks[start] for marks in whole) for start, end in ((0, 1), (1, 2), (0, 3))]
