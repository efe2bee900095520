from pathlib import Path

import numpy as np
import pytest
import torch
from nibabel import Nifti1Header
from torch.nn import functional as F

from monai_convformer.data import grid as grids
from monai_convformer.data.files import Scan
from monai_convformer.data.grid import Grid, resize
from tests.workflows.support import label_space


def random_grid(random, dims, spacing):
    affine = np.eye(4)
    affine[:dims, :dims] = np.diag(random.uniform(0.5, 2, dims) * random.choice([-1, 1], dims))[
        random.permutation(dims)
    ]
    scan = Scan(np.zeros((1, *random.integers(5, 20, dims))), affine, True, "mm", Path("scan"), Nifti1Header())
    return scan, Grid.of(scan, [spacing] * dims, None, None)


@pytest.mark.parametrize("seed", range(12))
def test_the_likeliest_class_is_the_masks(seed):
    scan, grid = random_grid(np.random.default_rng(seed), dims=2 + seed % 2, spacing=1.2)
    logits = torch.randn(4, *grid.shape, generator=torch.Generator().manual_seed(seed))
    probabilities = grid.probabilities_to_scan(logits, label_space(len(logits)))
    assert probabilities.shape == (4, *scan.shape)
    np.testing.assert_allclose(probabilities.sum(axis=0), 1, atol=1e-5)
    np.testing.assert_array_equal(
        probabilities.argmax(axis=0), grid.logits_to_scan(logits, label_space(len(logits)))[0]
    )
    likeliest = grid.probabilities_to_scan(
        logits, label_space(len(logits)), lambda plane: plane.amax(0, keepdim=True).half()
    )
    np.testing.assert_array_equal(likeliest[0], probabilities.max(axis=0).astype(np.float16))


@pytest.mark.parametrize("seed", range(6))
def test_many_logits_give_the_same_mask_by_planes(seed, monkeypatch):
    _, grid = random_grid(np.random.default_rng(seed), dims=3, spacing=1.2)
    logits = torch.randn(4, *grid.shape, generator=torch.Generator().manual_seed(seed))
    expected = grid.logits_to_scan(logits, label_space(4))
    monkeypatch.setattr(grids, "MOST_COPIED", 0)
    np.testing.assert_array_equal(grid.logits_to_scan(logits, label_space(4)), expected)


def test_probabilities_are_the_softmax_of_interpolated_logits():
    _, grid = random_grid(np.random.default_rng(0), dims=3, spacing=2.5)
    logits = torch.randn(3, *grid.shape, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(logits[None], grid.scan_shape, mode="trilinear")[0].softmax(0)
    np.testing.assert_allclose(
        grid.axes.apply(grid.probabilities_to_scan(logits, label_space(len(logits)))), expected, atol=1e-5
    )


@pytest.mark.parametrize("seed", range(12))
def test_resizing_by_slabs_equals_resizing_at_once(seed, monkeypatch):
    random = np.random.default_rng(seed)
    scan, grid = random_grid(random, dims=2 + seed % 2, spacing=1.5)
    array = random.normal(size=scan.array.shape).astype("f", order="CF"[seed % 4 // 2])
    monkeypatch.setattr(grids, "SLAB_VOXELS", 20)
    expected = resize(torch.from_numpy(grid.axes.apply(array)[0].copy()), grid.shape)
    torch.testing.assert_close(grid.image_to_working(array)[0], expected)
