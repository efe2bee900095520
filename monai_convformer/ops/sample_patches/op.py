"""An image and its label, sampled on one grid."""

import torch
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.ops.runtime.dispatch import run_kernel, runs_on_numba

OP = "sample_patches"


def sample_patches(image: Tensor, label: Tensor, grid: Tensor, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """`image` interpolated linearly, and the nearest voxels of `label`. Both are zero beyond their edges.

    Args:
        image: (B, channels, *shape), in float32.
        label: (B, 1, *shape).
        grid: (B, dims, *patch), from -1 to 1 across the image, in tensor axis order.
        backend: "auto" and "numba" use the CPU's kernel for what it suits.
    """
    suits = label.dtype == torch.uint8 and label.shape == (len(image), 1, *image.shape[2:]) and not image.requires_grad
    if suits and runs_on_numba(OP, backend, image):
        return run_kernel(OP, "numba", "forward", image, label, grid)
    grid = grid.flip(1).movedim(1, -1)  # grid_sample reads the last axis first
    nearest = F.grid_sample(label.float(), grid, "nearest", align_corners=False).to(label.dtype)
    return F.grid_sample(image, grid, "bilinear", align_corners=False), nearest
