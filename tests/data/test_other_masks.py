from pathlib import Path

import pytest

from monai_convformer.data.layouts import Case, Listing
from monai_convformer.data.layouts.other_masks import masks_by_case
from monai_convformer.utils.errors import UserError

DATA, MASKS = Path("/data"), Path("/masks")
SPLITS = {"a": "test/images/a.png", "b": "test/images/b.png", "train/a": "train/images/a.png"}
PATIENTS = {"p1/t1": "p1/t1.nii", "p2/t1": "p2/t1.nii"}


def match(images, files):
    cases = [Case(name, (DATA / image,), (DATA / f"{image}_gt.png",)) for name, image in images.items()]
    scored = [case for case in cases if "train" not in case.name]
    found = masks_by_case([MASKS / file for file in files], MASKS, scored, Listing(DATA, "folders", tuple(cases)))
    return [found[case.name].relative_to(MASKS).as_posix() for case in scored]


@pytest.mark.parametrize(
    ("images", "files"),
    [
        (SPLITS, ["a.png", "B_seg.png", "other.png"]),
        (SPLITS, ["fold0/a_pred.png", "fold1/prediction_b.png"]),
        (SPLITS, ["test/images/a_seg.png", "test/images/b_seg.png", "train/images/a_seg.png"]),
        (SPLITS, ["a/a_seg.png", "b/seg.png"]),
        (PATIENTS, ["p1/t1_seg.nii.gz", "run/p2/t1.seg.nrrd"]),
        ({"c_1": "imagesTs/c_1_0000.nii", "c_11": "imagesTs/c_11_0000.nii"}, ["c_1.nii.gz", "c_11_0000_seg.nii.gz"]),
    ],
)
def test_masks_are_found_by_name(images, files):
    assert match(images, files[::-1]) == files[:2]


@pytest.mark.parametrize(
    ("images", "files", "words"),
    [
        (SPLITS, ["a.png"], "no mask for 1 of 2 cases, such as b"),
        (SPLITS, ["train/a.png", "b.png"], "such as a"),
        (SPLITS, ["fold0/a.png", "fold1/a.png", "b.png"], "a: has several masks"),
        (PATIENTS, ["t1.nii"], "could be the mask of p1/t1 or of p2/t1"),
        (PATIENTS, ["p1/t1.nii", "p3/t1.nii"], "such as p2/t1"),
    ],
)
def test_doubt_is_refused(images, files, words):
    with pytest.raises(UserError, match=words):
        match(images, files)
