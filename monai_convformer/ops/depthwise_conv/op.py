"""Depth-wise convolution over flattened levels."""

from typing import Any

import torch
from torch import Tensor

from monai_convformer.ops.depthwise_conv.reference import reference
from monai_convformer.ops.runtime.dispatch import (
    check_tensors,
    choose_backend,
    is_exporting,
    needs_custom_op,
    run_kernel,
)
from monai_convformer.ops.runtime.levels import check_levels, flatten_shapes, group_sides

OP = "depthwise_conv"


def depthwise_conv(
    tokens: Tensor, shapes: list[list[int]], weight: Tensor, bias: Tensor | None, backend: str = "auto"
) -> Tensor:
    """Convolves each channel of each level on its own, with stride 1, zero padding and one weight for all levels.

    Args:
        tokens: (B, N, C), the flattened levels one after another.
        shapes: the sides of each level, all 2D or all 3D.
        weight: (C, 1, *kernel), as `nn.ConvNd(C, C, kernel, groups=C)` holds it. Each side of the kernel is 1 or 3.
        bias: (C,) or None.
        backend: "auto", "reference", "numba" or "triton".

    Returns:
        (B, N, C), in the dtype of `tokens`.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
        if not is_exporting():
            return _dispatch(tokens, shapes, weight, bias, backend)
    return reference(tokens, shapes, weight, bias)


def _dispatch(tokens: Tensor, shapes: list[list[int]], weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    backend = choose_backend(OP, backend, tokens, _check(tokens, shapes, weight, bias))
    if backend == "reference" or tokens.numel() == 0:
        return reference(tokens, shapes, weight, bias)
    return (_forward if needs_custom_op(tokens) else _run)(tokens, flatten_shapes(shapes), weight, bias, backend)


def _check(tokens: Tensor, shapes: list[list[int]], weight: Tensor, bias: Tensor | None) -> int:
    check_tensors(tokens=tokens, weight=weight, bias=bias)
    if tokens.dim() != 3:
        raise ValueError(f"tokens must be (B, N, C), not {tuple(tokens.shape)}.")
    dims, channels = check_levels(shapes, tokens.shape[1]), tokens.shape[2]
    if weight.dim() != 2 + dims or weight.shape[:2] != (channels, 1) or any(k not in (1, 3) for k in weight.shape[2:]):
        raise ValueError(f"weight must be ({channels}, 1) and {dims} sides of 1 or 3, not {tuple(weight.shape)}.")
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must be ({channels},) or None, not {tuple(bias.shape)}.")
    return dims


def _run(tokens: Tensor, sides: list[int], weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    return run_kernel(OP, backend, "forward", tokens, group_sides(sides, weight.dim() - 2), weight, bias)


_forward = torch.library.custom_op(f"monai_convformer::{OP}", _run, mutates_args=())


@torch.library.custom_op(f"monai_convformer::{OP}_backward", mutates_args=())
def _backward(
    grad: Tensor, tokens: Tensor, sides: list[int], weight: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    return run_kernel(OP, backend, "backward", grad, tokens, group_sides(sides, weight.dim() - 2), weight)


@_forward.register_fake
def _fake_forward(tokens: Tensor, sides: list[int], weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    return tokens.new_empty(tokens.shape)


@_backward.register_fake
def _fake_backward(grad: Tensor, tokens: Tensor, sides: list[int], weight: Tensor, backend: str) -> tuple[Tensor, ...]:
    return tokens.new_empty(tokens.shape), weight.new_empty(weight.shape), weight.new_empty(weight.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tokens, ctx.sides, weight, bias, ctx.backend = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(tokens, weight)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    tokens, weight = ctx.saved_tensors
    grad_tokens, grad_weight, grad_bias = _backward(grad, tokens, ctx.sides, weight, ctx.backend)
    return grad_tokens, None, grad_weight, grad_bias if ctx.has_bias else None, None


_forward.register_autograd(_gradients, setup_context=_save)
