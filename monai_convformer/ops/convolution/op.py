"""Convolution with zero padding, by Winograd's method where that is faster."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import wrap_torch_function

from monai_convformer.ops.convolution.reference import reference
from monai_convformer.ops.runtime.dispatch import LANES, run_kernel, runs_on_numba

OP = "convolution"
LEAST_VOXELS = {2: 128, 3: 256}  # by the axes convolved; with fewer, transforming the weights costs more than it saves


def convolution(x: Tensor, weight: Tensor, stride: list[int], backend: str = "auto") -> Tensor:
    """A 2D or 3D convolution without a bias, padded with zeros by half of each odd side of the kernel.

    Args:
        x: (B, inputs, *shape), fastest if channels-last.
        weight: (outputs, inputs, *kernel).
        stride: along each axis.
        backend: "auto" and "numba" use the kernel for what it suits. All else is left to torch.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
        if runs_on_numba(OP, backend, x, weight) and _suits(x, weight, stride):
            return _winograd(x, weight)
    return reference(x, weight, stride)


def _suits(x: Tensor, weight: Tensor, stride: list[int]) -> bool:
    outputs, inputs, *kernel = weight.shape
    return (
        stride == [1] * len(kernel)
        and weight.dtype == torch.float32
        and sorted(kernel) in ([3, 3], [1, 3, 3], [3, 3, 3])
        and outputs % LANES == inputs % LANES == 0
        and (x.dim(), x.shape[1]) == (weight.dim(), inputs)
        and x.numel() >= LEAST_VOXELS[kernel.count(3)] * inputs
        and (kernel.count(3) == 3 or not torch.is_autocast_enabled("cpu"))  # in a plane, bfloat16 saves as much
    )


@wrap_torch_function(lambda x, weight: (x, weight))  # a MetaTensor stays one
def _winograd(x: Tensor, weight: Tensor) -> Tensor:
    if x.dim() == 4:
        return _Winograd.apply(x.movedim(1, -1)[:, None], weight.movedim(1, -1)[:, None])[:, 0].movedim(-1, 1)
    order = [0, *sorted((2, 3, 4), key=weight.size), 1]  # an axis of thick slices goes first
    return _Winograd.apply(x.permute(order), weight.permute(order)).movedim([0, 1, 2, 3, 4], order)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return run_kernel(OP, "numba", "forward", x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return run_kernel(OP, "numba", "backward", grad, *ctx.saved_tensors)
