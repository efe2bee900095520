"""The planned grid keeps what is to be segmented."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from monai_convformer.data.layouts import find_dataset
from monai_convformer.data.planning import describe
from monai_convformer.data.scatter import small_piece_side
from monai_convformer.data.survey import survey
from monai_convformer.utils.errors import UserError


def dots(shape, side, gap):
    """Cubes of `side` voxels, `gap` apart."""
    return (np.indices(shape) % (side + gap) < side).all(axis=0)


@pytest.fixture
def planned(make, tmp_path):
    """The task for images that show `masks`, and the first case as the network gets it."""

    def plan_for(*masks, **choices):
        for number, mask in enumerate(masks):
            name = f"{number}.png" if mask.ndim == 2 else f"{number}.nii"
            make.file(tmp_path / "data/images" / name, mask.astype(np.uint8) * 200)
            make.file(tmp_path / "data/labels" / name, mask.astype(np.uint8))
        cases = find_dataset(tmp_path / "data").cases
        task = make.task([*survey(cases, tmp_path)[0].values()], **choices)
        return task, make.preprocessing(task)({"image": cases[0].images, "label": cases[0].labels})

    return plan_for


@pytest.mark.parametrize("shape", [(600, 700), (160, 160, 140)])
def test_small_lesions_survive_beside_a_large_one(planned, shape):
    large = np.zeros(shape, bool)
    large[(slice(5, shape[0] // 3),) * len(shape)] = True
    mask = large.copy()
    mask[shape[0] // 2 :] = dots(shape, 2, shape[0] // 4)[shape[0] // 2 :]
    assert np.prod(planned(large)[1]["label"].shape) < mask.size / 3
    task, sample = planned(mask)
    assert ndimage.label(sample["label"][0])[1] == ndimage.label(mask)[1] > 8
    assert not task.batch_dice and planned(mask & ~large)[0].batch_dice


@given(st.integers(2, 3), st.integers(2, 5), st.data())
def test_the_small_pieces_side_is_found_however_the_array_lies(dims, side, data):
    mask = np.pad(dots((3 * (side + 8),) * dims, side, 8), data.draw(st.integers(0, 4)))
    turned = np.flip(mask.transpose(data.draw(st.permutations(range(dims)))), data.draw(st.integers(0, dims - 1)))
    assert small_piece_side(turned) == pytest.approx(side)


def test_stray_voxels_and_a_ragged_outline_are_no_small_pieces():
    mask = dots((200, 200), 1, 15)
    mask[40:160, 40:160] |= dots((120, 120), 2, 2)
    mask[44:156, 44:156] = True
    assert ndimage.label(mask)[1] > 100 and small_piece_side(mask) is None


@pytest.mark.parametrize(("side", "scale"), [(12, 1), (20, 1), (64, 0.25)])
def test_a_field_of_cells_keeps_its_scale_in_a_crop_and_a_mosaic(make, planned, tmp_path, side, scale):
    field = dots((12 * side, 12 * side), side, side)
    task, _ = planned(field)
    assert (task.size, task.scale) == (None, scale)
    assert ("their own size" if scale == 1 else "0.25 times") in describe(task)
    for other in (field[: 3 * side, : 5 * side], np.tile(field, (1, 2))):
        sample = make.preprocessing(task)({"image": make.file(tmp_path / "other.png", other.astype(np.uint8) * 200)})
        assert sample["image"].shape[1:] == tuple(np.multiply(other.shape, scale))
        assert np.mean(make.threshold(sample, sample["image"][0] - 0.5) == other) > 0.98


def test_an_empty_field_stays_flat_and_a_full_one_is_standardised(make, planned, tmp_path):
    task, sample = planned(dots((144, 144), 12, 12))
    glass = 230 + np.random.default_rng(0).integers(-3, 4, (50, 50))
    empty = make.preprocessing(task)({"image": make.file(tmp_path / "glass.png", glass.astype(np.uint8))})
    assert float(sample["image"].std()) == pytest.approx(1, abs=1e-3)
    assert float(empty["image"].std()) == pytest.approx(glass.std() / (0.1 * glass.mean()), rel=0.01)


def test_pictures_are_resized_if_their_structures_grow_with_them(planned):
    cameras = [dots((12 * side, 12 * side), side, side) for side in (16, 24, 40)]
    assert planned(*cameras)[0].size is not None
    assert planned(*(dots(picture.shape, 16, 16) for picture in cameras))[0].scale == 1


def test_a_task_chooses_between_size_and_scale(planned):
    field = dots((96, 96), 8, 8)
    assert planned(field, size=(64, 48))[1]["image"].shape[1:] == (64, 48)
    assert planned(field, scale=2)[1]["image"].shape[1:] == (192, 192)
    with pytest.raises(UserError, match="a size or a scale"):
        planned(field, size=(64, 48), scale=2)
