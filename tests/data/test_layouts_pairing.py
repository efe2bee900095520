"""Folders with other names than the usual ones, and what is said where they leave doubt."""

import numpy as np
import pytest
from PIL import Image

from monai_convformer.data.layouts import find_dataset
from monai_convformer.data.layouts.guess import with_saved_guess
from monai_convformer.utils.errors import UserError
from tests.data.test_layouts import files, touch
from tests.data.test_layouts_tools import pairs

NUMBERS = (1, 2, 10)
DISC = np.hypot(*(np.indices((32, 32)) - 15.5)) < 15


def save(root, pattern, kind):
    for number in NUMBERS:
        mask = np.zeros(DISC.shape, "u1")
        mask[number + 4 : number + 14, 8:20] = 255
        image = np.random.default_rng(number).integers(100, 250, DISC.shape) * DISC
        pixels = {"image": image, "mask": mask, "field": 255 * DISC}[kind]
        Image.fromarray(pixels.astype("u1")).save(touch(root, pattern.format(number)) / pattern.format(number))


def expected(image, mask):
    return sorted((image.format(number), mask.format(number)) for number in NUMBERS)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("Tissue_Images/a{}.tif", "Binary_masks/a{}.png"),
        ("Images/Test_Image_{}.png", "Masks/mask_{}.png"),
        ("Test_Image_{}.png", "mask_{}.png"),
        ("stare-images/im{:04}.png", "labels-ah/im{}.ah.png"),
        ("train/images/{}_training.tif", "train/1st_manual/{}_manual1.gif"),
        ("Tissue/p{}/a.png", "Outlines/p{}/a.png"),
        ("x/{}.png", "y/{}.png"),
        ("seg_images/{}.png", "seg_masks/{}.png"),
        ("images/{}_seg.png", "masks/{}_seg.png"),
        ("images/label_{}.png", "masks/label_{}.png"),
        ("images/for_seg/{}.png", "masks/for_seg/{}.png"),
        ("labels_2020/images/{}.png", "labels_2020/masks/{}.png"),
    ],
)
def test_two_folders_of_matching_names(tmp_path, image, mask):
    save(tmp_path, image, "image")
    save(tmp_path, mask, "mask")
    assert sorted(pairs(tmp_path)) == expected(image, mask)


def test_folders_of_masks_in_one_are_structures(tmp_path):
    save(tmp_path, "CXR_png/{}.png", "image")
    for side in ("left", "right"):
        save(tmp_path, f"ManualMask/{side}Mask/{{}}.png", "mask")
    assert [[label.structure for label in c.labels] for c in find_dataset(tmp_path).cases] == [["left", "right"]] * 3


@pytest.mark.parametrize(
    "names",
    [
        "images/pic_1 images/pic_2 images/pic_3 masks/m_0 masks/m_1 masks/m_2",
        "images/p1_a images/p1_b masks/p2_a masks/p2_b",
        "train_x/a train_x/b val_masks/a val_masks/b",
        "al/ed al/ed_gt bo/ed bo/es cy/ed_gt cy/es_gt",
    ],
)
def test_names_that_only_resemble_each_other_do_not_pair(tmp_path, names):
    listing = find_dataset(touch(tmp_path, *(f"{name}.png" for name in names.split())))
    assert listing.problems and {case.name for case in listing.cases} <= {"al/ed"}


def test_two_folders_of_images_do_not_pair(tmp_path):
    for folder in ("before", "after"):
        save(tmp_path, f"{folder}/{{}}.png", "image")
    with pytest.raises(UserError, match=r"images but no masks.*3 such as after/1.png, 3 such as before/1.png"):
        find_dataset(tmp_path)


@pytest.mark.parametrize(("field", "kind"), [("mask/{}_mask.gif", "field"), ("FOV_masks/{}.png", "mask")])
def test_a_field_of_view_is_never_the_label(tmp_path, field, kind):
    for side in ("train", "test"):
        save(tmp_path / side, "images/{}.png", "image")
        save(tmp_path / side, field, kind)
    with pytest.raises(UserError, match=r"no masks.*field of view is no label"):
        find_dataset(tmp_path)
    for observer in ("1st", "2nd"):
        save(tmp_path, f"train/{observer}_manual/{{}}_manual{observer[0]}.gif", "mask")
    assert sorted(pairs(tmp_path)) == expected("train/images/{}.png", "train/1st_manual/{}_manual1.gif")


@pytest.mark.parametrize(
    ("images", "masks", "used"),
    [
        ("Image_{}L.png", "Image_{}L_1stHO.png Image_{}L_2ndHO.png", 1),
        ("p{}/ct.png", "p{}/liver.png p{}/spleen.png", 2),
        ("post/{}.png pre/{}.png", "masks/{}.png", 1),
        ("images/{}.png", "masks/rater1/{}.png masks/rater2/{}.png", 1),
    ],
)
def test_a_guess_is_written_for_the_user_to_pass_back(tmp_path, images, masks, used):
    root, images, masks = tmp_path / "data", images.split(), masks.split()
    for pattern in (*images, *masks):
        save(root, pattern, "image" if pattern in images else "mask")
    listing = with_saved_guess(find_dataset(root), tmp_path)
    (guess,) = tmp_path.glob("*.csv")
    assert str(guess) in listing.problems[-1] and not listing.cases
    found = find_dataset(guess)
    wanted = expected(*("+".join(names).replace("{}", "{0}") for names in (images, masks[:used])))
    assert (sorted(files(case, root) for case in found.cases), found.problems) == (wanted, ())
    guess.write_text("corrected")
    with_saved_guess(find_dataset(root), tmp_path)
    assert guess.read_text() == "corrected"


def test_no_guess_is_written_into_the_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    root = touch(tmp_path / "data", "a.png", "a_mask.png", "b.png", "cache/.keep")
    with_saved_guess(find_dataset(root), root / "cache")
    assert [path.is_relative_to(root) for path in tmp_path.rglob("*.csv")] == [False]


@pytest.mark.parametrize("label", ["masks/{}.npy", "images/{}.xml", "labels/{}.txt", "annotations/{}.json"])
def test_a_format_that_is_not_read_is_named(tmp_path, label):
    touch(tmp_path, "README.md", *(pattern.format(n) for n in NUMBERS for pattern in ("images/{}.png", label)))
    with pytest.raises(UserError, match=f"{label.format(1)} and 2 more: passed over") as error:
        find_dataset(tmp_path)
    assert "no masks" not in str(error.value) and "README" not in str(error.value)


def test_one_cause_is_reported_once(tmp_path):
    names = [f"images/scan ({n}).png" for n in range(120)]
    problems = find_dataset(touch(tmp_path, "images/a.png", "masks/a.png", "masks/b.png", *names)).problems
    assert len(problems) == 2 and "without a mask" in problems[1] and "same holds for 119 more" in problems[1]
