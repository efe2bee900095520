"""Sampling on the CPU. A run of points is located at once, one to a vector lane, and then read point by point."""

import functools
import math

import numpy as np
from torch import Tensor

from monai_convformer.ops.runtime.cpu import Kernel, kernel, launch

Array = np.ndarray

RUN = 256  # points


def forward(image: Tensor, label: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    batch, dims, *patch = grid.shape
    outputs = [source.new_empty(*source.shape[:2], *patch) for source in (image, label)]
    sides, flat = np.array(image.shape[2:], np.int32), (part.flatten(2) for part in (image, label, grid, *outputs))
    launch(_kernel(dims), batch * math.ceil(math.prod(patch) / RUN), sides, *flat)
    return outputs[0], outputs[1]


@functools.cache
def _kernel(dims: int) -> Kernel:
    @kernel(dims)
    def sample(
        start: int, stop: int, sides: Array, image: Array, label: Array, grid: Array, out: Array, nearest: Array
    ) -> None:
        # Along each axis, for the voxels before, after and nearest to a point. Those outside the image get no share.
        offsets, shares = np.empty((dims, 3, RUN), np.uint32), np.empty((dims, 3, RUN), np.float32)
        one, zero = np.float32(1), np.float32(0)
        for task in range(start, stop):
            b, part = divmod(task, (grid.shape[2] + RUN - 1) // RUN)
            first, stride = part * RUN, np.int32(1)
            count = min(RUN, grid.shape[2] - first)
            for axis in range(dims - 1, -1, -1):
                points, length = grid[b, axis, first:], np.float32(sides[axis])
                for which in range(3):
                    offset, share = offsets[axis, which], shares[axis, which]
                    for i in range(count):
                        position = ((points[i] + one) * length - one) * np.float32(0.5)
                        voxel = np.rint(position) if which == 2 else np.floor(position) + np.float32(which)
                        is_inside = (voxel >= zero) & (voxel < length)
                        offset[i] = np.int32(voxel if is_inside else zero) * stride
                        share[i] = one - abs(position - voxel) if is_inside else zero
                stride = np.int32(stride * sides[axis])
            for c in range(image.shape[1]):
                source, target = image[b, c], out[b, c, first:]
                for i in range(count):
                    value = zero
                    for corner in range(1 << dims):
                        at, weight = np.uint32(0), one
                        for axis in range(dims):
                            at = np.uint32(at + offsets[axis, corner >> axis & 1, i])
                            weight *= shares[axis, corner >> axis & 1, i]
                        value += weight * source[at]
                    target[i] = value
            classes, chosen = label[b, 0], nearest[b, 0, first:]
            for i in range(count):
                at, weight = np.uint32(0), one
                for axis in range(dims):
                    at, weight = np.uint32(at + offsets[axis, 2, i]), weight * shares[axis, 2, i]
                chosen[i] = classes[at] * (weight > zero)

    return sample
