"""From logits and a label to the sums that Dice and cross-entropy are made of."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from monai_convformer.ops.dice_sums.reference import alike, reference
from monai_convformer.ops.runtime.dispatch import run_kernel, runs_on_numba

OP = "dice_sums"
MOST_CLASSES = 255  # the kernel reads labels as bytes


def dice_sums(
    logits: Tensor, label: Tensor, drawn: Tensor | None = None, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The mean cross-entropy, and (2, B, structures): each structure's soft overlap, and its two sizes added up.

    Args:
        logits: (B, classes, *shape), fastest if channels-last.
        label: (B, 1, *shape), the class of each voxel.
        drawn: (B, structures, classes), 1 for the classes that make up a structure which that sample has drawn. A
            voxel's likelihood is then that of all classes that agree with what was drawn, and a label beyond the
            classes marks a voxel that does not count. By default, each class but the first is a structure.
        backend: "auto" and "numba" use the CPU's kernel for what it suits.
    """
    batch, classes, *shape = logits.shape
    if label.shape != (batch, 1, *shape):
        raise ValueError(f"label must be {(batch, 1, *shape)}, like the logits, not {tuple(label.shape)}.")
    if not runs_on_numba(OP, backend, logits) or classes > MOST_CLASSES:
        return reference(logits, label, drawn)
    if drawn is None:
        drawn = torch.eye(classes)[1:].expand(batch, -1, -1)
    voxels = logits.movedim(1, -1).flatten(1, -2)
    surprise, confusion = _Confusion.apply(voxels, label.flatten(1).to(torch.uint8), alike(drawn))
    sizes = confusion.detach().sum(dim=2)
    overlap = (drawn @ confusion * drawn).sum(dim=2)
    both = (drawn * (confusion.sum(dim=1) + sizes)[:, None]).sum(dim=2)
    return surprise / sizes.sum().clamp(min=1), torch.stack([overlap, both])


class _Confusion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        return run_kernel(OP, "numba", "forward", *inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return run_kernel(OP, "numba", "backward", *grads, *ctx.saved_tensors), None, None
