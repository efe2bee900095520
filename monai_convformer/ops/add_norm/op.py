"""A residual connection and layer normalisation as one step."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from monai_convformer.ops.runtime.dispatch import LANES, run_kernel, runs_on_numba

OP = "add_norm"


def add_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float, backend: str = "auto") -> Tensor:
    """`LayerNorm(x + update)` over the last axis, in the precision of `x`: autocast would double all that follows."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
        if runs_on_numba(OP, backend, x, update) and _suits(x, update, weight):
            return _AddNorm.apply(x, update, weight, bias, eps)
    return F.layer_norm(x + update, [int(weight.size(0))], weight, bias, eps).to(x.dtype)


def _suits(x: Tensor, update: Tensor, weight: Tensor) -> bool:
    alike = x.shape == update.shape and x.shape[-1:] == weight.shape
    return alike and len(weight) % LANES == 0 and weight.dtype == torch.float32


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out, moments = run_kernel(OP, "numba", "forward", x, update, weight, bias, eps)
        ctx.save_for_backward(x, update, weight, moments)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_sum, grad_weight, grad_bias = run_kernel(OP, "numba", "backward", grad, *ctx.saved_tensors)
        return grad_sum, grad_sum, grad_weight, grad_bias, None
