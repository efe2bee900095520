"""Exact Euclidean distances from one set of voxels to the nearest of another.

A KD-tree is fastest for the thin, close shells that a good prediction leaves. Its time grows with the number of
voxels and with their distance, so noise and large errors go to a distance transform, whose time hardly does.
"""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

# Rough costs in nanoseconds. They only choose between two methods with the same result, so only ratios matter.
TREE_POINT, NEAR_QUERY, FAR_QUERY = 200, 1_000, 12_000
TRANSFORM_PIXEL, SLICE_COMPARISON = 40, 1
NEAR = 16  # voxels; a search this short visits few leaves
CHUNK = 2**18  # distances compared at once: few enough to stay in the cache


class Target:
    """The voxels of a 2D or 3D mask that is not empty, to measure distances to."""

    def __init__(self, mask: np.ndarray, spacing: np.ndarray) -> None:
        self.mask, self.spacing = mask, spacing
        self.tree: KDTree | None = None

    def distances(self, source: np.ndarray) -> Iterator[np.ndarray]:
        """The distance from each voxel of the mask `source`, in pieces and in no particular order."""
        queries = np.count_nonzero(source)
        if not queries:
            return
        slices = np.flatnonzero(_as_volume(self.mask).any((1, 2)))
        budget = len(slices) * (_as_volume(source)[0].size * TRANSFORM_PIXEL + queries * SLICE_COMPARISON)
        if np.count_nonzero(self.mask) * TREE_POINT + queries * NEAR_QUERY < budget:
            if self.tree is None:
                self.tree = KDTree(self._points(self.mask), leafsize=32, balanced_tree=False, compact_nodes=False)
            points = self._points(source)
            found = self.tree.query(points, distance_upper_bound=NEAR * self.spacing.min())[0]
            far = np.isinf(found)
            if np.count_nonzero(far) * FAR_QUERY < budget:
                found[far] = self.tree.query(points[far])[0]
                yield found
                return
        yield from self._by_transform(_as_volume(source), slices)

    def _points(self, mask: np.ndarray) -> np.ndarray:
        return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape)) * self.spacing

    def _by_transform(self, source: np.ndarray, slices: np.ndarray) -> Iterator[np.ndarray]:
        """Transforms each occupied slice on its own, then finds the best slice: a 3D transform needs gigabytes."""
        thickness, *pixel = np.append(1.0, self.spacing)[-3:].tolist()
        wanted = source.any(0)
        within = np.empty((np.count_nonzero(wanted), len(slices)), np.float32)
        for column, z in enumerate(slices):
            within[:, column] = _squared_distances(_as_volume(self.mask)[z], pixel)[wanted]
        step = max(1, CHUNK // len(slices))
        for z, plane in enumerate(source):
            across = (((slices - z) * thickness) ** 2).astype(np.float32)
            rows = np.flatnonzero(plane[wanted])
            for start in range(0, len(rows), step):
                yield np.sqrt((within[rows[start : start + step]] + across).min(1), dtype=np.float64)


def _as_volume(mask: np.ndarray) -> np.ndarray:
    return mask.reshape(-1, *mask.shape[-2:])


def _squared_distances(plane: np.ndarray, spacing: list[float]) -> np.ndarray:
    nearest = ndimage.distance_transform_edt(~plane, spacing, return_distances=False, return_indices=True)
    nearest[0] -= np.arange(plane.shape[0], dtype=np.int32)[:, None]
    nearest[1] -= np.arange(plane.shape[1], dtype=np.int32)
    total = np.zeros(plane.shape, np.float32)
    for steps, size in zip(nearest, spacing, strict=True):
        total += np.multiply(steps, size, dtype=np.float32) ** 2
    return total
