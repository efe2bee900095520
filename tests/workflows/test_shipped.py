"""The shipped models. They are also released files of format 1, which every later release must open."""

import json
import os
import re
import subprocess
import sys
import zipfile
from importlib.metadata import distributions

import nibabel as nib
import numpy as np
import pytest
from monai.bundle import ConfigWorkflow
from PIL import Image
from scipy import ndimage

from monai_convformer import load
from monai_convformer.trained.locations import shipped_models
from monai_convformer.trained.metadata import metadata
from monai_convformer.workflows import TrainedModel
from tests.workflows.support import CONFIGS, ROOT, call, flags, read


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


def test_the_nuclei_model_finds_drawn_nuclei_and_none_on_empty_glass():
    random, nuclei = np.random.default_rng(0), load("nuclei")
    inside = ((np.indices((240, 240)) % 48 - 24) ** 2).sum(axis=0) < 11**2
    colours = np.where(inside[..., None], (80, 45, 130), (225, 160, 195)) * random.normal(1, 0.15, (240, 240, 1))
    assert dice(nuclei(ndimage.gaussian_filter(colours, (1, 1, 0)).clip(0, 255).astype(np.uint8)) > 0, inside) > 0.85
    assert not load("nuclei", any_scan=True)(random.normal(238, 2, (200, 200, 3)).astype(np.uint8)).any()


def test_the_whole_heart_model_segments_a_real_scan(shared):
    image, label = (min((shared / "data/hvsmr" / part).iterdir()) for part in ("imagesTs", "labelsTs"))
    mask, truth = load("whole-heart")(image), nib.load(label).get_fdata()
    assert dice(mask > 0, truth > 0) > 0.85
    assert min(dice(mask == ventricle, truth == ventricle) for ventricle in (1, 2)) > 0.8


def test_the_head_and_neck_model_finds_a_real_mandible(shared):
    label = min((shared / "data/openkbp/test").glob("*/segmentations/Mandible.nii.gz"))
    model = load("head-neck")
    mask = model(label.parents[1] / "ct.nii.gz")
    assert dice(mask == model.task.labels["Mandible"], nib.load(label).get_fdata() > 0) > 0.7


def test_every_model_loads_strictly_and_is_small():
    assert list(shipped_models()) == ["acdc", "busi", "head-neck", "hippocampus", "isic2017", "nuclei", "whole-heart"]
    for folder in shipped_models().values():
        assert load(folder).task.name == folder.name
        assert (folder / "models/model.pt").stat().st_size < 25e6
    assert (ROOT / "models/model.pt").stat().st_size < 10e6
    assert sum(path.stat().st_size for path in (ROOT / "models").rglob("model.pt")) < 75e6  # a wheel stays under 80 MB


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


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that the wheel is installed in."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target"]
    subprocess.run([*install, folder / "site", *folder.glob("*.whl")], check=True)
    return folder / "site"


def installed(site, *arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


COMMANDS = """
import json, runpy, sys
sys.modules["numba"] = None  # the ops then run in plain PyTorch, which spares compiling them for a new folder
_, script, commands = sys.argv
for words in json.loads(commands):
    sys.argv = [script, *words]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        assert not end.code, words
print(sys.modules["monai_convformer"].__file__)
"""


def test_the_wheels_commands_work_outside_the_checkout(site, options, dataset, tmp_path):
    inside = write_spot(tmp_path / "mole.png", (215, 170, 150), (110, 65, 45))
    commands = [
        ["check", "--dataset_dir", str(dataset)],
        ["train", *flags(options | {"iterations": 2}), "--output_dir", "run"],
        ["evaluate", "--model", "run", "--dataset_dir", str(dataset)],
        ["package", "--model", "run"],
        ["package", "--model", "acdc"],
        ["predict", "--input", "mole.png"],
    ]
    result = installed(site, "-c", COMMANDS, site / "bin/convformer", json.dumps(commands), cwd=tmp_path)
    assert result.stdout.splitlines()[-1] == str(site / "monai_convformer/__init__.py")
    assert dice(np.asarray(Image.open(tmp_path / "predictions/mole_seg.png")) == 255, inside) > 0.9
    for name in ("convformer_run", "convformer_acdc"):
        with zipfile.ZipFile(tmp_path / f"dist/{name}_v0.1.0.zip") as archive:
            assert f"{name}/models/metrics.json" in archive.namelist()
            assert [member for member in archive.namelist() if member.endswith(".pt")] == [f"{name}/models/model.pt"]


def test_help_answers_without_torch(site, tmp_path):
    result = installed(site, "-X", "importtime", site / "bin/convformer", "train", "--help", cwd=tmp_path)
    assert "--dataset_dir" in result.stdout
    assert "monai_convformer.cli" in result.stderr
    assert "torch" not in result.stderr


def test_the_wheel_names_the_licence_of_all_its_weights(site):
    (described,) = (distribution.metadata for distribution in distributions(path=[str(site)]))
    terms = [(path.parents[1] / "docs/data_license.txt").read_text() for path in site.rglob("model.pt")]
    assert len(terms) == len(shipped_models()) + 1
    licences = {re.search(r"under (.+?):", text)[1].replace(" ", "-") for text in terms}
    assert set(described["License-Expression"].split(" AND ")) == {"Apache-2.0", *licences}
