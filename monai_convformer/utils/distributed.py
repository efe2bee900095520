"""Several processes under torchrun. With one process each function does the obvious thing."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from monai_convformer.utils.errors import UserError, user_error

Value = TypeVar("Value")

PATIENCE = timedelta(hours=6)  # the other ranks wait while the first reads a large dataset


def join_ranks(device: torch.device) -> None:
    """Start the process group that torchrun describes: NCCL on GPUs if torch has it, and gloo otherwise."""
    if "RANK" in os.environ and not is_distributed():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, timeout=PATIENCE)


def refuse_lone_rank() -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_distributed():
        raise UserError("Under torchrun, add configs/multi_gpu_train.json to the list in --config_file.")


def leave_ranks() -> None:
    if is_distributed():
        dist.barrier()
        dist.destroy_process_group()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def from_first_rank(compute: Callable[[], Value]) -> Value:
    """Call `compute` on rank 0 alone and hand every rank its result, or the user's mistake that it met."""
    if not is_distributed():
        return compute()
    outcome: list[Any] = [None, None]
    try:
        outcome[0] = compute() if rank() == 0 else None
    except Exception as error:
        if user_error(error) is None:
            raise
        outcome[1] = str(user_error(error))
    dist.broadcast_object_list(outcome)
    result, mistake = outcome
    if mistake is not None:
        raise UserError(mistake)
    return result


def from_all_ranks(items: list[Value]) -> list[Value]:
    if not is_distributed():
        return items
    shares: list[Any] = [None] * world_size()
    dist.all_gather_object(shares, items)
    return [item for share in shares for item in share]


def largest_over_ranks(values: list[float], device: torch.device) -> list[float]:
    if not is_distributed():
        return values
    shared = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _SumOverRanks.forward(ctx, gradient)


def sum_over_ranks(values: Tensor) -> Tensor:
    """Differentiable."""
    return _SumOverRanks.apply(values) if is_distributed() else values
