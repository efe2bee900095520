"""One update of the weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..distributed import is_distributed
from .precision import autocast, half_type
from .shared_norm import share_statistics

MOST_GRADIENT_NORM = 12.0


class TrainingStep:
    """Forward, backward and update, in mixed precision on a GPU and over all ranks under torchrun."""

    def __init__(
        self,
        network: nn.Module,
        loss_function: Callable[..., Tensor],
        optimizer: torch.optim.Optimizer,
        inferer: Callable[..., Any] = lambda image, network: network(image),
        amp: bool = True,
        compile: bool = False,
    ) -> None:
        self.parameters, self.optimizer = list(network.parameters()), optimizer
        self.dtype = half_type(self.parameters[0].device) if amp else None
        self.scaler = torch.amp.GradScaler(enabled=self.dtype == torch.float16)
        self.statistics = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
        self.backup = [buffer.clone() for buffer in self.statistics]
        if self.parameters[0].is_cuda and not torch.are_deterministic_algorithms_enabled():
            torch.backends.cudnn.benchmark = True  # every patch has one shape, so the search is paid once
        if is_distributed():
            network = DistributedDataParallel(share_statistics(network), broadcast_buffers=False)
        self.network, self.loss_function, self.inferer = network.train(), loss_function, inferer
        if compile:
            self.network = torch.compile(network, dynamic=False)  # type: ignore[assignment]
            self.loss_function = torch.compile(loss_function, dynamic=False)

    def __call__(self, image: Tensor, label: Tensor) -> float | None:
        """The loss, or None where a gradient was not finite and the network was left as it was."""
        _copy(self.backup, self.statistics)
        self.optimizer.zero_grad()
        with autocast(self.dtype):
            logits = self.inferer(image, self.network)
        loss = self.loss_function(logits, label)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.parameters, MOST_GRADIENT_NORM, foreach=True)
        value, finite = torch.stack([loss.detach(), norm.isfinite()]).tolist()  # the step's one wait for the device
        if finite:
            self.optimizer.step()
        else:
            _copy(self.statistics, self.backup)
        self.scaler.update()
        return value if finite else None


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
