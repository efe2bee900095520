import json
import unicodedata
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer.data.channels import in_order, usual_channel_names
from monai_convformer.data.inputs import Input, find_inputs
from monai_convformer.data.layouts import find_dataset
from monai_convformer.utils.errors import UserError


def touch(root, names):
    paths = [root / name for name in (names.split() if isinstance(names, str) else names)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths


def names(*args, **options):
    return [found.name for found in find_inputs(*args, **options)]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a.jpg b.v2.nii.gz c.PNG notes.txt ._a.jpg Thumbs.db a_superpixels.png", "a b.v2 c"),
        ("a/image.nii.gz b/image.nii.gz", "a/image b/image"),
        ("a.jpg a.png b.png", "a_jpg a_png b"),
        ("a.png a_mask.png a_mask_1.png eye_mask.png", "a eye_mask"),
        ("images/a.png masks/a.png", "images/a"),
        ("a_0000.nii a_0001.nii", "a_0000 a_0001"),
        ("a_0000.nii b_0001_0000.nii b_0002_0000.nii", "a b_0001 b_0002"),
        ("images/a.png images/a_seg.png masks/a.png masks/a_seg.png", "images/a images/a_seg"),
        ("Tissue_Images/a.png Binary_masks/a.png", "Tissue_Images/a"),
        ("JPEGImages/a.jpg SegmentationClass/a.png SegmentationObject/a.png", "JPEGImages/a"),
        ("a_json/img.png a_json/label.png a_json/label_viz.png a_json/label_names.txt", "a_json/img"),
        ("sub-1/anat/sub-1_T1w.nii derivatives/labels/sub-1/anat/sub-1_dseg.nii", "sub-1/anat/sub-1_T1w"),
    ],
)
def test_a_folder(tmp_path, files, expected):
    touch(tmp_path, files)
    assert names(tmp_path) == expected.split()


def test_listed_files_gain_only_the_folders_that_part_them(tmp_path):
    paths = touch(tmp_path, "a/image.nii.gz b/image.nii.gz b/c.png b/c_mask.png")
    assert names([*paths, str(paths[0])]) == ["a/image", "b/image", "c", "c_mask"]
    assert find_inputs(str(paths[0])) == [Input((paths[0],), "image")]


@given(
    st.sets(
        st.tuples(
            st.sampled_from(["", "a/", "A/", "a/a/"]),
            st.sampled_from(["a", "A", "a_png", "a_png_2", "é", "e\u0301", "..", "."]),
            st.sampled_from([".png", ".PNG", ".jpg"]),
        ).map("".join),
        min_size=1,
        max_size=30,
    )
)
def test_every_file_gets_its_own_name_inside_the_output_folder(tmp_path_factory, files):
    paths = touch(tmp_path_factory.mktemp("names"), sorted(files))
    found = find_inputs(paths)
    assert [item.images for item in found] == [(path,) for path in paths]
    assert len({unicodedata.normalize("NFC", item.name).lower() for item in found}) == len(paths)
    for item in found:
        assert not PurePosixPath(item.name).is_absolute() and not {"", ".", ".."} & set(item.name.split("/"))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            "images/a_0000.nii images/a_0001.nii images/b_0000.nii images/b_0001.nii labels/a.nii labels/b.nii",
            "images/a images/b",
        ),
        ("p1/t2.nii p1/flair.nii p1/seg.nii p2/t2.nii p2/flair.nii p2/seg.nii", "p1 p2"),
        ("p1/p1-t2w.nii p1/p1-t1c.nii p1/p1-seg.nii", "p1/p1"),
    ],
)
def test_channels_are_grouped_as_in_training(tmp_path, files, expected):
    touch(tmp_path, files)
    found = find_inputs(tmp_path, channels=2)
    assert [item.images for item in found] == [case.images for case in find_dataset(tmp_path).cases]
    assert [item.name for item in found] == expected.split()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("{}_pre.nii", "{}_post.nii", "c_1 c_2"),
        ("{}_2.nii", "{}_1.nii", "c_1 c_2"),
        ("{}/venous.nii", "{}/arterial.nii", "c_1 c_2"),
        ("{}/{}_t2.nii", "{}/{}_adc.nii", "c_1/c_1 c_2/c_2"),
        ("pre/{}_pre.nii", "post/{}_post.nii", "pre/c_1 pre/c_2"),
        ("{}/dwi/sub-{}_adc.nii", "{}/anat/sub-{}_FLAIR.nii", "c_1/dwi/sub-c_1 c_2/dwi/sub-c_2"),
    ],
)
def test_a_lists_channels_are_found_again_in_the_list_and_in_its_folder(tmp_path, first, second, expected):
    rows = [[first.format(case, case), second.format(case, case), f"../{case}.nii"] for case in ("c_1", "c_2")]
    touch(root := tmp_path / "scans", [name for row in rows for name in row])
    touch(root, [row[0].replace("_t2", "_dwi") for row in rows])  # a modality that was not listed
    (root / "cases.csv").write_text("\n".join(map(",".join, [["image_1", "image_2", "label"], *rows])))
    (root / "new.csv").write_text("\n".join(";".join(row[:2]) for row in [["image_1", "image_2"], *rows]))
    (root / "list.json").write_text(json.dumps({"test": [{"image": row[:2]} for row in rows]}))
    images = [case.images for case in find_dataset(root / "cases.csv").cases]
    words = usual_channel_names(images)
    for place in (".", "cases.csv", "new.csv", "list.json"):
        assert [item.images for item in find_inputs(root / place, channels=2, words=words)] == images
    assert names(root, channels=2, words=words) == expected.split()
    assert in_order(images[0][::-1], words) == [*images[0]]


def test_words_that_differ_from_case_to_case_name_no_channels(tmp_path):
    assert usual_channel_names([touch(tmp_path, "a/s1.nii a/s2.nii"), touch(tmp_path, "b/s2.nii b/s1.nii")]) == ()


def test_one_patients_folder_or_files_are_one_scan(tmp_path):
    t2, adc = touch(tmp_path, "p1/t2.nii p1/adc.nii")
    assert find_inputs(tmp_path / "p1", channels=2) == find_inputs([t2, adc], channels=2) == [Input((adc, t2), "p1")]


def test_numbered_pictures_are_not_a_colour_models_channels(tmp_path):
    touch(tmp_path, "a_0001.jpg a_0002.jpg a_0003.jpg b_0000.jpg b_0001.jpg b_0002.jpg b_0003.jpg")
    assert len(find_inputs(tmp_path, channels=3)) == 7


def test_outputs_are_not_read_as_inputs(tmp_path, monkeypatch):
    touch(tmp_path, "a.png out/a.png")
    monkeypatch.chdir(tmp_path)
    assert names(".", exclude=tmp_path / "out") == ["a"]


def test_a_missing_entry_of_a_list_is_left_to_fail_alone(tmp_path):
    assert names([tmp_path / "gone.png", *touch(tmp_path, "a.png")]) == ["gone", "a"]


def test_nothing_to_predict_is_an_error(tmp_path):
    for given_input, words in [
        (tmp_path / "gone", "gone does not exist"),
        (tmp_path, "no image"),
        ([], "empty"),
        ("", "empty"),
    ]:
        with pytest.raises(UserError, match=words):
            find_inputs(given_input)


def test_a_dicom_series_is_one_input(shared):
    clinical = shared / "data/clinical"
    assert find_inputs(clinical / "abdomen_dicom") == [Input((clinical / "abdomen_dicom",), "abdomen_dicom")]
    assert names(clinical) == ["abdomen_dicom", "heart_ct", "lung_ct", "slicer_chest/CTChest4"]
