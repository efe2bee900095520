"""Ordinary kinds of dataset, from their files through the plan to a few steps of training."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from monai.bundle import run
from pydicom import uid

from monai_convformer.cli import main
from monai_convformer.data.task import read_task
from monai_convformer.utils.errors import UserError
from monai_convformer.workflows import train_options
from monai_convformer.workflows.dataset import study

TRAIN = str(Path(__file__).parents[3] / "configs/train.json")
NAMES = {"background": 0, "organ": 1, "rare": 2}


def pairs(shape, count=3):
    """Images from 100 to 130, brighter by 100 inside their masks."""
    for number in range(count):
        mask = np.zeros(shape, "u1")
        mask[tuple(slice(side // 4, side // 2 + 1) for side in shape)] = 1
        yield number, np.random.default_rng(number).integers(100, 130, shape, "u1") + 100 * mask, mask


def folders(make, root, shape, change=None, suffix=".nii.gz", spacing=(1, 1, 1), count=3):
    for number, *pair in pairs(shape, count):
        for folder, array in zip(("images", "labels"), change(number, *pair) if change else pair, strict=True):
            make.file(root / folder / f"c{number}{suffix}", array, spacing)


def decathlon_4d(make, root):
    for number, image, mask in pairs((16, 16, 12)):
        make.file(root / f"imagesTr/c{number}.nii.gz", np.stack([image, image * np.float32(40)], -1))
        make.file(root / f"labelsTr/c{number}.nii.gz", mask)
    make.file(root / "dataset.json", {"modality": {"0": "T2", "1": "ADC"}, "labels": [*NAMES]})
    return {"channels": 2, "intensity": "mri", "labels": NAMES}  # no case has the rare structure


def nnunet_channels(make, root):
    for number, image, mask in pairs((16, 16, 12)):
        for channel in range(3):
            make.file(root / f"imagesTr/c{number}_000{channel}.nii.gz", image + channel)
        make.file(root / f"labelsTr/c{number}.nii.gz", mask)
    make.file(root / "dataset.json", {"channel_names": {"0": "T1", "1": "T2", "2": "FLAIR"}, "labels": NAMES})
    return {"channels": 3, "intensity": "mri", "labels": NAMES}


def few_thick_sagittal_slices(make, root):
    folders(make, root, (5, 32, 24), spacing=(8, 1, 1))
    return {"slice_axis": 0, "patch": (32, 24)}


def many_thick_slices(make, root):
    folders(make, root, (16, 16, 40), spacing=(1, 1, 5))
    return {"slice_axis": None, "spacing": (1, 1, 5)}


def ct_with_a_small_rare_class_and_an_empty_mask(make, root):
    def change(number, image, mask):
        mask[:2, :2, :2] = 2 * (number == 0)
        return np.where(mask, np.int16(200), image - np.int16(220)), mask * (number < 3)

    folders(make, root, (16, 16, 16), change, count=4)
    return {"window": (150, 250), "labels": {"background": 0, "label_1": 1, "label_2": 2}}


def one_scan_smaller_than_any_patch(make, root):
    folders(make, root, (3, 5, 2), count=1)
    return {"patch": (4, 4, 4)}


def two_scans_of_unlike_size(make, root):
    folders(make, root, (30, 30, 30), lambda number, *pair: [array[: 30 - 20 * number] for array in pair], count=2)
    return {"image_dims": 3}


def thin_lines_in_large_pictures(make, root):
    folders(
        make,
        root,
        (304, 400),
        lambda _, image, mask: (image, np.tri(304, 400, 1, "u1") - np.tri(304, 400, -1, "u1")),
        ".png",
    )
    return {"size": (304, 400), "foreground_share": 0.5}


def grey_among_colour(make, root):
    def change(number, image, mask):
        return np.dstack([image, image // 2, image]) if number else image, mask * (255 if number else 1)

    folders(make, root, (24, 32), change, ".png")
    return {"channels": 3, "intensity": "photo", "labels": {"background": 0, "foreground": 255}}


def sixteen_bit_pictures(make, root):
    folders(make, root, (24, 32), lambda _, image, mask: (image * np.uint16(280), mask), ".tif")
    return {"channels": 1, "intensity": "photo"}


def colour_masks(make, root):
    colours = np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], "u1")
    folders(make, root, (24, 32), lambda _, image, mask: (image, colours[mask + 2 * np.roll(mask, 12, 1)]), ".png")
    return {"labels": {"background": 0, "label_#0000ff": 0x10000FF, "label_#ff0000": 0x1FF0000}}


def nifti_slices(make, root):
    folders(make, root, (24, 32))
    return {"image_dims": 2, "intensity": "mri", "size": (24, 32)}


def slicer_segments(make, root):
    for number, image, mask in pairs((16, 16, 12)):
        make.file(root / f"p{number}/image.nii.gz", image)
        header = (
            "NRRD0004\ntype: uchar\ndimension: 3\nspace: right-anterior-superior\nsizes: 16 16 12\nencoding: raw\n"
            "space directions: (1,0,0) (0,1,0) (0,0,1)\nspace origin: (0,0,0)\n"
            f"Segment0_Name:=Liver\nSegment0_Layer:=0\nSegment0_LabelValue:={number + 1}\n\n"
        )
        (root / f"p{number}/Segmentation.seg.nrrd").write_bytes(header.encode() + (mask * (number + 1)).tobytes("F"))
    return {"class_names": ["background", "Liver"]}


def dicom_series(make, root):
    for number, image, mask in pairs((16, 16, 12)):
        make.file(root / f"p{number}/label.nii.gz", mask, (-1, -1, 1))
        for index, plane in enumerate(image.T):
            meta = pydicom.dataset.FileMetaDataset()
            meta.TransferSyntaxUID, meta.MediaStorageSOPClassUID = uid.ExplicitVRLittleEndian, uid.CTImageStorage
            file = pydicom.FileDataset("", {}, bytes(128), meta, is_implicit_VR=False)
            file.update(
                {"SOPClassUID": uid.CTImageStorage, "SeriesInstanceUID": "1.2", "Modality": "CT"}
                | {"Rows": 16, "Columns": 16, "SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"}
                | {"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "PixelRepresentation": 0}
                | {"ImagePositionPatient": [0, 0, index], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
                | {"PixelSpacing": [1, 1], "RescaleIntercept": -180, "RescaleSlope": 1}
                | {"PixelData": plane.astype("<u2").tobytes()}
            )
            file.save_as(root / f"p{number}/{index}.dcm")
    return {"intensity": "ct", "oriented": True, "spacing": (1, 1, 1)}


@pytest.mark.parametrize(
    "write",
    [
        decathlon_4d,
        nnunet_channels,
        few_thick_sagittal_slices,
        many_thick_slices,
        ct_with_a_small_rare_class_and_an_empty_mask,
        one_scan_smaller_than_any_patch,
        two_scans_of_unlike_size,
        thin_lines_in_large_pictures,
        grey_among_colour,
        sixteen_bit_pictures,
        colour_masks,
        nifti_slices,
        slicer_segments,
        dicom_series,
    ],
)
def test_a_dataset_is_planned_and_trained_as_it_is(make, tmp_path, write):
    expected = write(make, tmp_path / "data")
    places = {f"{name}_dir": str(tmp_path / folder) for name, folder in [("dataset", "data"), ("output", "run")]}
    run(config_file=TRAIN, cache_dir=str(tmp_path / "cache"), iterations=2, device="cpu", **places)
    task = read_task(tmp_path / "run/configs/task.json")
    assert {key: getattr(task, key) for key in expected} == expected
    weights = torch.load(tmp_path / "run/models/model.pt", weights_only=True)
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_folds_share_one_plan_and_validate_each_case_once(make, tmp_path):
    folders(make, tmp_path / "data", (24, 32), suffix=".png", count=7)
    places = {"dataset_dir": tmp_path / "data", "cache_dir": tmp_path / "cache"}
    folds = [study(train_options(fold=fold, **places), 0, {}) for fold in range(5)]
    assert sorted(case.name for fold in folds for case in fold.split.val) == [f"c{number}" for number in range(7)]
    assert all(fold.task == folds[0].task for fold in folds)


def test_check_lists_every_problem_at_once(make, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.excepthook", None)  # the command sets its own
    root = tmp_path / "data"
    folders(make, root, (12, 12, 12), count=16)
    make.file(root / "dataset.json", {"labels": NAMES})
    (root / "labels/c0.nii.gz").unlink()
    (root / "images/c1.nii.gz").unlink()
    (root / "images/c2.nii.gz").write_bytes(b"not a scan")
    faults = {
        "labels/c3": (np.full((12, 12, 12), 9, "u1"), "unknown label values 9"),
        "labels/c4": (np.full((12, 12, 12), 0.5, "f"), "not whole numbers"),
        "labels/c5": (np.ones((20, 6, 12), "u1"), "is not that of"),
        "labels/c6": (np.full((12, 12, 12), -2, "i2"), "unknown label values -2"),
        "images/c7": (np.ones((12, 12, 12, 2), "u1"), "2 channel"),
        "images/c8": (np.full((12, 12, 12), np.nan, "f"), "no numbers"),
        "images/c9": (np.ones((12, 12), "u1"), "is a 2D image"),
    }
    for name, (array, _) in faults.items():
        make.file(root / f"{name}.nii.gz", array)
    make.file(root / "labels/c9.nii.gz", np.ones((12, 12), "u1"))
    with pytest.raises(UserError) as refusal:
        main(["check", "--dataset_dir", str(root), "--cache_dir", str(tmp_path / "cache")])
    lines = str(refusal.value).splitlines()
    causes = {"images/c0": "", "labels/c1": "", "images/c2": "damaged"} | {name: f[1] for name, f in faults.items()}
    assert len(lines) == len(causes) + 1  # and where the likeliest pairs are
    for name, cause in causes.items():
        assert any(f"{name}.nii.gz" in line and cause in line for line in lines), name
