"""Forked workers leave what one process would."""

import os
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from monai_convformer.data.outputs import LEDGER
from monai_convformer.workflows import MaskWriter
from monai_convformer.workflows.infer import workers
from tests.workflows.support import call, contents, failure, read

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")


@pytest.fixture
def predict(trained, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "cases_at_once", lambda: 2)
    monkeypatch.setattr(workers, "SHARE", 3)
    images = shutil.copytree(dataset / "images", tmp_path / "images")
    return lambda run="run_with_workers": call(
        "inference", run_id=run, model=trained, input=images, output_dir=tmp_path / "out"
    )


@pytest.fixture
def writers(tmp_path, monkeypatch):
    """Each case's name, and whether this process wrote its mask."""
    real, folder = MaskWriter.write, tmp_path / "writers"
    folder.mkdir()

    def write(self, case):
        (folder / case["name"]).write_text(str(os.getpid()))
        return real(self, case)

    monkeypatch.setattr(MaskWriter, "write", write)
    return lambda: {path.name: int(path.read_text()) == os.getpid() for path in folder.iterdir()}


def test_large_and_damaged_pictures_among_small_ones_end_as_in_one_process(predict, writers, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "SMALL_BYTES", 2**14)
    Image.open(tmp_path / "images/case5.png").resize((200, 200)).save(tmp_path / "images/case5.png")
    (tmp_path / "images/case2.png").write_text("no picture")
    message = failure(predict)
    assert "case2.png" in message and "7 of 8 masks" in message
    assert {name for name, is_ours in writers().items() if is_ours} == {"case0", "case5", "case6"}
    shared = contents(tmp_path / "out")
    assert failure(predict) == message and contents(tmp_path / "out").keys() == shared.keys()
    assert len((tmp_path / "out" / LEDGER).read_text().split("_seg.png")) == 1 + 7  # none was written twice

    shutil.rmtree(tmp_path / "out")
    assert failure(predict, "run") == message
    assert [name.name for name, data in contents(tmp_path / "out").items() if shared[name] != data] == [LEDGER]


def test_a_worker_that_dies_is_reported_and_the_next_command_goes_on(predict, tmp_path, monkeypatch):
    real, parent = MaskWriter.write, os.getpid()

    def write(self, case):
        return os._exit(9) if case["name"] == "case7" and os.getpid() != parent else real(self, case)

    with monkeypatch.context() as patch:
        patch.setattr(MaskWriter, "write", write)
        assert "Run the command again" in failure(predict)
    predict()
    results = read(tmp_path / "out/results.json")
    assert len(results) == 8 and all(np.any(Image.open(result["output"])) for result in results)
