"""Multi-scale deformable attention."""

from torch import Tensor

from monai_convformer.ops.deformable_attention_reference import reference


def deformable_attention(
    value: Tensor, shapes: list[list[int]], locations: Tensor, weights: Tensor, backend: str = "auto"
) -> Tensor:
    return reference(value, shapes, locations, weights)
