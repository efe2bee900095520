"""Multi-scale deformable attention."""

from typing import Any

import torch
from torch import Tensor

from monai_convformer.ops.deformable_attention.reference import reference
from monai_convformer.ops.runtime.dispatch import (
    check_tensors,
    choose_backend,
    is_exporting,
    needs_custom_op,
    run_kernel,
)
from monai_convformer.ops.runtime.levels import check_levels, flatten_shapes, group_sides

OP = "deformable_attention"


def deformable_attention(
    value: Tensor, shapes: list[list[int]], locations: Tensor, weights: Tensor, backend: str = "auto"
) -> Tensor:
    """For each query and head, a weighted sum of `value` interpolated linearly at a few points of each level.

    Args:
        value: (B, tokens, heads, C), the flattened levels one after another.
        shapes: the sides of each level, all 2D or all 3D.
        locations: (B, Q, heads, levels, points, dims), from 0 to 1 across each level, in tensor axis order. Voxel `i`
            of `n` has its centre at `(i + 0.5) / n`. Outside a level the value is zero, as it is at NaN.
        weights: (B, Q, heads, levels, points).
        backend: "auto", "reference", "numba" or "triton".

    Returns:
        (B, Q, heads * C), in the dtype of `value`.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
        if not is_exporting():
            return _dispatch(value, shapes, locations, weights, backend)
    return reference(value, shapes, locations, weights)


def _dispatch(value: Tensor, shapes: list[list[int]], locations: Tensor, weights: Tensor, backend: str) -> Tensor:
    dims = _check(value, shapes, locations, weights)
    backend = choose_backend(OP, backend, value, dims)
    # Triton's backward pass adds with atomics, and so does grid_sample's everywhere but on the CPU.
    ordered = torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled()
    if backend == "reference" or (backend == "triton" and ordered) or value.numel() * weights.numel() == 0:
        gather = ordered or (value.is_mps and dims == 3)  # MPS lacks the backward pass of a 3D grid_sample
        return reference(value, shapes, locations, weights, gather)
    locations = locations.to(torch.promote_types(value.dtype, torch.float32))
    return (_forward if needs_custom_op(value) else _run)(value, flatten_shapes(shapes), locations, weights, backend)


def _check(value: Tensor, shapes: list[list[int]], locations: Tensor, weights: Tensor) -> int:
    check_tensors(value=value, locations=locations, weights=weights)
    if value.dim() != 4:
        raise ValueError(f"value must be (B, tokens, heads, C), not {tuple(value.shape)}.")
    batch, tokens, heads, _ = value.shape
    dims = check_levels(shapes, tokens)
    if locations.dim() != 6 or tuple(locations.shape[i] for i in (0, 2, 3, 5)) != (batch, heads, len(shapes), dims):
        wanted = f"(B={batch}, Q, heads={heads}, levels={len(shapes)}, points, dims={dims})"
        raise ValueError(f"locations must be {wanted}, not {tuple(locations.shape)}.")
    if weights.shape != locations.shape[:-1]:
        raise ValueError(f"weights must be {tuple(locations.shape[:-1])}, like locations, not {tuple(weights.shape)}.")
    return dims


def _run(value: Tensor, sides: list[int], locations: Tensor, weights: Tensor, backend: str) -> Tensor:
    return run_kernel(OP, backend, "forward", value, group_sides(sides, locations.shape[-1]), locations, weights)


_forward = torch.library.custom_op(f"monai_convformer::{OP}", _run, mutates_args=())


@torch.library.custom_op(f"monai_convformer::{OP}_backward", mutates_args=())
def _backward(
    grad: Tensor, value: Tensor, sides: list[int], locations: Tensor, weights: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    return run_kernel(OP, backend, "backward", grad, value, group_sides(sides, locations.shape[-1]), locations, weights)


@_forward.register_fake
def _fake_forward(value: Tensor, sides: list[int], locations: Tensor, weights: Tensor, backend: str) -> Tensor:
    return value.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])


@_backward.register_fake
def _fake_backward(
    grad: Tensor, value: Tensor, sides: list[int], locations: Tensor, weights: Tensor, backend: str
) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (value, locations, weights))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    value, ctx.sides, locations, weights, ctx.backend = inputs
    ctx.save_for_backward(value, locations, weights)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    value, locations, weights = ctx.saved_tensors
    grad_value, grad_locations, grad_weights = _backward(grad, value, ctx.sides, locations, weights, ctx.backend)
    return grad_value, None, grad_locations, grad_weights, None


_forward.register_autograd(_gradients, setup_context=_save)
