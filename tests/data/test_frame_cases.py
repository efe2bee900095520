"""Labelled scans over time, as a case for each frame."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monai_convformer.data.files import content_digest, read, read_labels, read_scan
from monai_convformer.data.files.sources import Annotation
from monai_convformer.data.frame_cases import with_frames_as_cases
from monai_convformer.data.layouts import Case, Listing, find_dataset
from monai_convformer.data.survey import survey

CINE = np.random.default_rng(0).integers(0, 200, (8, 9, 3, 4), dtype=np.uint8)
DRAWN = np.zeros_like(CINE)
for _frame in range(4):
    DRAWN[1:5, 1 : 3 + _frame, :, _frame] = 1


def write(root, image=CINE, label=DRAWN, name="a", suffix=".nii.gz"):
    for part, values in (("images", image), ("labels", label)):
        (root / part).mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(values, np.diag([1.5, 1.5, 8, 1])), root / part / f"{name}{suffix}")
    return root


def listed(root):
    return with_frames_as_cases(find_dataset(root), root.parent / "cache")


@given(drawn=st.sets(st.integers(0, 3)), suffix=st.sampled_from([".nii.gz", ".mgz", ".hdr"]))
def test_the_frames_that_were_drawn_are_the_cases(tmp_path_factory, drawn, suffix):
    label = DRAWN * np.isin(range(4), [*drawn])
    listing = listed(write(tmp_path_factory.mktemp("cine") / "data", label=label, suffix=suffix))
    kept = sorted(drawn) or range(4)
    assert [case.name for case in listing.cases] == [f"a_frame{index:02}" for index in kept]
    assert any(f"Left out {4 - len(kept)} frames" in note for note in listing.notes) == (len(kept) < 4)
    assert len({content_digest(case.images) for case in listing.cases}) == len(kept)
    assert {case.group for case in listing.cases} == {"a"}
    for index, case in zip(kept, listing.cases, strict=True):
        scan = read_scan(case.images)
        assert np.array_equal(scan.array[0], CINE[..., index]) and scan.spacing == (1.5, 1.5, 8)
        assert np.array_equal(read_labels(case.labels, scan).values, label[..., index])


def test_an_animated_mask_gives_frames(tmp_path):
    for name, values in (("a.png", CINE), ("a_mask.gif", DRAWN * 255)):
        first, *others = map(Image.fromarray, np.moveaxis(values[:, :, 0], -1, 0))
        first.save(tmp_path / name, save_all=True, append_images=others)
    listing = Listing(tmp_path, "", (Case("a", (tmp_path / "a.png",), (tmp_path / "a_mask.gif",)),))
    case = with_frames_as_cases(listing, tmp_path / "cache").cases[2]
    assert np.array_equal(read_labels(case.labels, read_scan(case.images)).values, DRAWN[:, :, 0, 2] * 255)


def test_a_structures_own_file_keeps_its_name(tmp_path):
    root = write(tmp_path / "data")
    case = Case("a", (root / "images/a.nii.gz",), (Annotation(root / "labels/a.nii.gz", "ventricle"),))
    frame = with_frames_as_cases(Listing(root, "", (case,)), tmp_path / "cache").cases[1]
    labels = read_labels(frame.labels, read_scan(frame.images))
    assert labels.names == {1: "ventricle"} and np.array_equal(labels.values, DRAWN[..., 1])


def test_a_scan_is_not_read_for_each_frame_and_other_scans_are_not_read_at_all(tmp_path, monkeypatch):
    root, reads, read_nifti = write(tmp_path / "data"), [], read.read_nifti
    write(root, CINE[..., 0] // 2, DRAWN[..., 0], "b")
    monkeypatch.setattr(read, "read_nifti", lambda path: reads.append(path.name[0]) or read_nifti(path))
    listing = listed(root)
    assert reads == ["a"] * 2 and listed(root) == listing and len(reads) == 2
    facts, problems = survey(listing.cases, tmp_path / "cache")
    assert len(facts) == 5 and not problems and sorted(reads) == ["a"] * 4 + ["b"] * 2


def test_a_moved_dataset_is_the_same_and_an_edited_one_is_not(tmp_path):
    def digests(root):
        return [content_digest(case.labels) for case in listed(root).cases]

    before = digests(write(tmp_path / "data"))
    moved = Path(shutil.move(tmp_path / "data", tmp_path / "moved"))
    assert digests(moved) == before and read_scan(listed(moved).cases[0].images).shape == CINE.shape[:3]
    assert not {*before} & {*digests(write(moved, label=DRAWN * 2))}


def test_given_folds_keep_a_scans_frames_together(tmp_path):
    root = write(write(tmp_path / "data"), CINE // 2, name="b")
    (root / "splits_final.json").write_text(json.dumps([{"train": ["a"], "val": ["b"]}]))
    fold = listed(root).folds.by_number[0]
    assert (fold.train, fold.val) == tuple({f"{name}_frame0{index}" for index in range(4)} for name in "ab")


@pytest.mark.parametrize(
    ("image", "label"),
    [
        (CINE, DRAWN[..., 0]),  # contrasts with one label
        (CINE, DRAWN[..., :3]),
        (CINE[..., 0], DRAWN),
        (CINE, np.eye(4, dtype=np.uint8)[DRAWN.sum(axis=-1) % 4]),  # contrasts with a one-hot label
    ],
)
def test_other_fourth_axes_are_no_frames(tmp_path, image, label):
    root = write(tmp_path / "data", image, label)
    assert listed(root) == find_dataset(root)
