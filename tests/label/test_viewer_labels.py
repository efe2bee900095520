"""Masks on their way to 3D Slicer, and labels on their way back."""

import json

import nibabel as nib
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from monai_convformer.data.files import read_labels, read_scan
from monai_convformer.data.task import read_task
from monai_convformer.data.viewer_labels import as_dataset_mask, saved_segments, viewer_classes
from monai_convformer.utils.errors import UserError
from monai_convformer.workflows import ForMonaiLabeld
from tests.label import slicer
from tests.workflows.support import CONFIGS, failure, label_space

TASK = read_task(CONFIGS / "task.json").model_copy(update={"labels": {"background": 0, "LV": 205, "Myo": 2, "RV": 9}})
TURNED = np.array([[0.96, -0.28, 0, 30], [0.28, 0.96, 0, -12], [0, 0, 1, 7], [0, 0, 0, 1]]) @ np.diag([2, 1, 3, 1])
MOVED = TURNED @ nib.affines.from_matvec(np.eye(3), [1, 2, 0])
STEP = 80  # between the grey levels of the classes, so that they outlast JPEG


def picture(name, orientation, shape=(16, 24)):
    def write(folder):
        blocks = np.arange(np.prod(shape) // 64).reshape(shape[0] // 8, -1) % 4
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        pixels = np.kron(blocks * STEP, np.ones((8, 8))).astype(np.uint8)
        Image.fromarray(pixels).save(folder / name, dpi=(72, 150), exif=exif)
        return folder / name

    return pytest.param(write, id=f"{name}, turned {orientation}, {shape}")


def volume(about, qform, sform, shape=(6, 5, 4), unit="mm"):
    def write(folder):
        scan = nib.Nifti1Image(np.random.default_rng(0).integers(0, 4, shape, np.uint8) * STEP, None)
        scan.header.set_zooms((2, 1, 3))
        scan.header.set_xyzt_units(unit)
        scan.set_qform(qform, int(qform is not None))
        scan.set_sform(sform, 2 * (sform is not None))
        nib.save(scan, folder / "scan.nii.gz")
        return folder / "scan.nii.gz"

    return pytest.param(write, id=about)


def stack(folder):
    pages, metadata = np.random.default_rng(0).integers(0, 4, (5, 6, 7), np.uint8), {"axes": "ZYX", "spacing": 3}
    tifffile.imwrite(folder / "stack.tif", pages * STEP, imagej=True, metadata=metadata | {"unit": "um"})
    return folder / "stack.tif"


def classes_of(grey):
    return np.rint(grey / STEP).astype(np.uint8)


@pytest.mark.parametrize(
    "write",
    [
        *(picture(name, orientation) for name in ("a.JPG", "a.tif") for orientation in range(1, 9)),
        picture("a.jpg", 6, (16, 16)),
        picture("a.png", 3),
        volume("no place", None, None),
        volume("qform", TURNED, None),
        volume("sform", None, TURNED),
        volume("two places", TURNED, MOVED),
        volume("metres", TURNED, TURNED, unit="meter"),
        volume("one slice", TURNED, MOVED, shape=(6, 1, 4)),
        stack,
    ],
)
def test_a_mask_lies_on_the_image_as_itk_reads_it_and_comes_back(write, tmp_path):
    scan, (shown, affine) = read_scan(image := write(tmp_path)), slicer.load(image)
    classes = classes_of(scan.array)
    result = ForMonaiLabeld()(
        {"scan": scan, "pred": classes, "label_space": label_space(4), "result_extension": ".nrrd"}
    )
    np.testing.assert_array_equal(result["pred"][0], classes_of(shown))
    np.testing.assert_allclose(result["image_meta_dict"]["original_affine"], affine, atol=1e-5)
    for name in ("label.nii.gz", "label.nrrd"):
        mask = as_dataset_mask(image, slicer.save(tmp_path / name, classes_of(shown), affine), TASK, None, tmp_path)
        np.testing.assert_array_equal(read_labels(mask, scan).values, np.array([0, 205, 2, 9])[classes[0]])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    image = volume("", TURNED, MOVED).values[0](tmp_path_factory.mktemp("case"))
    scan, affine = read_scan(image), slicer.load(image)[1]

    def read(values, info, name="label.nii", place=affine, task=TASK, **fields):
        return viewer_classes(slicer.save(image.with_name(name), values, place, **fields), scan, task, info)

    return classes_of(scan.array[0]), read, affine


@given(st.permutations(["background", "LV", "myo", "RV ", "Segment_1"]), st.sets(st.sampled_from(["LV", "myo", "RV "])))
def test_classes_go_by_name_however_segments_are_ordered_deleted_or_added(case, order, deleted):
    truth, read, _ = case
    masks = {"LV": truth == 1, "myo": truth == 2, "RV ": truth == 3, "background": truth == 0}
    masks["Segment_1"] = (truth == 0) & (not deleted)
    expected = truth * ~np.any([truth < 0, *(masks[name] for name in deleted)], axis=0)
    values, info = slicer.export({name: masks[name] for name in order if name not in deleted})
    np.testing.assert_array_equal(read(values, info), expected)


def test_a_segment_that_may_be_a_renamed_class_is_refused(case):
    truth, read, _ = case
    renamed = slicer.export({"LV": truth == 1, "wall": truth == 2, "RV": truth == 3})
    assert "has 'wall', which the model does not know, and nothing of its 'Myo'" in failure(read, *renamed)
    beside = slicer.export({"LV": truth > 3, "Myo": truth > 3, "RV": truth > 3, "Segment_4": truth == 1})
    assert "'Segment_4'" in failure(read, *beside)
    assert "does not name" in failure(read, truth, [{"name": "LV", "idx": 1}])
    assert "label_info must be" in failure(read, truth, ["LV"])


def test_other_clients_may_state_the_values_themselves(case):
    truth, read, _ = case
    np.testing.assert_array_equal(read(7 * (truth == 3), [{"name": "RV", "value": 7}]), 3 * (truth == 3))


def test_a_segmentation_has_its_own_names_and_may_be_cropped(case):
    truth, read, affine = case
    names = {"Segment0_Name": "RV", "Segment0_LabelValue": "5", "Segment0_Layer": "0"}
    inner, place = np.zeros_like(truth), affine @ nib.affines.from_matvec(np.eye(3), [2, 2, 0])
    inner[2:4, 2:4] = 3
    found = read(np.full((2, 2, 4), 5), [{"name": "LV", "idx": 1}], "label.seg.nrrd", place, **names)
    np.testing.assert_array_equal(found, inner)


def test_unlabelled_voxels_stay_so_for_a_task_that_has_them(case, tmp_path):
    truth, _, affine = case
    image, task = (
        volume("", TURNED, MOVED).values[0](tmp_path),
        TASK.model_copy(update={"ignore": (77,), "partial": True}),
    )
    values, info = slicer.export({"ignore": truth == 1, "RV": truth == 3})
    mask = as_dataset_mask(image, slicer.save(tmp_path / "label.nii", values, affine), task, info, tmp_path)
    np.testing.assert_array_equal(read_labels(mask, read_scan(image)).values, np.array([0, 77, 0, 9])[truth])


def test_the_names_are_found_in_the_servers_index(tmp_path):
    info, labels = [{"name": "RV", "idx": 1}], [tmp_path / "labels/final" / name for name in ("a.nrrd", "b.nrrd")]
    entry = {"labels": {"final": {"ext": ".nrrd", "info": {"label_info": info}}}}
    (tmp_path / "datastore_v2.json").write_text(json.dumps({"objects": {"a": entry}}))
    assert [*saved_segments(labels).values()] == [info, None]


@given(st.lists(st.integers(1, 5), min_size=2, max_size=3, unique=True), st.booleans(), st.booleans())
def test_a_nameless_value_never_means_another_class(case, values, as_dataset, has_first):
    labels = {"background": 0} | {f"class {value}": value for value in values}
    task, (truth, read, _) = TASK.model_copy(update={"labels": labels}), case
    truth = truth * (truth <= len(values)) * (truth > 1 - has_first)
    saved = np.array([0, *values])[truth] if as_dataset else truth
    try:
        found = read(saved, None, task=task)
    except UserError as error:
        found = str(error)
    if isinstance(found, str):
        assert "in a draft and" in found
        assert {*saved.ravel()} <= {*labels.values()} & {*range(len(labels))}
    else:
        np.testing.assert_array_equal(found, truth)
