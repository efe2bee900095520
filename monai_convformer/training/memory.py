"""A training step's use of main memory."""

from collections.abc import Sequence
from copy import deepcopy
from math import prod

import torch
from torch import Tensor, nn

from monai_convformer.training.precision import autocast

PROBE_SIDE = 32


def saved_bytes(network: nn.Module, image: Tensor) -> int:
    """The activations that a forward pass keeps for the backward pass."""
    sizes = {}

    def count(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        network(image)
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def step_bytes(network: nn.Module, batch_shape: Sequence[int], dtype: torch.dtype | None = None) -> int:
    """A lower bound, in `dtype`: activations, scaled up from a small patch, and the optimiser's share."""
    probe, copy = [batch_shape[1], *(min(side, PROBE_SIDE) for side in batch_shape[2:])], deepcopy(network).train()
    with autocast(torch.device("cpu"), dtype):  # its copies of the weights do not grow with the batch
        once, twice = (saved_bytes(copy, torch.zeros(count, *probe)) for count in (2, 4))
    activations = max(0, twice - once) * prod(batch_shape) // (2 * prod(probe))
    return activations + 3 * sum(parameter.nbytes for parameter in network.parameters())
