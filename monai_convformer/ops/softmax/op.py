"""A softmax over a short last axis, which torch does not vectorise on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from monai_convformer.ops.runtime.dispatch import run_kernel, runs_on_numba

OP = "softmax"


def softmax(x: Tensor, backend: str = "auto") -> Tensor:
    """`x.softmax(-1)`. The CPU's kernel gives float32."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
        if runs_on_numba(OP, backend, x):
            return _Softmax.apply(x)
    return x.softmax(dim=-1)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(out := run_kernel(OP, "numba", "forward", x))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return run_kernel(OP, "numba", "backward", grad, *ctx.saved_tensors)
