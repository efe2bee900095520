"""The comparison with nnU-Net. A stand-in plays nnU-Net, unless `NNUNET_PYTHON` names an environment that has it."""

import os

import pytest

from monai_convformer import UserError
from scripts.nnunet import __main__ as command
from tests.workflows.support import flags, read, write_dataset

# It knows that the boxes of `write_dataset` are bright.
STAND_IN = """
import json, sys
from pathlib import Path
import nibabel as nib, numpy as np, tifffile

work, root, _, settings = sys.argv[1:]
raw, settings = next(Path(root).glob("raw/*")), json.loads(settings)
is_flat = json.loads((raw / "dataset.json").read_text())["file_ending"] == ".tif"
read = tifffile.imread if is_flat else lambda path: np.asarray(nib.load(path).dataobj)
segment = lambda image: (image > 99).astype("uint8")
if work == "train":
    for label in raw.glob("labelsTr/*"):
        assert (read(label) == segment(read(raw / "imagesTr" / label.name.replace(".", "_0000.", 1)))).all()
    facts = {"version": "0", "configuration": "any", "memory_gb": 1, "patch": [8, 8], "batch": 2, "minutes": 0.04}
    (Path(root) / "training.json").write_text(json.dumps(facts | {"steps": len([*raw.glob("labelsTr/*")])}))
for image in raw.glob("imagesTs/*") if work == "predict" else ():
    (out := Path(settings["output_dir"])).mkdir(exist_ok=True)
    mask, path = segment(read(image)) * settings["mirror"], out / image.name.replace("_0000", "")
    tifffile.imwrite(path, mask) if is_flat else nib.save(nib.Nifti1Image(mask, nib.load(image).affine), path)
"""


def dataset(folder, shape, values):
    write_dataset(folder / "train", 6, shape, values)
    write_dataset(folder / "test", shape=shape, values=values, seed=1, names=["new1", "new2"])
    return folder


def test_both_learn_the_same_cases_and_are_scored_alike(tmp_path, monkeypatch, capsys):
    (stand_in := tmp_path / "peer.py").write_text(STAND_IN)
    monkeypatch.setattr(command, "PEER", stand_in)
    options = {"dataset_dir": dataset(tmp_path / "data", (16, 18, 12), (7,)), "output_dir": tmp_path / "out"}
    command.main(flags(options))
    printed = capsys.readouterr().out
    assert printed.startswith("6 cases to learn from and 2 to test.")
    assert "| nnU-Net | 0.0 | 6 |" in printed
    scores = {folder.name: read(folder / "metrics.json") for folder in (tmp_path / "out/scores").iterdir()}
    assert [scores[name]["mean"]["dice"] for name in command.MIRRORED] == [1, 0]
    assert scores["ConvFormer"]["cases"] == 2
    assert read(tmp_path / "out/convformer/configs/run.json")["minutes"] == 0.01
    with pytest.raises(UserError, match="other settings"):
        command.main(flags(options | {"minutes": 5}))


def test_it_needs_a_test_split(tmp_path):
    with pytest.raises(UserError, match="labelled test split"):
        command.main(flags({"dataset_dir": write_dataset(tmp_path / "data"), "output_dir": tmp_path / "out"}))


@pytest.mark.skipif("NNUNET_PYTHON" not in os.environ, reason="needs NNUNET_PYTHON, an interpreter with nnunetv2")
@pytest.mark.parametrize("shape", [(40, 32), (20, 18, 16)])
def test_the_real_nnunet_learns_from_the_export(tmp_path, shape):
    options = {"dataset_dir": dataset(tmp_path / "data", shape, (255,)), "output_dir": tmp_path / "out"}
    command.main(flags(options | {"python": os.environ["NNUNET_PYTHON"], "minutes": 0.1, "steps": 101, "memory_gb": 1}))
    assert read(tmp_path / "out/nnunet/training.json")["last_rate"] < 0.6, "its schedule must run to its end"
    assert read(tmp_path / "out/scores/nnU-Net/metrics.json")["mean"]["dice"] > 0.8
