"""What the Triton kernels share: how level shapes reach them, and the width of their offsets."""

import triton
import triton.language as tl
from torch import Tensor

from monai_convformer.ops.runtime.levels import Shapes

# 32-bit offsets save registers and arithmetic, so 64 bits are used only from this many elements on.
# Half the 32-bit range leaves room for the last block, which runs past the end.
WIDE_FROM = 2**30


def index_type(*tensors: Tensor) -> tl.dtype:
    return tl.int64 if max(tensor.numel() for tensor in tensors) >= WIDE_FROM else tl.int32


def level_sides(shapes: Shapes) -> tuple[tuple[float, ...], ...]:
    """Shapes as kernel arguments, which need no copy to the device.

    Floats, because Triton compiles anew whenever an integer in a tuple becomes 1 or a multiple of 16.
    """
    return tuple(tuple(float(side) for side in shape) for shape in shapes)


@triton.jit
def level_size(sides: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    size = tl.cast(sides[0], INDEX)
    for axis in tl.static_range(1, len(sides)):
        size *= tl.cast(sides[axis], INDEX)
    return size
