"""Folders as annotation tools and BIDS leave them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from monai_convformer.data.files import content_digest, read_scan
from monai_convformer.data.files.dicom_rtstruct import save_rtstruct
from monai_convformer.data.files.values import COLOUR
from monai_convformer.data.inputs import find_inputs
from monai_convformer.data.layouts import find_dataset
from monai_convformer.data.outputs import OutputFolder
from monai_convformer.utils.errors import UserError
from tests.data.files.test_annotations import areas, masks_of
from tests.data.files.test_dicom import GREY, dicom
from tests.data.files.test_dicom_labels import COLOURS, CORE, segmentation, series
from tests.data.test_layouts import files, touch

NAME = st.text("abé :_1", min_size=1, max_size=6).map(lambda text: f"x{text.replace(':', '')}x")


def pairs(root):
    listing = find_dataset(root)
    assert listing.problems == ()
    return [files(case, listing.root) for case in listing.cases]


def write(path, content):
    touch(path.parent, path.name)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def test_labelme_files_find_their_pictures(tmp_path):
    touch(tmp_path, "a.jpg", "pictures/b.jpg", "pictures/c.jpg")
    for name, stated in [("a", "before.jpg"), ("drawn/first", "..\\pictures\\b.jpg"), ("drawn/c", "C:\\gone\\c.jpg")]:
        write(tmp_path / f"{name}.json", {"shapes": [], "imagePath": stated})
    expected = [("a.jpg", "a.json"), ("pictures/b.jpg", "drawn/first.json"), ("pictures/c.jpg", "drawn/c.json")]
    assert pairs(tmp_path) == expected
    touch(tmp_path, "a_json/img.png", "a_json/label.png", "a_json/label_names.txt")
    assert pairs(tmp_path) == expected
    (tmp_path / "pictures/c.jpg").unlink()
    assert find_dataset(tmp_path).problems[0].startswith("drawn/c.json: its picture is missing")


def test_masks_that_were_made_of_all_drawings_are_used_instead(tmp_path):
    touch(tmp_path, "images/a.png", "masks/a.png")
    write(tmp_path / "images/a.json", {"shapes": []})
    assert pairs(tmp_path) == [("images/a.png", "masks/a.png")]
    write(touch(tmp_path, "images/b.png") / "images/b.json", {"shapes": []})
    assert pairs(tmp_path) == [("images/a.png", "images/a.json"), ("images/b.png", "images/b.json")]


@given(st.dictionaries(NAME, st.integers(1, 2**24 - 1), min_size=1, max_size=5), st.sampled_from(["\n", "\r\n\r\n"]))
def test_cvats_export_gives_colours_and_splits(tmp_path_factory, colours, end):
    colours = {name: colour for colour, name in {c: n for n, c in colours.items() if c % 0x010101}.items()}
    root = tmp_path_factory.mktemp("cvat")
    folders = ("JPEGImages", "SegmentationClass", "SegmentationObject")
    touch(root, "JPEGImages/new.png", *(f"{folder}/{name}.png" for folder in folders for name in ("a", "in/b")))
    lines = [f"{name}:{','.join(map(str, colour.to_bytes(3)))}::" for name, colour in colours.items()]
    write(root / "labelmap.txt", end.join(["\ufeff# label:color_rgb:parts:actions", "background:0,0,0::", *lines]))
    for side, text in {"Train": "a", "Test": "in/b", "default": "a\nin/b"}.items():
        write(root / f"ImageSets/Segmentation/{side}.txt", text)
    listing = find_dataset(root)
    assert ([(c.name, c.split) for c in listing.cases], listing.problems) == ([("a", "train"), ("in/b", "test")], ())
    assert dict(listing.cases[0].labels[0].names).items() >= {COLOUR + c: name for name, c in colours.items()}.items()


@pytest.mark.parametrize(("text", "words"), [("a:1,2::", "line 1: should be"), ("a:1,2,3::\nb:1,2,3::", "one colour")])
def test_a_faulty_labelmap_is_named(tmp_path, text, words):
    write(touch(tmp_path, "JPEGImages/a.png", "SegmentationClass/a.png") / "labelmap.txt", text)
    with pytest.raises(UserError, match=f"labelmap.txt.*{words}"):
        find_dataset(tmp_path)


@given(st.dictionaries(st.integers(1, 999), NAME, min_size=1, max_size=5))
def test_itk_snap_names_the_values(tmp_path_factory, names):
    root = touch(tmp_path_factory.mktemp("snap"), "images/a.nii", "labels/a.nii")
    lines = [
        f'{v:5} 255   0 0    0.5  1  1    "{n}"' for v, n in {0: "Clear Label", 1000: "Label 1000", **names}.items()
    ]
    write(root / "mine.label", "\r\n".join(["####", "# ITK-SnAP Label Description File", *lines]))
    write(root / "README.txt", "1 2 3")
    listing, first = find_dataset(root), min(names)
    assert listing.value_names == names
    planned = {"background": 0, f"label_{first}": first, "label_1000": 1000}
    assert listing.named(planned) == {"background": 0, names[first]: first, "label_1000": 1000}
    write(root / "labels/other.txt", f'{min(names)} 0 0 0 1 1 1 "other"')
    assert "Give each structure one value" in find_dataset(root).problems[0]


def coco(*names):
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    outline = {"image_id": 0, "category_id": 1, "segmentation": [[1, 1, 5, 1, 5, 5]]}
    return {"images": images, "annotations": [outline], "categories": [{"id": 1, "name": "cell"}]}


@pytest.mark.parametrize(
    ("image", "file"),
    [
        ("{}/{}", "{}/_annotations.coco.json"),
        ("images/{}/{}", "annotations/instances_{}.json"),
        ("{}2017/{}", "annotations/instances_{}2017.json"),
    ],
)
def test_coco_files_find_their_pictures(tmp_path, image, file):
    sides = {"train": ["a.png", "b.png"], "test": ["a.png"]}
    for side, names in sides.items():
        write(touch(tmp_path, *(image.format(side, name) for name in names)) / file.format(side), coco(*names))
    expected = {(image.format(side, name), file.format(side)): side for side, own in sides.items() for name in own}
    listing = find_dataset(tmp_path)
    assert ({files(case, tmp_path): case.split for case in listing.cases}, listing.problems) == (expected, ())
    assert len({content_digest(case.labels) for case in listing.cases}) == 3
    assert [case.labels[0].item for case in find_dataset(tmp_path / file.format("train")).cases] == sides["train"]
    write(tmp_path / "cases.csv", "\n".join(["image,label", *map(",".join, expected)]))
    assert {case.labels for case in find_dataset(tmp_path / "cases.csv").cases} == {c.labels for c in listing.cases}


def outlined(folder, path, name="core", **attributes):
    scan = series(folder, **attributes)
    path.parent.mkdir(exist_ok=True)
    save_rtstruct(path, [CORE], scan, [name], COLOURS)
    return scan


def test_dicom_annotations_find_their_series(tmp_path):
    def own(patient, number):
        return {"SeriesInstanceUID": f"1.{number}", "StudyInstanceUID": f"2.{number // 10}", "PatientID": patient}

    outlined(tmp_path / "a", tmp_path / "a/RS", **own("x", 10))
    scan = outlined(tmp_path / "b/ct", tmp_path / "b/plan/1-1.dcm", "other", **own("x", 20))
    segmentation(tmp_path / "b/seg.dcm", scan, CORE.T, names=["core"])
    series(tmp_path / "b/pet", **own("x", 21))
    dicom(tmp_path / "b/plan/dose.dcm", GREY, kind=uid.RTDoseStorage, Modality="RTDOSE")
    outlined(tmp_path / "c", tmp_path / "sets/any.dcm", **own("y", 30))
    assert pairs(tmp_path) == [("a", "a/RS"), ("b/ct", "b/plan/1-1.dcm+b/seg.dcm"), ("c", "sets/any.dcm")]
    listing = find_dataset(tmp_path)
    assert listing.cases[0].patient == listing.cases[1].patient != listing.cases[2].patient
    assert listing.notes[0].startswith("Left out b/pet:")
    assert [item.name for item in find_inputs(tmp_path)] == ["a", "b/ct", "b/pet", "c"]
    shutil.copy(tmp_path / "a/RS", tmp_path / "a/RS2")
    shutil.rmtree(tmp_path / "b/ct")
    problems = " ".join(find_dataset(tmp_path).problems)
    assert "same structure in several of a/RS, a/RS2" in problems and "b/seg.dcm: its series is missing" in problems


def test_a_structure_set_with_other_uids_belongs_to_the_series_around_it_unless_it_is_a_prediction(tmp_path):
    outlined(tmp_path / "a", tmp_path / "a/RS.dcm")
    series(tmp_path / "a", SeriesInstanceUID="9.1", FrameOfReferenceUID="9.2")
    with OutputFolder(tmp_path).writing("a/predicted.dcm") as partial:
        pydicom.dcmread(tmp_path / "a/RS.dcm").save_as(partial)
    assert pairs(tmp_path) == [("a", "a/RS.dcm")]


@pytest.mark.parametrize(
    ("scans", "masks", "images", "structures"),
    [
        ("anat/{}_T1w anat/{}_T2w", "labels/{}/anat/{}_T2w_seg-manual", "anat/{}_T2w", ""),
        ("anat/{}_run-1_T1w anat/{}_run-2_T1w", "a/{}/anat/{}_run-2_space-orig_dseg", "anat/{}_run-2_T1w", ""),
        ("anat/{}_FLAIR dwi/{}_adc func/{}_bold", "{}/{}_msk", "dwi/{}_adc anat/{}_FLAIR", ""),
        ("anat/{}_T1w", "manual/{}/{}_label-L_mask fmriprep/{}/{}_desc-brain_mask", "anat/{}_T1w", ""),
        (
            "anat/{}_T1w",
            "a/{}/{}_label-GM_mask a/{}/{}_T1w_lesion-manual a/{}/{}_space-MNI_T1w",
            "anat/{}_T1w",
            "lesion GM",
        ),
    ],
)
def test_bids_derivatives(tmp_path, scans, masks, images, structures):
    for subject in ("sub-01", "sub-02", "sub-03"):
        touch(tmp_path / subject, *(f"{scan.format(subject)}.nii.gz" for scan in scans.split()))
    subjects = ["sub-01", "sub-02"]
    touch(tmp_path / "derivatives", *(f"{mask.format(s, s)}.nii.gz" for mask in masks.split() for s in subjects))
    write(tmp_path / "derivatives/dseg.tsv", "index\tname\n1\tcord\n")
    write(tmp_path / "derivatives/fmriprep/desc-aseg_dseg.tsv", "index\tname\n1\tcortex\n")
    assert [image for image, _ in pairs(tmp_path)] == [
        "+".join(f"{s}/{image.format(s)}.nii.gz" for image in images.split()) for s in subjects
    ]
    listing = find_dataset(tmp_path)
    assert ([case.group for case in listing.cases], listing.value_names) == (subjects, {1: "cord"})
    assert " ".join(getattr(label, "structure", "") for label in listing.cases[0].labels) == structures


@pytest.mark.parametrize(
    ("masks", "words"),
    [
        ("a/sub-1_dseg", "could belong to any of"),
        ("a/sub-1_FLAIR_seg", "without a scan"),
        ("a/sub-1_run-1_dseg b/sub-1_run-1_dseg", "has masks in a, b"),
        ("a/sub-1_run-1_desc-rater1_mask a/sub-1_run-1_desc-rater2_mask", "several masks"),
    ],
)
def test_doubtful_derivatives_are_refused(tmp_path, masks, words):
    touch(tmp_path, *(f"sub-1/anat/sub-1_run-{run}_T1w.nii" for run in "12"))
    listing = find_dataset(touch(tmp_path, *(f"derivatives/{mask}.nii" for mask in masks.split())))
    assert not listing.cases and words in listing.problems[0]


@pytest.mark.parametrize(
    "name",
    [
        "mask_per_structure",
        "labelme_export",
        "labelme_shapes",
        "voc_export",
        "dicom_labels",
        "gif_masks",
    ],
)
def test_the_specimens_have_their_voxels(shared, name):
    specimens = json.loads((shared / "datasets/cases.json").read_text())
    expected = next(one["voxels"] for one in specimens if one["name"] == name)
    listing, found = find_dataset(shared / "datasets" / name), {}
    for case in listing.cases:
        image, masks = read_scan(case.images), {}
        for label in case.labels:
            masks |= masks_of(label, image) or {"foreground": np.not_equal(read_scan(Path(label)).array, 0)}
        found[case.name.removesuffix("_training")] = {name: area for name, area in areas(masks).items() if area}
    assert listing.problems == ()
    assert found == {case: {name: n for name, n in counts.items() if n} for case, counts in expected.items()}
