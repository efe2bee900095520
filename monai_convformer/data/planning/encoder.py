"""Whether a task starts from a pretrained encoder, and how it uses one. docs/pretrained.md has the measurements."""

import math
from dataclasses import replace

from monai_convformer.data.task import Pretrained, Task
from monai_convformer.networks import Backbone

LEAST_BUDGET = {2: {"iterations": 100, "minutes": 1}, 3: {"iterations": 1_000, "minutes": 10}}  # pictures; slices
LEAST_TOKENS = 64  # in a patch: a smaller one is enlarged


def backbone(depth: int, patch: int, **shape: int) -> Backbone:
    """The last quarter of the layers is left out and the first is frozen, which is quicker and scores no lower."""
    taps = tuple(sorted({math.ceil(depth * twelfths / 12) for twelfths in (5, 7, 9)}))
    return Backbone(**shape, patch=patch, taps=taps, frozen=depth // 4, stride=patch)


DEFAULT = Pretrained(
    name="facebook/dinov2-small",
    revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    licence="apache-2.0",
    backbone=backbone(depth=12, patch=14, width=384, heads=6, hidden=1536, grid=37, extra_tokens=1),
)


def gains_from_encoder(task: Task, iterations: int | None, minutes: float | None) -> bool:
    """Pieces of a larger field, which have a `scale`, gained nothing from it."""
    unit, budget = ("minutes", minutes) if minutes else ("iterations", iterations or task.iterations)
    suits = task.spatial_dims == 2 and not task.scale and task.preset != "paper"
    return suits and budget >= LEAST_BUDGET[task.image_dims][unit]


def with_encoder(task: Task, encoder: Pretrained) -> Task:
    stride = max(1, min(encoder.backbone.stride, math.isqrt(math.prod(task.patch) // LEAST_TOKENS)))
    fitted = encoder.model_copy(update={"backbone": replace(encoder.backbone, stride=stride)})
    return task.model_copy(update={"pretrained": fitted})
