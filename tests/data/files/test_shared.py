"""The sample cases and the clinical files."""

import json

import numpy as np
import pytest
from scipy import ndimage

from monai_convformer.data.files import (
    conform,
    is_dicom_series,
    is_hounsfield,
    mask_suffix,
    read_labels,
    read_scan,
    to_classes,
    write_mask,
)
from monai_convformer.utils.errors import UserError

TASKS = {
    "ct": {"spatial_dims": 3, "channels": 1, "hounsfield": True, "oriented": True},
    "dermoscopy": {"spatial_dims": 2, "channels": 3, "hounsfield": False, "oriented": False},
    "ultrasound": {"spatial_dims": 2, "channels": 1, "hounsfield": False, "oriented": False},
}
STORED = {"index": range(8), "mmwhs": [0, 205, 420, 500, 550, 600, 820, 850], "binary": [0, 255]}


def segment(case, folder, image):
    scan = conform(read_scan(folder / image), **TASKS[case["task"]])
    if case["label"]:
        stored = STORED[case["label_encoding"]]
        labels = read_labels(folder / case["label"], scan)
        return scan, to_classes(labels, stored, [f"c{v}" for v in stored], {421: 420}, len(stored) == 2)
    return scan, scan.array[0] > 55 if case["task"] == "ct" else scan.array.mean(axis=0) < 128


def check(case, folder, image, output):
    if case["expected"]["outcome"] == "refused":
        with pytest.raises(UserError) as refusal:
            segment(case, folder, image)
        named = str(folder / (case["label"] or image))
        assert named in str(refusal.value)
        cause = str(refusal.value).replace(named, "").replace(str(folder / image), "").lower()
        assert any(keyword in cause for keyword in case["expected"]["keywords"]), cause
        return
    scan, mask = segment(case, folder, image)
    truth = np.load(folder / case["truth"])
    expected = truth["labels"] if case["label"] else truth["labels"] > 0
    assert mask.shape == expected.shape
    if case["name"] in ("mask_jpeg", "mask_anti_aliased") or image.lower().endswith(".jpg"):
        edge = ndimage.binary_dilation(expected) & ~ndimage.binary_erosion(expected)
        assert (mask == expected)[~edge].all() and (mask != expected).sum() < 40
    else:
        assert (mask == expected).all()
    write_mask(output / f"mask{mask_suffix(scan)}", mask, scan)
    written = read_scan(output / f"mask{mask_suffix(scan)}")
    assert (written.array[0] == mask).all()
    if case["task"] == "ct":
        np.testing.assert_allclose([scan.affine, written.affine], [truth["affine"]] * 2, atol=1e-3)


@pytest.mark.parametrize("family", ["ct", "dicom", "label", "pair", "derm", "us", "mask"])
def test_cases_give_their_expected_outcome(shared, tmp_path, capfd, subtests, family):
    cases = json.loads((shared / "cases/cases.json").read_text())
    cases = [case for case in cases if case["name"].startswith(f"{family}_")]
    assert cases
    for case in cases:
        for image in case["images"]:
            with subtests.test(case["name"]):
                check(case, shared / "cases", image, tmp_path)
                assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "shape", "spacing"),
    [
        ("heart_ct.nii.gz", (120, 126, 164), (1.5, 1.5, 1.5)),
        ("lung_ct.mha", (57, 78, 64), (2.732, 2.732, 5)),
        ("slicer_chest/CTChest4.nrrd", (128, 128, 34), (3.0469, 3.0469, 10)),
        ("abdomen_dicom", (512, 512, 20), (0.9766, 0.9766, 2)),
    ],
)
def test_clinical_scans_are_read_as_ct(shared, name, shape, spacing):
    path = shared / "data/clinical" / name
    scan = conform(read_scan(path), **TASKS["ct"])
    assert scan.shape == shape and scan.spacing == pytest.approx(spacing, abs=1e-3)
    assert is_dicom_series(path) == path.is_dir()


def test_slicer_segmentations(shared):
    folder = shared / "data/clinical/slicer_chest"
    scan = read_scan(folder / "CTChest4.nrrd")
    labels = read_labels(folder / "Segmentation.seg.nrrd", scan)
    assert labels.names[5] == "right lung" and np.median(scan.array[0][labels.values == 5]) < -600
    layered = read_labels(folder / "SegmentationOverlapping.seg.nrrd", scan)
    shared_by = [{layered.names[part] for part in parts} for parts in layered.overlaps.values()]
    assert shared_by and all("overlapping sphere" in names for names in shared_by)


def test_acdc_has_its_true_spacing_and_is_not_ct(shared):
    scan = read_scan(shared / "data/acdc/test/images/patient005.nii.gz")
    assert scan.spacing == pytest.approx((1.40625, 1.40625, 10)) and not is_hounsfield(scan)


@pytest.mark.parametrize(
    ("dataset", "files", "twins"),
    [
        ("deep_colour", "images/case01.tif", "images/case01_*.png"),
        ("tiff_stack", "imagesTr/case01_0000.tif", "images/case01.nii.gz"),
        ("neuro_formats", "images/case01.hdr", "images/case01.nii.gz"),
        ("gif_masks", "training/1st_manual/21_manual1.gif", "labels/21.png"),
    ],
)
def test_specimens_equal_their_clean_twins(shared, dataset, files, twins):
    scan = read_scan(shared / "datasets" / dataset / files)
    twin = read_scan(sorted((shared / f"datasets/{dataset}.clean").glob(twins)))
    assert np.array_equal(scan.array, twin.array) and scan.spacing == twin.spacing
