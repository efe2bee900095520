"""Labels and odd cases that would spoil a run, beside the real things that resemble them."""

import re

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from monai_convformer.data.files.outlines import filled
from monai_convformer.data.survey import Channel
from monai_convformer.data.transforms import LoadScand
from monai_convformer.options import train_options
from monai_convformer.utils.errors import UserError
from monai_convformer.workflows.dataset import as_data, study


def disc(centre, radius, side=64):
    return np.hypot(*(np.indices((side, side)) - np.reshape(centre, (2, 1, 1)))) <= radius


def outline(mask, width=1):
    return mask & ~ndimage.binary_erosion(mask, iterations=width, border_value=1)


DISCS = [disc(centre, 20) for centre in np.random.default_rng(0).integers(26, 39, (10, 2))]


@pytest.fixture
def planned(make, tmp_path):
    """Plans ten bright discs, whose masks of 0 and 255 `change` edits."""

    def planned(change=lambda _, mask: mask, **choices):
        for number, inside in enumerate(DISCS):
            noise = np.random.default_rng(number).integers(0, 100, inside.shape, "u1")
            make.file(tmp_path / f"data/images/c{number}.png", noise + inside * np.uint8(100))
            make.file(tmp_path / f"data/masks/c{number}.png", change(number, inside * np.uint8(255)).astype("u1"))
        return study(train_options(dataset_dir=tmp_path / "data", cache_dir=tmp_path / "cache"), 0, choices)

    return planned


def named(refusal):
    return [int(number) for number in re.findall(r"masks.c(\d)\.png: ", str(refusal.value))]


def painted(value, where, cases=(3,)):
    def change(number, mask):
        mask[where] = value if number in cases else mask[where]
        return mask

    return change


@pytest.mark.parametrize(
    ("value", "where", "cases"),
    [(254, (32, 32), [3]), (7, np.s_[1:20:3, 1], [3, 5]), (254, np.s_[28:36, 28:36], [3]), (254, (32, 32), range(10))],
)
def test_a_stray_value_is_named_and_an_alias_mends_it(planned, value, where, cases):
    with pytest.raises(UserError, match=f"stray value {value}") as refusal:
        planned(painted(value, where, cases))
    assert named(refusal) == [*cases][:8]
    task = planned(painted(value, where, cases), label_aliases={value: 255}).task
    assert task.model_copy(update={"label_aliases": {}}) == planned().task


def test_rare_and_small_classes_are_kept_and_one_case_does_not_steer_the_plan(planned):
    rare, clean = planned(painted(100, np.s_[2, 2:20])).task, planned().task
    assert [*rare.labels.values()] == [0, 100, 255] and rare.model_copy(update={"labels": clean.labels}) == clean
    assert 100 in planned(painted(100, (2, 2), range(10))).task.labels.values()


@pytest.mark.parametrize("cases", [[2], [0, 1, 2, 3], [1, 2, 3, 4, 5, 6, 7]])
def test_inverted_masks_are_named(planned, cases):
    with pytest.raises(UserError, match="inverted") as refusal:
        planned(lambda number, mask: 255 - mask if number in cases else mask)
    assert named(refusal) == cases and len(str(refusal.value).splitlines()) == len(cases)


@pytest.mark.parametrize("large", [disc((32, 32), 42), np.ones((64, 64))])
def test_a_structure_that_fills_the_picture_is_not_inverted(planned, large):
    assert planned(lambda number, mask: large * 255 if number == 2 else mask).task.num_classes == 2


@pytest.mark.parametrize(("width", "cases"), [(1, range(10)), (2, range(10)), (1, [4])])
def test_outlines_are_refused_until_the_task_fills_them(planned, width, cases):
    def change(number, mask):
        return outline(mask > 0, width) * 255 if number in cases else mask

    with pytest.raises(UserError, match=f'as {len(cases)} of 10.*"outlines": "fill"'):
        planned(change)
    assert planned(change, outlines="keep").task.outlines == "keep"
    found = planned(change, outlines="fill")
    for case in found.split.train + found.split.val:
        assert np.array_equal(LoadScand(found.task)(as_data(case))["label"][0], DISCS[int(case.name[1])])
    assert found.task == planned(outlines="fill").task


def test_an_outline_with_a_gap_is_named(planned):
    def change(number, mask):
        return painted(0, np.s_[30:34, :32])(number, outline(mask > 0) * 255)

    with pytest.raises(UserError, match="gap") as refusal:
        planned(change, outlines="fill")
    assert named(refusal) == [3]


def test_walls_and_meshes_are_no_outlines(planned):
    mesh = (np.indices((64, 64)) % 12 == 5).any(axis=0)
    assert planned(lambda _, mask: outline(mask > 0, 5) * 255).task.outlines == "keep"
    assert planned(lambda *_: mesh * 255).task.outlines == "keep"


@given(st.integers(8, 56), st.integers(20, 44), st.integers(0, 2))
def test_nested_outlines_are_filled_in_pictures_that_cut_them_and_in_volumes(row, column, axis):
    def drawn(centre):
        outer, inner = disc(centre, 16), disc(centre, 6)
        return outline(outer) + 2 * outline(inner), outer + inner.astype(int)

    lines, areas = drawn((row, column))
    assert np.array_equal(filled(lines), areas)
    lines, areas = (np.stack([plane] * 3, axis) for plane in drawn((32, column)))
    assert np.array_equal(filled(lines), areas)


def test_one_implant_does_not_widen_the_window(make):
    facts = [make.facts([40] * 3, [1] * 3, hounsfield=True) for _ in range(5)]
    facts[0].intensities = [Channel(mean=0, spread=1, hounsfield=True, has_air=True, foreground=(-900, 3000))]
    assert make.task(facts).window == (50, 350)


@pytest.fixture
def volumes(make, tmp_path):
    """Five cases with a channel of each of the `kinds`."""

    def volumes(kinds, names=None):
        mask = np.zeros((12, 12, 12), "u1")
        mask[4:8, 4:8, 4:8] = 1
        for number in range(5):
            noise = np.random.default_rng(number).random(mask.shape, "f")
            ct = np.where(np.arange(12) < 2, -1000, 40) + 100 * mask + 10 * noise
            images = {"ct": ct, "late": ct + 200 * mask, "pet": noise + 9 * mask, "signed": 400 * noise - 200}
            for index, kind in enumerate(kinds):
                make.file(tmp_path / f"data/imagesTr/c{number}_000{index}.nii", images[kind].astype("f"))
            make.file(tmp_path / f"data/labelsTr/c{number}.nii", mask)
        if names:
            make.file(tmp_path / "data/dataset.json", {"channel_names": dict(enumerate(names))})
        return train_options(dataset_dir=tmp_path / "data", cache_dir=tmp_path / "cache")

    return volumes


@pytest.mark.parametrize(
    ("kinds", "names", "rules"),
    [
        ("ct late", "CT CT", "ct ct"),
        ("ct late", "", "ct ct"),
        ("pet ct", "PET CT", "zscore ct"),
        ("ct pet", "", "ct mri"),
        ("pet signed", "", "mri mri"),
        ("ct", "either_CT_or_MR", "mri"),
        ("ct", "nonCT", "mri"),
        ("ct pet pet", "noNorm rescale_to_0_1 rgb_to_0_1", "none rescale_to_0_1 rgb_to_0_1"),
    ],
)
def test_each_channel_has_its_own_rule(make, volumes, kinds, names, rules):
    found = study(volumes(kinds.split(), names.split()), 0, {})
    assert found.task.channel_rules == (*rules.split(),)
    sample = make.preprocessing(found.task)(as_data(found.split.train[0]))
    low, high = found.task.window or (0, 1)
    for rule, raw, scaled in zip(rules.split(), torch.tensor(sample["scan"].array), sample["image"], strict=True):
        standard = (raw - raw.mean()) / raw.std()
        expected = {
            "ct": (raw.clamp(low, high) - low) / (high - low) * 4 - 2,
            "none": raw,
            "rescale_to_0_1": (raw - raw.min()) / (raw.max() - raw.min()),
            "rgb_to_0_1": raw / 255,
        }.get(rule, standard)
        assert torch.allclose(scaled, expected, atol=0.02)
        assert rule != "ct" or low < raw[5, 5, 5] < high


@pytest.mark.parametrize(("affine", "words"), [(None, "no orientation"), (np.diag([1e-3] * 3 + [1]), "another unit")])
def test_one_odd_header_is_named(volumes, affine, words):
    options = volumes(["ct"])
    for path in options.dataset_dir.glob("*/c2*"):
        nib.save(nib.Nifti1Image(np.array(nib.load(path).dataobj), affine), path)
    with pytest.raises(UserError, match=f"c2_0000.nii: .*{words}"):
        study(options, 0, {})
