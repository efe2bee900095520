"""Weights that go only part of the way from a trained model to its fine-tuning."""

import torch
from torch import nn

from monai_convformer.training.average import WeightAverage


class PartWay(WeightAverage):
    """Averages the point that lies a `share` of the way from the weights that `network` has now to its later ones.

    A few cases pull a model towards their own oddities, and the way back keeps most of what they share.
    """

    def __init__(self, network: nn.Module, decay: float, share: float) -> None:
        super().__init__(network, decay)
        self.share, self._ends = share, self._trained
        self._starts, self._trained = ([tensor.clone() for tensor in self._ends] for _ in range(2))

    @torch.no_grad()
    def update(self, step: int) -> None:
        torch._foreach_copy_(self._trained, self._starts)
        torch._foreach_lerp_(self._trained, self._ends, self.share)
        super().update(step)
