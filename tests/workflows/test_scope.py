"""A model refuses scans that are far from those that it learned, and no ordinary one."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from monai.bundle import ConfigParser
from PIL import Image

from monai_convformer import load
from monai_convformer.data.files import Scan
from monai_convformer.data.scope import Scope
from monai_convformer.trained.locations import shipped_models
from monai_convformer.workflows import TrainedModel
from tests.workflows.support import ROOT, call, failure, read, write_dataset

RANDOM = np.random.default_rng(0)
MRI = RANDOM.gamma(2, 100, (30, 30, 10)).astype("f")
CT = RANDOM.choice([-1000, -100, 40, 300], MRI.shape).astype("f")


@given(arrays(np.uint8, st.tuples(st.sampled_from([1, 3]), st.integers(1, 30), st.integers(1, 30))))
def test_a_picture_is_as_bright_in_bytes_as_in_floats(pixels):
    counted, as_floats = (
        Scope.of(Scan(one, np.eye(4), False, "pixel", Path())) for one in (pixels, pixels.astype("f"))
    )
    np.testing.assert_allclose(counted.brightness, as_floats.brightness, atol=2e-4)


@pytest.fixture(scope="module")
def heart():
    return load("acdc")


@pytest.mark.parametrize(
    ("values", "spacing", "words"),
    [
        (CT, (5, 5, 10), "is a CT"),
        (MRI, (0.16, 0.16, 1), "far less than the model's scans"),
        (MRI, (0.0015, 0.0015, 0.01), "far less than the model's scans"),
        (MRI, (50, 50, 100), "far more than the model's scans"),
        (MRI, (12, 12, 12), "far coarser"),
        (np.tile(MRI, (7, 7, 1)), (1, 1, 1), "spacing of exactly 1"),
        (MRI.max() - MRI.clip(MRI.mean() * 1.5), (5, 5, 10), "much brighter"),
    ],
)
def test_a_far_scan_is_refused_with_its_cause(values, spacing, words, heart):
    assert words in failure(heart, values, affine=np.diag([*spacing, 1]))


@given(st.floats(0.6, 1.7), st.floats(0.3, 3), st.floats(0.6, 1.6), st.floats(1e-3, 1e3), st.integers(1, 10))
def test_another_scanners_size_spacing_contrast_and_scale_pass(size, thickness, gamma, gain, slices):
    def scan(values, spacing):
        return Scan(values[None], np.diag([*spacing, 1]), True, "mm", Path())

    other = scan(gain * MRI[..., :slices] ** gamma, (1.5 * size, 1.5 * size, 5 * thickness))
    assert Scope.of(scan(MRI, (1.5, 1.5, 5))).objection(other) is None


def test_an_empty_field_passes_a_model_of_a_few_bright_cells():
    noise = RANDOM.normal(100, 5, (1, 50, 50))
    cells, empty = (Scan(pixels, np.eye(4), False, "pixel", Path()) for pixels in (noise + 900 * (noise > 109), noise))
    assert Scope.of(cells).brightness[0][0] < 0.1 and Scope.of(cells).objection(empty) is None


def test_every_interface_refuses_until_told_otherwise_and_older_runs_go_by_their_task(train, tmp_path):
    data = write_dataset(tmp_path / "data", count=3, shape=(16, 16, 12), values=(1,))
    run, whole = train(tmp_path / "run", dataset_dir=str(data), iterations=1), tmp_path / "whole.nii"
    nib.save(nib.Nifti1Image(RANDOM.integers(0, 60, (30, 30, 30), "u1"), np.diag([4, 4, 4, 1])), whole)
    job = {"input": whole, "output_dir": tmp_path / "out"}
    assert "whole.nii: is 120 x 120 x 120 mm across, far more" in failure(call, "inference", run / "configs", **job)
    stock_app = ConfigParser(read(run / "configs/inference.json") | {"bundle_root": run})
    assert "far more" in failure(stock_app.pre_transforms, {"image": whole})
    call("inference", model=run, any_scan=True, **job)
    np.testing.assert_array_equal(nib.load(tmp_path / "out/whole_seg.nii.gz").dataobj, load(run, any_scan=True)(whole))

    record = read(run / "configs/run.json")
    del record["scope"]
    (run / "configs/run.json").write_text(json.dumps(record))
    assert "far more" in failure(load(run), whole)
    assert load(run)(data / "images/case0.nii.gz").shape == (16, 16, 12)


def test_every_shipped_model_says_what_it_is_for(tmp_path, capsys):
    assert all(TrainedModel(folder).scope.about for folder in (ROOT, *shipped_models().values()))
    Image.fromarray(RANDOM.integers(0, 255, (40, 40), "u1")).save(tmp_path / "a.png")
    call("inference", input=tmp_path / "a.png", output_dir=tmp_path)
    assert "with the default model, which segments skin lesions in dermoscopy" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "path", "words"),
    [
        ("acdc", "data/clinical/heart_ct.nii.gz", "is a CT"),
        ("acdc", "datasets/other_scale/images", "far less"),
        ("hippocampus", "datasets/whole_for_crop/images", "far more"),
    ],
)
def test_real_scans_of_another_kind_are_refused(model, path, words, shared, tmp_path):
    assert words in failure(call, "inference", model=model, input=shared / path, output_dir=tmp_path)


def test_one_slice_gets_the_mask_that_it_has_in_its_volume(heart, shared):
    scan = nib.load(shared / "data/acdc/test/images/patient005.nii.gz")
    values, geometry = (
        scan.get_fdata(),
        {"spacing": scan.header.get_zooms(), "axes": "".join(nib.aff2axcodes(scan.affine))},
    )
    alone, within = heart(values[..., 4:5], **geometry), heart(values, **geometry)[..., 4:5]
    assert alone.shape == within.shape and (alone == within)[within > 0].mean() > 0.9
