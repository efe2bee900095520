"""A class map made block by block, where the logits of a whole image would not fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod

import numpy as np
import torch
from torch import Tensor

MOST_LOGITS = 2**27  # classes times voxels: half a GiB, of which sliding windows need a few copies


def by_blocks(decide: Callable[[Tensor], np.ndarray], image: Tensor, classes: int, patch: Sequence[int]) -> Tensor:
    """The (1, *shape) class map of `image`, from `decide` on overlapping blocks of at least one `patch`."""
    shape, patch = image.shape[1:], [1] * (image.dim() - 1 - len(patch)) + [*patch]
    block = [*shape]
    while classes * prod(block) > MOST_LOGITS and (axes := [a for a, side in enumerate(patch) if block[a] > side]):
        axis = max(axes, key=lambda axis: block[axis] / patch[axis])
        block[axis] = max(patch[axis], block[axis] * 7 // 8)
    mask = np.empty(shape, np.uint8)
    for parts in product(*map(_cuts, shape, block, patch)):
        seen, kept, within = zip(*parts, strict=True)
        mask[kept] = decide(image[:, *seen])[within]
    return torch.from_numpy(mask)[None]


def _cuts(side: int, block: int, patch: int) -> Iterator[tuple[slice, slice, slice]]:
    """Along one axis: each block, and its middle, which is kept, in the image and within the block."""
    margin = patch // 8 if block < side else 0
    for first in range(0, side, step := block - 2 * margin):
        start, last = min(max(first - margin, 0), side - block), min(first + step, side)
        yield slice(start, start + block), slice(first, last), slice(first - start, last - start)
