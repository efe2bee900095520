"""A softmax on the CPU, with a whole row in one vector."""

import functools

import numpy as np
import torch
from torch import Tensor

from monai_convformer.ops.runtime.cpu import Kernel, kernel, launch
from monai_convformer.ops.runtime.vectors import decay, divide, largest, load, multiply, store, subtract, total

Array = np.ndarray


def forward(x: Tensor) -> Tensor:
    out, lanes = torch.empty_like(x, dtype=torch.float32), x.shape[-1]
    launch(_kernels(lanes)[0], x.numel() // lanes, x.view(-1, lanes), out.view(-1, lanes))
    return out


def backward(grad: Tensor, out: Tensor) -> Tensor:
    grad_x, lanes = torch.empty_like(out), out.shape[-1]
    launch(_kernels(lanes)[1], out.numel() // lanes, *(part.view(-1, lanes) for part in (grad, out, grad_x)))
    return grad_x


@functools.cache
def _kernels(lanes: int) -> tuple[Kernel, Kernel]:
    @kernel(lanes)
    def share_out(start: int, stop: int, x: Array, out: Array) -> None:
        for i in range(start, stop):
            powers = decay(subtract(load(x, (i, 0), lanes), largest(load(x, (i, 0), lanes))))
            store(out, (i, 0), divide(powers, total(powers)))

    @kernel(lanes)
    def differentiate(start: int, stop: int, grad: Array, out: Array, grad_x: Array) -> None:
        for i in range(start, stop):
            outer, shares = load(grad, (i, 0), lanes), load(out, (i, 0), lanes)
            store(grad_x, (i, 0), multiply(shares, subtract(outer, total(multiply(outer, shares)))))

    return share_out, differentiate
