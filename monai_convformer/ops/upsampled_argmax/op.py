"""The best class at each voxel of a finer grid."""

from collections.abc import Sequence

from torch import Tensor

from monai_convformer.ops.runtime.dispatch import choose_backend, run_kernel
from monai_convformer.ops.upsampled_argmax.reference import reference


def upsampled_argmax(scores: Tensor, shape: Sequence[int], backend: str = "auto") -> Tensor:
    """The argmax over classes of `scores` (classes, D, H, W), interpolated linearly to `shape`: uint8, on the CPU.

    The interpolated scores are never stored. There may be up to 256 classes.
    """
    if scores.dim() != 4 or len(shape) != 3 or not 0 < len(scores) <= 256:
        raise ValueError(f"Expected up to 256 classes of volumes and three sides, not {scores.shape} and {shape}.")
    scores = scores.float().cpu()
    backend = choose_backend("upsampled_argmax", backend, scores, 3)
    if backend == "reference":
        return reference(scores, shape)
    return run_kernel("upsampled_argmax", backend, "forward", scores.movedim(0, -1), shape)
