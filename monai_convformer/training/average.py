"""A moving average of the weights, which is what gets validated and saved."""

from copy import deepcopy

import torch
from torch import nn


class WeightAverage:
    """`network` is the averaged copy. With a `decay` of 0 it follows the trained network exactly."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network, self.decay = deepcopy(network).requires_grad_(False), decay
        self._average, self._trained = (
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (self.network, network)
        )

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Early on the memory is a tenth of the steps so far, so that the random start is soon forgotten."""
        torch._foreach_lerp_(self._average, self._trained, 1 - min(self.decay, (step - 1) / (step + 9)))
