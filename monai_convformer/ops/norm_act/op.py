"""Batch normalisation, a leaky ReLU and a residual connection as one step."""

from typing import Any

import torch
from monai.networks.layers import Norm
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import wrap_torch_function

from monai_convformer.ops.runtime.dispatch import LANES, run_kernel, runs_on_numba

OP = "norm_act"


class NormAct(nn.Module):
    """`skip + LeakyReLU(BatchNorm(x))`. Its own two layers, named as in MONAI's `ADN`, are the reference."""

    def __init__(self, dims: int, width: int, backend: str = "auto") -> None:
        super().__init__()
        self.N, self.A, self.backend = Norm[Norm.BATCH, dims](width), nn.LeakyReLU(inplace=True), backend

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
            if runs_on_numba(OP, self.backend, x) and _suits(x, skip, self.N):
                return _fused(x, skip, self.N, self.A.negative_slope)
        x = self.A(self.N(x))
        return x if skip is None else skip + x


def _suits(x: Tensor, skip: Tensor | None, norm: nn.Module) -> bool:
    """Not a norm that was swapped for one over several processes, or whose statistics were set up otherwise."""
    return (
        isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d)
        and norm.momentum is not None
        and norm.track_running_stats
        and norm.weight.dtype == torch.float32
        and x.numel() > x.shape[1] == norm.num_features
        and norm.num_features % LANES == 0
        and (skip is None or (skip.shape, skip.dtype) == (x.shape, x.dtype))
    )


@wrap_torch_function(lambda x, *_: (x,))  # a MetaTensor stays one
def _fused(x: Tensor, skip: Tensor | None, norm: Any, slope: float) -> Tensor:
    voxels = x.movedim(1, -1).contiguous()
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        with torch.no_grad():
            mean, variance = run_kernel(OP, "numba", "moments", voxels.flatten(0, -2))
            count = x.numel() // x.shape[1]
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
            norm.num_batches_tracked += 1
    added = None if skip is None else skip.movedim(1, -1)
    spread = (variance + norm.eps).sqrt()
    return _NormAct.apply(voxels, added, norm.weight, norm.bias, mean, spread, slope, norm.training).movedim(-1, 1)


class _NormAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, skip, weight, bias, mean, spread, slope, ctx.of_batch = inputs
        constants = torch.stack([mean, weight / spread, bias, torch.full_like(bias, slope)])
        ctx.save_for_backward(x, constants, spread)
        rows = x.flatten(0, -2)
        return run_kernel(
            OP, "numba", "forward", rows, rows[:0] if skip is None else skip.flatten(0, -2), constants
        ).view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, constants, spread = ctx.saved_tensors
        grad = grad.contiguous()
        rows = grad.flatten(0, -2), x.flatten(0, -2)
        grad_x, *of_norm = run_kernel(OP, "numba", "backward", *rows, constants, spread, ctx.of_batch)
        return grad_x.view_as(x), grad if ctx.needs_input_grad[1] else None, *of_norm, None, None, None, None
