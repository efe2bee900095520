"""The survey's and the preprocessing's caches, and the patches that are cut from the second."""

import itertools
import os
import shutil
import time

import numpy as np
import pytest
import torch
from monai.transforms import Compose, Lambdad

from monai_convformer.data.cache import CachedCases, cache_folder, trim_cache
from monai_convformer.data.files.frame_links import link_frames
from monai_convformer.data.layouts import Case
from monai_convformer.data.patches import Patches, StepBatches
from monai_convformer.data.survey import survey
from monai_convformer.data.transforms import LoadScand
from monai_convformer.utils.errors import UserError

SHAPE = (40, 30, 20)
VALUES = np.random.default_rng(0).uniform(1, 2, SHAPE).astype("f")
MASK = np.zeros(SHAPE, "u1")
MASK[10:20, 5:11, 4:7], MASK[38, 28, 18] = 1, 2


@pytest.fixture
def case(make, tmp_path):
    return {"image": make.file(tmp_path / "a.nii", VALUES + 9 * MASK), "label": make.file(tmp_path / "b.nii", MASK)}


@pytest.fixture
def task(make):
    return lambda **choices: make.task([make.facts(SHAPE, [1] * 3, dict.fromkeys([1, 2], (0.5,) * 3))], **choices)


@pytest.fixture
def cached(make, task, tmp_path):
    return lambda *cases, **choices: CachedCases(cases, make.preprocessing(task(**choices)), tmp_path / "cache")


def surveyed(case, folder):
    facts, problems = survey([Case("a", (case["image"],), (case["label"],))], folder / "cache")
    return facts["a"] if facts else problems


def test_facts_are_in_working_order(make, tmp_path):
    stored = np.array([[0, 2, 0, 0], [-1, 0, 0, 0], [0, 0, 3, 0], [0, 0, 0, 1.0]])
    case = {
        "image": make.file(tmp_path / "a.nii", MASK * 50, affine=stored),
        "label": make.file(tmp_path / "b.nii", MASK, affine=stored),
    }
    facts = surveyed(case, tmp_path)
    assert (facts.shape, facts.spacing, facts.intensities[0].foreground[0]) == ([30, 40, 20], [2, 1, 3], 50)
    assert facts.structures[1].centre == pytest.approx([8 / 30, 1 - 15 / 40, 5.5 / 20])
    assert (facts.structures[1].thickness, facts.structures[2].thickness) == ([6, 10, 3], [1, 1, 1])


def test_an_image_given_as_a_mask_is_named(make, case, tmp_path):
    make.file(case["label"], (VALUES * 1000).astype("i2"))
    assert "b.nii: holds 1000 values" in surveyed(case, tmp_path)[0]


def test_the_key_follows_content_and_preprocessing_but_not_names_or_training(make, case, cached, tmp_path):
    first = cached(case).keys
    written = {path: path.stat().st_ino for path in (tmp_path / "cache").iterdir()}
    assert cached(case | {"image": shutil.copy(case["image"], tmp_path / "copy.nii")}).keys == first
    assert cached(case, patch=[8] * 3, batch_size=7, learning_rate=1, mirror_axes=[], variant="no_epe").keys == first
    assert {path: path.stat().st_ino for path in (tmp_path / "cache").iterdir()} == written

    changes = [{"spacing": [2] * 3}, {"spacing": [1] * 2}, {"intensity": "photo"}, {"labels": {"": 0, "b": 2, "a": 1}}]
    keys = first + [cached(case, **change).keys[0] for change in changes]
    for part, content in (("image", VALUES), ("label", MASK[::-1])):
        before = case[part].stat()
        os.utime(make.file(case[part], content), ns=(before.st_atime_ns, before.st_mtime_ns))
        keys += cached(case).keys
    assert len(set(keys)) == 7


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.mhd", "NDims = 3\nDimSize = 40 30 20\nElementType = MET_UCHAR\nElementDataFile = a.raw\n"),
        ("a.nhdr", "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 40 30 20\nencoding: raw\ndata file: a.raw\n"),
    ],
)
def test_equal_headers_with_different_data_files_are_different_scans(cached, tmp_path, name, header):
    cases = []
    for patient, values in (("p1", MASK), ("p2", MASK[::-1])):
        (tmp_path / patient).mkdir()
        (tmp_path / patient / name).write_text(header)
        (tmp_path / patient / "a.raw").write_bytes(values.tobytes("F"))
        cases.append(dict.fromkeys(["image", "label"], tmp_path / patient / name))
    both = cached(*cases, oriented=False)
    assert not torch.equal(both[0]["label"], both[1]["label"])
    assert surveyed(cases[0], tmp_path).pixels != surveyed(cases[1], tmp_path).pixels


@pytest.mark.parametrize("kept", [0, 60, -10])
def test_damaged_entries_are_made_again(case, cached, tmp_path, kept):
    facts, image = surveyed(case, tmp_path), (in_use := cached(case))[0]["image"]
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:kept])
    assert surveyed(case, tmp_path) == facts and torch.equal(in_use[0]["image"], image)


def test_the_cache_keeps_what_is_in_use_and_users_files_and_otherwise_its_limit(case, cached, tmp_path):
    def entries():
        return {path.stem for path in folder.iterdir()}

    folder, now = tmp_path / "cache", time.time() - 1
    ancient, older, old, in_use = (cached(case, spacing=[step] * 3).keys[0] for step in (1, 1.1, 1.2, 1.3))
    (folder / "mine.npy").write_text("mine")
    for name, days in ((f"{ancient}.case", 31), (f"{older}.case", 2), (f"{old}.case", 1), ("mine.npy", 99)):
        os.utime(folder / name, (now - days * 86400,) * 2)
    size = trim_cache(folder, 1e9, now)
    assert entries() == {older, old, in_use, "mine"}
    trim_cache(folder, size - 1, now)
    assert entries() == {old, in_use, "mine"}
    assert trim_cache(folder, 0, now) == (folder / f"{in_use}.case").stat().st_size


def test_links_to_frames_go_once_they_are_long_unused(tmp_path):
    def link(name):
        return link_frames(tmp_path / name, name, [0], tmp_path)[0]

    unused, used = link("a.nii"), link("b.nii")
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    link("b.nii")
    trim_cache(tmp_path, 0, time.time())
    assert used.is_file() and not unused.parents[1].exists()


def test_a_cache_that_cannot_be_written_is_explained(tmp_path):
    (tmp_path / "home").write_text("a file")
    with pytest.raises(UserError, match="Give another --cache_dir"):
        cache_folder(tmp_path / "home/.cache")


def test_float16_holds_any_normalised_image_and_others_are_refused(make, case, task, cached, tmp_path):
    make.file(case["image"], (MASK == 2) * np.float32(1e30))
    exact = make.preprocessing(task())(case)["image"]
    assert exact.max() > 100 and torch.allclose(cached(case)[0]["image"], exact, rtol=1e-3)
    with pytest.raises(UserError, match=r"a\.nii: reaches 1e\+30"):
        CachedCases([case], Compose([LoadScand(task())]), tmp_path)


def test_a_step_that_cannot_be_keyed_is_refused(case, tmp_path):
    with pytest.raises(UserError, match="Lambdad"):
        CachedCases([case], Compose([Lambdad("image", lambda image: image)]), tmp_path)


@pytest.fixture
def patches(make, case, task, tmp_path):
    def build(patch, share, seed=0, cases=(case,)):
        return Patches(cases, make.preprocessing(task(patch=patch)), tmp_path / "cache", patch, share, seed)

    return build


def test_a_patch_depends_on_its_number_and_the_seed_alone(patches):
    one, again, other = (patches([8] * 3, 0.5, seed) for seed in (1, 1, 2))
    backwards = {number: again[number]["image"] for number in reversed(range(9))}
    assert all(torch.equal(one[number]["image"], backwards[number]) for number in range(9))
    assert not torch.equal(one[0]["image"], other[0]["image"]) and not torch.equal(backwards[0], backwards[1])
    assert list(itertools.islice(StepBatches(2, start=3), 2)) == [[6, 7], [8, 9]]


@pytest.mark.parametrize("patch", [[8, 8, 8], [8, 8]])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_foreground_share_is_spread_evenly_over_the_classes(patches, patch, share):
    stream = patches(patch, share)
    samples = [stream[number] for number in range(300)]
    assert all(torch.equal(sample["image"] > 2, sample["label"] > 0) for sample in samples)
    middles = [sample["label"][0][(slice(2, -2),) * len(patch)] for sample in samples]
    assert {middle.shape for middle in middles} == {tuple(patch)}
    assert np.mean([(middle == 2).any() for middle in middles]) == pytest.approx(share / 2, abs=0.08)


def test_a_class_that_few_cases_have_drawn_is_sought_more_often_in_those(make, case, task, tmp_path):
    cases = [case] + [case | {"label": make.file(tmp_path / "c.nii", MASK * (MASK == 1))}] * 3
    stream = Patches(cases, make.preprocessing(task(patch=[8] * 3, partial=True)), tmp_path / "cache", [8] * 3, 1, 0)
    assert np.mean([(stream[number]["label"] == 2).any() for number in range(400)]) == pytest.approx(0.2, abs=0.04)


def test_a_scan_smaller_than_the_patch_lies_in_zeros_and_each_lap_has_every_case(make, case, patches, tmp_path):
    empty = case | {"label": make.file(tmp_path / "c.nii", MASK * 0)}
    stream = patches([64] * 3, 0.5, cases=[case, empty])
    for lap in range(4):
        samples = [stream[2 * lap], stream[2 * lap + 1]]
        assert [sample["image"].count_nonzero() for sample in samples] == [VALUES.size] * 2
        assert sorted(sample["label"].sum() for sample in samples) == [0, MASK.sum()]
