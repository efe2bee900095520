"""What release 0.1.0 stored: a run on `write_dataset`'s pictures, stopped after 17 of its 20 steps."""

import shutil
from pathlib import Path

import pytest

from tests.workflows.support import call, checkpoint, read


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stopped_run_0.1.0.zip"), tmp_path)
    return tmp_path


def test_it_resumes_to_where_that_release_ended(stored):
    call("train", output_dir=str(stored / "run"), dataset_dir=str(stored / "data"), resume=True, device="cpu")
    assert checkpoint(stored / "run")["network"]["conv_stem.conv.weight"].sum() == pytest.approx(-0.95152, abs=1e-3)
    assert read(stored / "run/configs/run.json")["progress"]["validation_dice"] == pytest.approx(0.975, abs=0.01)


def test_its_own_configs_still_score_it(stored):
    call("evaluate", stored / "run/configs", dataset_dir=str(stored / "data"), output_dir=str(stored / "scores"))
    assert read(stored / "scores/metrics.json")["mean"]["dice"] > 0.9
