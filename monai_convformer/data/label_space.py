"""What a task's labels mean: from stored values to the network's outputs, and back."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from monai_convformer.data.files import Labels, to_classes
from monai_convformer.data.files.outlines import filled
from monai_convformer.data.task import Task
from monai_convformer.ops import upsampled_argmax

CERTAIN = 20.0  # a lead in logits that leaves the other classes no probability to speak of


class LabelSpace:
    """Classes exclude each other, and class 0 is the background. The network has one output for each.

    A *class map* holds each voxel's class as uint8. *Scores* are (classes, *spatial): logits, or anything that ranks
    the classes as they do.
    """

    def __init__(self, task: Task) -> None:
        self.names, self.values, self.aliases = task.class_names, [*task.labels.values()], task.label_aliases
        self.is_binary = task.image_dims == 2 and len(self.names) == 2
        self.fills_outlines = task.outlines == "fill"

    def __len__(self) -> int:
        return len(self.names)

    @property
    def structures(self) -> list[str]:
        """The classes that are scored and measured, numbered from 1."""
        return self.names[1:]

    def encode(self, labels: Labels) -> np.ndarray:
        """The class map of a label file's values."""
        classes = to_classes(labels, self.values, self.names, self.aliases, self.is_binary)
        return filled(classes) if self.fills_outlines else classes

    def stored(self, classes: np.ndarray) -> np.ndarray:
        """A class map in the dataset's own label values."""
        return np.array(self.values, np.min_scalar_type(max(self.values)))[classes]

    def activate(self, logits: Tensor) -> Tensor:
        return logits.float().softmax(0)

    def entropy(self, probabilities: Tensor) -> Tensor:
        """(1, *spatial), from 0 where one class is certain to 1 where all are equally likely."""
        return torch.special.entr(probabilities).sum(0, keepdim=True) / math.log(len(self))

    def mean(self, logits: Tensor, count: int, other: Tensor) -> Tensor:
        """The logits of the mean probabilities, from those of `count` models and one more model's."""
        total = logits.float().log_softmax(0) + math.log(count)
        return torch.logaddexp(total, other.to(total).log_softmax(0), out=total).log_softmax(0)

    def decide(self, scores: Tensor) -> np.ndarray:
        """The class map. One channel is a class map already, as stock post-processing may have made it."""
        scores = scores.as_subclass(Tensor)
        classes = scores[0] if len(scores) == 1 else scores.max(dim=0).indices  # several times faster than argmax
        return classes.to(torch.uint8).cpu().numpy()

    def decide_resized(self, scores: Tensor, shape: Sequence[int]) -> np.ndarray:
        """The class map of 3D `scores` once they are interpolated to `shape`, without the memory for that."""
        return upsampled_argmax(scores, [*shape]).numpy()

    def as_scores(self, prediction: Tensor) -> Tensor:
        """Scores as they are, and a class map of one channel as one-hot scores."""
        if len(prediction) > 1:
            return prediction
        return torch.cat([prediction == index for index in range(len(self))]).float()

    def background_at(self, scores: Tensor, where: Tensor) -> Tensor:
        scores = scores.masked_fill(where, 0)
        scores[0].masked_fill_(where, CERTAIN)
        return scores
