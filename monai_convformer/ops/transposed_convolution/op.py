"""A transposed convolution whose kernel is its stride."""

import torch
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.ops.runtime.dispatch import is_eager_cpu_work


def transposed_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str = "auto") -> Tensor:
    """Turns each voxel of `x` (B, inputs, *shape) into a block of voxels, by `weight` (inputs, outputs, *block)."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
        if bias is not None and is_eager_cpu_work(backend, x, weight):
            return _by_product(x, weight, bias)
    stride = [int(side) for side in weight.shape[2:]]  # a tracer hands out sizes as tensors
    if len(stride) == 2:
        return F.conv_transpose2d(x, weight, bias, stride)
    return F.conv_transpose3d(x, weight, bias, stride)


def _by_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Blocks do not overlap, so one matrix product makes them all: faster than oneDNN, and channels-last."""
    by_voxel, dims = weight.movedim(1, -1), x.dim() - 2
    blocks = F.linear(x.movedim(1, -1), by_voxel.flatten(1).T, bias.expand(by_voxel.shape[1:]).flatten())
    order = [0, *(axis + shift for axis in range(1, dims + 1) for shift in (0, dims)), -1]
    sides = [side * block for side, block in zip(x.shape[2:], weight.shape[2:], strict=True)]
    return blocks.unflatten(-1, by_voxel.shape[1:]).permute(order).reshape(len(x), *sides, len(bias)).movedim(-1, 1)
