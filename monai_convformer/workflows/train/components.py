"""Learning from the training labels how small a component must be to count as a speck."""

from collections import defaultdict
from functools import cached_property

from ignite.engine import Engine, Events

from monai_convformer.data.components import components
from monai_convformer.data.label_space import UNLABELLED
from monai_convformer.data.patches import Patches
from monai_convformer.utils.distributed import from_all_ranks, rank, world_size

SHARE_OF_SMALLEST = 0.2  # of the smallest that any training label has
LEAST_LABELS = 10  # fewer do not show how small a class can be


class ComponentChoice:
    """A validation handler that leaves each class's limits, in voxels, in `state.metric_details["specks"]`.

    Only training labels are read, so the choice flatters no validation or test score.
    """

    def __init__(self, training: Patches) -> None:
        self.training = training.cases

    def attach(self, engine: Engine) -> None:
        details = engine.state.metric_details  # type: ignore[attr-defined]
        engine.add_event_handler(Events.STARTED, lambda: details.update(specks=self.limits))

    @cached_property
    def limits(self) -> dict[str, dict[int, int]]:
        """As a run's record names them."""
        cases = from_all_ranks([*map(self._sizes, range(rank(), len(self.training), world_size()))])
        pieces, wholes = defaultdict(list), defaultdict(list)
        for sizes, _ in cases:
            for index, (smallest, total) in sizes.items():
                pieces[index].append(smallest)
                wholes[index].append(total)
        # An empty label shows no missing structure: in a task of one class, the only finding must stay.
        missing = {index for sizes, is_complete in cases if sizes and is_complete for index in wholes.keys() - sizes}
        return {"speck_voxels": _limits(pieces), "trace_voxels": _limits({index: wholes[index] for index in missing})}

    def _sizes(self, case: int) -> tuple[dict[int, tuple[int, int]], bool]:
        """Each class's smallest component and whole size, and whether a class that the label lacks is truly absent."""
        _, label, _, known = self.training.arrays(case)
        sizes = {index: (int(own.min()), int(own.sum())) for index, _, _, own in components(label[0])}
        return sizes, sizes.pop(UNLABELLED, None) is None and bool(known.all())


def _limits(sizes: dict[int, list[int]]) -> dict[int, int]:
    limits = {index: int(SHARE_OF_SMALLEST * min(own)) for index, own in sizes.items() if len(own) >= LEAST_LABELS}
    return {index: limit for index, limit in sorted(limits.items()) if limit > 1}
