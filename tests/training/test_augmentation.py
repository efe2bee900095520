import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer.training import RandBatchAffined, RandBatchIntensityd


def batch_of(image):
    return {"image": image, "label": (image[:, :1] > 0).to(torch.uint8)}


@pytest.mark.parametrize("patch", [(6, 10), (4, 6, 8)])
def test_without_variation_the_middle_is_cut(patch):
    batch = batch_of(torch.randn(2, 3, *(side + 4 for side in patch)))
    cut = RandBatchAffined(patch, None, [], 0, 0)(batch)
    middle = (..., *[slice(2, -2)] * len(patch))
    assert torch.allclose(cut["image"], batch["image"][middle], atol=1e-4)
    assert torch.equal(cut["label"], batch["label"][middle])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_only_the_named_axis_is_mirrored(axis):
    torch.manual_seed(0)
    image = torch.randn(1, 1, 4, 6, 8)
    outputs = RandBatchAffined((4, 6, 8), None, [axis], 0, 0)(batch_of(image.repeat(16, 1, 1, 1, 1)))["image"]
    kinds = {tuple(torch.allclose(out, x[0], atol=1e-4) for x in (image, image.flip(axis + 2))) for out in outputs}
    assert kinds == {(True, False), (False, True)}


@given(st.integers(0, 1000), st.lists(st.floats(0.5, 6), min_size=2, max_size=3))
def test_rotation_is_rigid_in_millimetres_and_spares_thick_slices(seed, spacing):
    torch.manual_seed(seed)
    spacing = torch.tensor(spacing)
    matrices = RandBatchAffined([8] * len(spacing), spacing.tolist(), [], 30, 0, prob=1).matrices(4)
    turns = spacing[:, None] * matrices / spacing
    assert torch.allclose(turns @ turns.mT, torch.eye(len(spacing)), atol=1e-4)
    assert torch.allclose(turns.det(), torch.ones(()), atol=1e-4)
    assert torch.allclose(turns.diagonal(dim1=1, dim2=2)[:, spacing >= 2 * spacing.min()], torch.ones(()))


def test_label_moves_with_its_image():
    torch.manual_seed(0)
    batch = batch_of(torch.nn.functional.interpolate(torch.randn(8, 1, 3, 3, 3), (26, 32, 38), mode="trilinear"))
    moved = RandBatchAffined((20, 24, 28), None, [0], 30, 0.2, prob=1)(batch)
    assert ((moved["image"] > 0) == moved["label"]).float().mean() > 0.97
    assert (batch["label"][..., 3:-3, 4:-4, 5:-5] == moved["label"]).float().mean() < 0.9


def test_intensity_varies_by_sample_and_not_at_strength_zero():
    torch.manual_seed(0)
    batch = batch_of(torch.randn(1, 3, 8, 8).repeat(4, 1, 1, 1))
    assert len(RandBatchIntensityd(0.25, prob=1)(batch)["image"].unique(dim=0)) == 4
    assert torch.equal(RandBatchIntensityd(0)(batch)["image"], batch["image"])
