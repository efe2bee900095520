"""A convolution with its batch norm folded into the weights, and oneDNN's own leaky ReLU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from monai_convformer.ops.convolution.reference import is_within_kernel
from monai_convformer.ops.runtime.dispatch import is_eager_cpu_work

MOST_INPUTS = 128  # wider 3D layers are quicker by Winograd's method

_folded: ContextVar[dict[nn.Module, tuple[Tensor, Tensor]] | None] = ContextVar("folded", default=None)


@contextmanager
def fixed_weights() -> Iterator[None]:
    """A promise that no weights change meanwhile, so that this thread can fold each layer once."""
    token = _folded.set({})
    try:
        yield
    finally:
        _folded.reset(token)


def can_fold(x: Tensor, conv: Any, norm: nn.Module, backend: str) -> bool:
    return (
        is_eager_cpu_work(backend, x)
        and _folded.get() is not None
        and torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        and getattr(norm, "running_var", None) is not None
        and not (norm.training or torch.is_grad_enabled())
        and type(x) is Tensor
        and (x.dim() == 4 or conv.in_channels <= MOST_INPUTS)
        and not is_within_kernel(x, conv.weight)
    )


def folded_conv(x: Tensor, conv: Any, norm: Any, slope: float) -> Tensor:
    """`LeakyReLU(norm(conv(x)))` in bfloat16, where `can_fold`. Those layers are its reference."""
    known = _folded.get()
    assert known is not None
    if conv not in known:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight = conv.weight * scale.view(-1, *[1] * (x.dim() - 1))
        known[conv] = weight.bfloat16(), norm.bias - norm.running_mean * scale
    return torch.ops.mkldnn._convolution_pointwise(
        x.bfloat16(), *known[conv], conv.padding, conv.stride, conv.dilation, 1, "leaky_relu", [slope], ""
    )
