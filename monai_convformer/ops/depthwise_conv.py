"""Depth-wise convolution over flattened levels."""

from torch import Tensor

from monai_convformer.ops.depthwise_conv_reference import reference


def depthwise_conv(
    tokens: Tensor, shapes: list[list[int]], weight: Tensor, bias: Tensor | None, backend: str = "auto"
) -> Tensor:
    return reference(tokens, shapes, weight, bias)
