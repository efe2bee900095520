"""Convolution in plain PyTorch: the oracle for the kernel, what runs wherever it does not, and what is exported."""

import torch
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.ops.runtime.dispatch import is_exporting


def reference(x: Tensor, weight: Tensor, stride: list[int], bias: Tensor | None = None, groups: int = 1) -> Tensor:
    # int() because a tracer hands out sizes as tensors, and a convolution's settings must be constants.
    padding = [int(side) // 2 for side in weight.shape[2:]]
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
        if x.is_cpu and not is_exporting() and is_within_kernel(x, weight):
            x, padding = F.pad(x, [padding[-1 - i // 2] for i in range(2 * len(padding))]), [0] * len(padding)
    if len(stride) == 2:
        return F.conv2d(x, weight, bias, stride, padding, groups=groups)
    return F.conv3d(x, weight, bias, stride, padding, groups=groups)


def is_within_kernel(x: Tensor, weight: Tensor) -> bool:
    """On maps this small, oneDNN's own padding gives wrong gradients or crashes, as of torch 2.13."""
    return any(side <= reach > 1 for side, reach in zip(x.shape[2:], weight.shape[2:], strict=True))
