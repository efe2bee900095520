"""Choosing, in validation, the classes of which predictions keep only the largest component."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ignite.engine import Engine, Events

from monai_convformer.data.components import split_largest
from monai_convformer.data.patches import Patches
from monai_convformer.utils.distributed import from_all_ranks, rank, world_size

LEAST_GAIN = 0.001  # of mean Dice
GAIN_PER_LOSS = 2  # what some cases gain must be this many times what others lose
LEAST_LABELS = 10  # fewer do not show that a class always comes in one piece


class ComponentChoice:
    """A validation handler that leaves those classes in `state.metric_details["largest_component"]`.

    A class must gain from it, and be one component in every training and validation label that has it.
    """

    def __init__(self, training: Patches) -> None:
        self.training = training.cases
        self.rows: list[tuple[int, float, bool]] = []  # a class, its gain in a case, and whether its label is whole
        self.in_training: dict[int, list[bool]] = {}

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda _: self.rows.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: self._measure(*engine.state.output))
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._choose)

    def _measure(self, case: Mapping[str, Any]) -> None:
        classes, label = case["mask"], case["reference"][0]
        for index in range(1, len(case["label_space"])):
            if (wanted := label == index).any():
                box, largest, rest = split_largest(classes, index)
                before, after = (
                    2 * (kept & wanted[box]).sum() / (kept.sum() + wanted.sum()) for kept in (largest | rest, largest)
                )
                self.rows.append((index, float(after - before), _is_whole(label, index)))

    def _choose(self, engine: Engine) -> None:
        rows, chosen = from_all_ranks(self.rows), []
        for index in sorted({row[0] for row in rows}):
            gains, whole = np.array([row[1:] for row in rows if row[0] == index]).T
            helps = gains.mean() >= LEAST_GAIN and gains[gains > 0].sum() >= -GAIN_PER_LOSS * gains[gains < 0].sum()
            if helps and len(labels := [*whole, *self._in_training(index)]) >= LEAST_LABELS and all(labels):
                chosen.append(index)
        engine.state.metric_details["largest_component"] = tuple(chosen)  # type: ignore[attr-defined]

    def _in_training(self, index: int) -> list[bool]:
        """For each training label that has the class, whether it is one component."""
        if index not in self.in_training:
            labels = (self.training.arrays(case)[1][0] for case in range(rank(), len(self.training), world_size()))
            self.in_training[index] = from_all_ranks([_is_whole(label, index) for label in labels if index in label])
        return self.in_training[index]


def _is_whole(label: np.ndarray, index: int) -> bool:
    return not split_largest(label, index)[2].any()
