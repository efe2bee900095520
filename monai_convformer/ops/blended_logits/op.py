"""A network's last layer and the blending of its sliding windows, for one plane of a volume."""

from collections.abc import Sequence

from torch import Tensor

from monai_convformer.ops.blended_logits.reference import reference
from monai_convformer.ops.runtime.dispatch import choose_backend, run_kernel


def blended_logits(
    features: Tensor,
    weights: Tensor,
    places: Tensor,
    layers: Tensor,
    bias: Tensor,
    shape: Sequence[int],
    backend: str = "auto",
) -> Tensor:
    """The weighted mean of windows' logits, as (*shape, classes). All is float32 and on the CPU.

    Args:
        features: (windows, rows, columns, channels). A layer turns each of their pixels into a block of logits.
        weights: (windows, rows * block rows, columns * block columns).
        places: (windows, 3) integers: each window's layer, and the row and the column at which it starts. Windows may
            reach beyond the plane, and must cover it.
        layers: (layers, block rows, block columns, channels, classes).
        bias: (classes,).
        shape: of the plane.
    """
    count, rows, columns, channels = features.shape
    expected = (count, rows * layers.shape[1], columns * layers.shape[2]), (count, 3), (channels, len(bias))
    if (found := (weights.shape, places.shape, layers.shape[3:])) != expected:
        raise ValueError(f"Expected weights, places and matrices of {expected}, not {found}.")
    if not 0 <= places[:, 0].min() <= places[:, 0].max() < len(layers):
        raise ValueError(f"Each window's layer must be one of the {len(layers)}.")
    backend = choose_backend("blended_logits", backend, features, 2)
    if backend == "reference":
        return reference(features, weights, places, layers, bias, shape)
    return run_kernel("blended_logits", backend, "forward", features, weights, places, layers, bias, shape)
