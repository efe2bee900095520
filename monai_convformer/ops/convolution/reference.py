"""Convolution in plain PyTorch: the oracle for the kernel, what runs wherever it does not, and what is exported."""

from torch import Tensor
from torch.nn import functional as F


def reference(x: Tensor, weight: Tensor, stride: list[int], pad_first: bool = False) -> Tensor:
    # int() because a tracer hands out sizes as tensors, and a convolution's settings must be constants.
    padding = [int(side) // 2 for side in weight.shape[2:]]
    if pad_first:
        x, padding = F.pad(x, [padding[-1 - i // 2] for i in range(2 * len(padding))]), [0] * len(padding)
    if len(stride) == 2:
        return F.conv2d(x, weight, None, stride, padding)
    return F.conv3d(x, weight, None, stride, padding)
