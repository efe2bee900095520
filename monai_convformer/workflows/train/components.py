"""Learning from the training labels how small a component must be to count as a speck."""

from collections import defaultdict
from functools import cached_property

from ignite.engine import Engine, Events

from monai_convformer.data.components import components
from monai_convformer.data.label_space import UNLABELLED
from monai_convformer.data.patches import Patches
from monai_convformer.utils.distributed import from_all_ranks, rank, world_size

SHARE_OF_SMALLEST = 0.2  # of a class's smallest component in any training label
LEAST_LABELS = 10  # fewer do not show how small a class can be


class ComponentChoice:
    """A validation handler that leaves each class's limit, in voxels, in `state.metric_details["speck_voxels"]`.

    Only training labels are read, so the choice flatters no validation or test score.
    """

    def __init__(self, training: Patches) -> None:
        self.training = training.cases

    def attach(self, engine: Engine) -> None:
        details = engine.state.metric_details  # type: ignore[attr-defined]
        engine.add_event_handler(Events.STARTED, lambda: details.update(speck_voxels=self.limits))

    @cached_property
    def limits(self) -> dict[int, int]:
        labels = (self.training.arrays(case)[1][0] for case in range(rank(), len(self.training), world_size()))
        own = [
            (index, int(sizes.min()))
            for label in labels
            for index, _, _, sizes in components(label)
            if index != UNLABELLED
        ]
        smallest = defaultdict(list)
        for index, size in from_all_ranks(own):
            smallest[index].append(size)
        limits = {i: int(SHARE_OF_SMALLEST * min(sizes)) for i, sizes in smallest.items() if len(sizes) >= LEAST_LABELS}
        return {index: limit for index, limit in sorted(limits.items()) if limit > 1}
