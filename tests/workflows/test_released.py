"""What earlier releases stored: each a stopped run, its data, and the masks that its release predicted.

That of 0.1.0 has pictures. That of 0.2.0 has volumes, and a step of preprocessing of its own.
"""

import shutil
from pathlib import Path

import monai.bundle
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

from monai_convformer import load
from monai_convformer.commands.package import package
from monai_convformer.data.files import read_scan
from tests.workflows.support import CONFIGS, call, checkpoint, read, weights
from tests.workflows.test_rounds import fine_tune, handed

ENDS = {"0.1.0": (-0.95152, 0.975), "0.2.0": (7.0498, 0.416)}  # the first weight's sum and the Dice, once resumed


@pytest.fixture(params=ENDS)
def release(request, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(f"stopped_run_{request.param}.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


def assert_stored_masks(folder, differing=0.0):
    stored, given = (
        np.concatenate([read_scan(place / mask.name).array.ravel() for mask in sorted(Path("masks").iterdir())])
        for place in (Path("masks"), folder)
    )
    assert len(np.unique(stored)) > 1
    assert np.mean(stored != given) <= differing


@pytest.mark.parametrize("configs", [Path("run/configs"), CONFIGS], ids=["own configs", "today's"])
def test_it_predicts_the_same_masks_and_resumes_to_where_its_release_ended(release, configs):
    call("inference", configs, model="run", input="data/images", device="cpu", amp=False)
    assert_stored_masks(Path("predictions"))
    own = read(Path("run/configs/run.json"))["preprocessing"]
    overrides = {"preprocessing": own} if own and configs == CONFIGS else {}
    call("train", configs, output_dir="run", dataset_dir="data", resume=True, device="cpu", amp=False, **overrides)
    total, dice = ENDS[release]
    assert checkpoint(Path("run"))["network"]["conv_stem.conv.weight"].sum() == pytest.approx(total, abs=1e-3)
    assert read(Path("run/configs/run.json"))["progress"]["validation_dice"] == pytest.approx(dice, abs=0.01)


def test_its_own_configs_score_load_export_and_fine_tune_it(release):
    run = Path("run")
    call("evaluate", run / "configs", dataset_dir="data")
    assert read(Path("evaluation/metrics.json"))["mean"]["dice"] > ENDS[release][1] - 0.1
    torch.testing.assert_close(monai.bundle.load("run", bundle_dir=".", device="cpu").state_dict(), weights(run))

    # As MONAI Label and the exports read it, without `initialize`.
    parser = ConfigParser(read(run / "configs/inference.json") | {"bundle_root": "run"})
    parser.get_parsed_content("network_def").load_state_dict(weights(run))
    assert parser.get_parsed_content("post_transforms" if release != "0.1.0" else "postprocessing").transforms

    call("train", run / "configs", finetune="run", dataset_dir="data", iterations=1, output_dir="tuned", device="cpu")
    assert read(Path("tuned/configs/run.json"))["learned_before"]
    before = weights(run)
    fine_tune(run, handed(Path("data"))[:2])
    assert not all(map(torch.equal, weights(run / "rounds/1").values(), before.values()))


def test_its_archive_predicts_nearly_the_same_masks_in_mixed_precision(release):
    shutil.unpack_archive(package(model="run"), "unpacked")
    call("inference", Path("unpacked/convformer_run/configs"), input="data/images", device="cpu")
    assert_stored_masks(Path("predictions"), differing=0.001)
    assert load("unpacked/convformer_run").task == load("run").task
