"""One update of the weights."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from monai_convformer.networks import ConvFormer
from monai_convformer.training.loss import DeepDiceCELoss, for_deep_supervision, scales
from monai_convformer.training.optimizers import Muon
from monai_convformer.training.precision import autocast, half_type
from monai_convformer.training.replay import Replay
from monai_convformer.training.shared_norm import share_statistics
from monai_convformer.utils.distributed import is_distributed
from monai_convformer.utils.errors import first_line, is_out_of_memory

logger = logging.getLogger(__name__)

MOST_GRADIENT_NORM = 12.0


class TrainingStep:
    """Forward, backward and update, in mixed precision where that is faster, and over all ranks under torchrun.

    With `replay`, one GPU records the forward and backward pass as a CUDA graph, so batches must keep their shape.
    By default it does wherever that is known to be safe.
    """

    def __init__(
        self,
        network: nn.Module,
        loss_function: Callable[..., Tensor],
        optimizer: torch.optim.Optimizer,
        inferer: Callable[..., Any] = lambda image, network: network(image),
        amp: bool = True,
        compile: bool = False,
        replay: bool | None = None,
    ) -> None:
        self.parameters, self.optimizer = list(network.parameters()), optimizer
        self.dtype = half_type(network) if amp else None
        if isinstance(optimizer, Muon) and self.dtype == torch.bfloat16:
            optimizer.dtype = self.dtype
        self.scaler = torch.amp.GradScaler(enabled=self.dtype == torch.float16)
        if isinstance(loss_function, nn.Module):
            loss_function.to(self.parameters[0].device)
        self.statistics = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
        self.backup = [buffer.clone() for buffer in self.statistics]
        self.logits: Tensor | None = None  # the finest output of the latest step
        self.gradients: Callable[..., list[Tensor]] = self._gradients
        if _is_replayable(network, loss_function) if replay is None else replay:
            self.gradients = Replay(self._gradients)
        if is_distributed():
            idle_heads = not getattr(network, "deep_supervision", True)
            network = DistributedDataParallel(share_statistics(network), find_unused_parameters=idle_heads)
        self.network, self.loss_function, self.inferer = network.train(), for_deep_supervision(loss_function), inferer
        self._uncompiled = (self.network, self.loss_function) if compile else None
        if compile:
            self.network = torch.compile(network, dynamic=False)  # type: ignore[assignment]
            self.loss_function = torch.compile(self.loss_function, dynamic=False)

    def __call__(self, image: Tensor, label: Tensor, *known: Tensor) -> float | None:
        """The loss, or None where a gradient was not finite and the network was left as it was."""
        _copy(self.backup, self.statistics)
        self.logits = None
        with _searching_algorithms():
            loss, self.logits, *gradients = self.gradients(image, label, *known)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([gradient for gradient in gradients if gradient is not None], foreach=True)
        value, size = torch.stack([loss, norm]).tolist()  # the step's one wait for the device
        if finite := math.isfinite(size):
            if size > MOST_GRADIENT_NORM:
                nn.utils.clip_grads_with_norm_(self.parameters, MOST_GRADIENT_NORM, norm, foreach=True)
            self.optimizer.step()
        else:
            _copy(self.statistics, self.backup)
        self.scaler.update()
        return value if finite else None

    def _gradients(self, image: Tensor, label: Tensor, *known: Tensor) -> list[Any]:
        """The loss and the finest logits, then each parameter's gradient."""
        for parameter in self.parameters:
            parameter.grad = None
        uncompiled, self._uncompiled = self._uncompiled, None  # compiling happens in the first step
        try:
            with autocast(image.device, self.dtype):
                logits = self.inferer(image, self.network)
            loss = self.loss_function(logits, label, *known)
            self.scaler.scale(loss).backward()
        except Exception as error:
            if uncompiled is None or is_out_of_memory(error):
                raise
            logger.warning(f"Training goes on without torch.compile, which failed here: {first_line(error)}")
            self.network, self.loss_function = uncompiled
            _copy(self.statistics, self.backup)
            return self._gradients(image, label, *known)
        return [loss.detach(), scales(logits, label)[0].detach(), *(parameter.grad for parameter in self.parameters)]


@contextmanager
def _searching_algorithms() -> Iterator[None]:
    """Every patch has one shape, so cuDNN's search is paid once."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before or not torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _is_replayable(network: nn.Module, loss_function: Callable[..., Tensor]) -> bool:
    """Only our own parts are known to launch the same kernels every time, and to leave the host out of it."""
    return (
        (type(network), type(loss_function)) == (ConvFormer, DeepDiceCELoss)
        and next(network.parameters()).is_cuda
        and not any(getattr(module, "checkpointing", False) for module in network.modules())
        and not is_distributed()
        and not torch.are_deterministic_algorithms_enabled()
    )


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
