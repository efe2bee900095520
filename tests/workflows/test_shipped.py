"""The shipped models. They are also released files of format 1, which every later release must open."""

import subprocess
import sys
import zipfile

import nibabel as nib
import numpy as np
import pytest
from monai.bundle import ConfigWorkflow
from PIL import Image
from scipy import ndimage

from monai_convformer import load
from monai_convformer.workflows import TrainedModel
from monai_convformer.workflows.bundle import metadata
from monai_convformer.workflows.locations import shipped_models
from tests.workflows.support import CONFIGS, ROOT, call, read


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


def write_spot(path, skin, lesion):
    """A dark ellipse off the centre of a mottled picture, and where it is."""
    rows, columns = np.indices((300, 400))
    inside = ((rows - 125) / 55) ** 2 + ((columns - 230) / 85) ** 2 < 1
    colours = np.where(inside[..., None], lesion, skin) * np.random.default_rng(0).normal(1, 0.2, (300, 400, 1))
    Image.fromarray(ndimage.gaussian_filter(colours, (1.5, 1.5, 0)).clip(0, 255).astype(np.uint8)).save(path)
    return inside


def test_inference_needs_no_model_in_a_fresh_clone(tmp_path):
    inside = write_spot(tmp_path / "mole.jpg", (215, 170, 150), (110, 65, 45))
    call("inference", input=str(tmp_path / "mole.jpg"), output_dir=str(tmp_path))
    assert dice(np.asarray(Image.open(tmp_path / "mole_seg.png")) == 255, inside) > 0.9


@pytest.mark.parametrize(
    ("model", "skin", "lesion"), [("isic2017", (215, 170, 150), (110, 65, 45)), ("busi", (120,) * 3, (25,) * 3)]
)
def test_picture_models_find_a_drawn_lesion(model, skin, lesion, tmp_path):
    inside = write_spot(tmp_path / "spot.png", skin, lesion)
    assert dice(load(model)(tmp_path / "spot.png") == 255, inside) > 0.9


@pytest.mark.parametrize(
    ("model", "image", "label"),
    [
        ("acdc", "test/images/patient005.nii.gz", "test/masks/patient005_mask.nii.gz"),
        ("hippocampus", "imagesTs/hippocampus_023.nii.gz", "labelsTs/hippocampus_023.nii.gz"),
    ],
)
def test_volume_models_segment_a_real_scan(model, image, label, shared):
    mask, truth = load(model)(shared / "data" / model / image), nib.load(shared / "data" / model / label).get_fdata()
    assert min(dice(mask == value, truth == value) for value in np.unique(truth)) > 0.8


def test_every_model_loads_strictly_and_is_small():
    assert list(shipped_models()) == ["acdc", "busi", "hippocampus", "isic2017"]
    for folder in shipped_models().values():
        assert load(folder).task.name == folder.name
        assert (folder / "models/model.pt").stat().st_size < 25e6
    assert (ROOT / "models/model.pt").stat().st_size < 10e6


def test_the_root_is_the_default_models_bundle():
    default = TrainedModel(None, ROOT)
    described = metadata(default.task, default.record)["network_data_format"]["outputs"]["pred"]
    assert (
        read(CONFIGS / "metadata.json")["network_data_format"]["outputs"]["pred"]["spatial_shape"]
        == described["spatial_shape"]
    )
    workflow = ConfigWorkflow(str(CONFIGS / "inference.json"), workflow_type="infer")
    workflow.initialize()
    assert workflow.check_properties() == []


def test_the_wheel_predicts_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    write_spot(tmp_path / "site/mole.png", (215, 170, 150), (110, 65, 45))
    script = "import monai_convformer.cli as cli; print(cli.__file__); cli.main()"
    arguments = [sys.executable, "-c", script, "predict", "--model", "isic2017", "--input", "mole.png"]
    result = subprocess.run(arguments, cwd=tmp_path / "site", check=True, capture_output=True, text=True)
    assert result.stdout.startswith(str(tmp_path / "site"))
    assert (tmp_path / "site/predictions/mole_seg.png").is_file()
