"""The logits of a volume with many classes, made plane by plane from what the network's last layer is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from monai_convformer.ops.blended_logits.op import blended_logits


@dataclass(frozen=True)
class WindowLogits:
    """The weighted mean of sliding windows' logits. The last layer is linear, so it can come after the mean.

    That layer turns each voxel of features into a block of voxels, with a matrix for each place in the block.
    """

    features: Sequence[Tensor]  # of each window: (*patch / block, channels)
    starts: np.ndarray  # (windows, 3): negative where the volume was padded
    importance: Tensor  # (*patch): how much each voxel of a window counts
    layer: Tensor  # (*block, channels, classes)
    bias: Tensor
    sides: tuple[int, ...]
    edits: tuple[Callable[[np.ndarray, int, int], None], ...] = ()  # each changes a plane, given its axis and index

    def __len__(self) -> int:
        return len(self.bias)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.sides

    @property
    def nbytes(self) -> int:
        return sum(window.nbytes for window in self.features)

    def is_finite(self) -> bool:
        return all(part.sum(dtype=torch.float32).isfinite() for part in (*self.features, self.layer, self.bias))

    @cached_property
    def survey(self) -> tuple[np.ndarray, float]:
        """The class map, and the lowest logit."""
        classes, lowest = np.empty(self.sides, np.uint8), np.inf
        for index in range(len(classes)):
            values = self.plane(0, index).numpy()
            classes[index], lowest = values.argmax(axis=0), min(lowest, values.min())
        return classes, float(lowest)

    def float(self) -> Tensor:
        """All of them, for what has to see them at once."""
        logits = torch.empty(self.shape)
        for index in range(self.sides[0]):
            logits[:, index] = self.plane(0, index)
        return logits

    def plane(self, axis: int, index: int) -> Tensor:
        """(classes, rows, columns) across `axis`. In memory, the classes are innermost."""
        others = [other for other in range(3) if other != axis]
        importance, layers = self.importance.movedim(axis, 0), self.layer.movedim(axis, 0)
        depths = index - self.starts[:, axis]
        windows = np.flatnonzero((depths >= 0) & (depths < len(importance))).tolist()
        cuts = [self.features[window].select(axis, depths[window] // len(layers)) for window in windows]
        places = torch.from_numpy(np.column_stack([depths % len(layers), self.starts[:, others]])[windows])
        weights, shape = importance[depths[windows]], [self.sides[other] for other in others]
        logits = blended_logits(torch.stack(cuts).float(), weights, places, layers, self.bias, shape).movedim(-1, 0)
        for edit in self.edits:
            edit(logits.numpy()[:, None], axis, index)
        return logits


Logits = Tensor | WindowLogits
