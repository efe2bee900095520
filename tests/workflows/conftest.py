import logging
import multiprocessing
import shutil
import sys
from functools import partial

import pytest
import torch

from tests.workflows.support import STEPS, call, failure, write_dataset, write_task


@pytest.fixture(scope="module", autouse=True)
def private_process(tmp_path_factory):
    """A workflow sets up logging and error reports for its whole process. One thread matches the subprocesses."""
    threads, root = torch.get_num_threads(), logging.getLogger()
    torch.set_num_threads(1)
    multiprocessing.set_forkserver_preload(["monai_convformer.workflows", "torch.utils.tensorboard", "torch._dynamo"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        patch.setattr(sys, "excepthook", sys.excepthook)
        patch.setattr(sys, "path", [*sys.path])
        patch.setattr(root, "handlers", [*root.handlers])
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="session")
def options(dataset, tmp_path_factory):
    task = write_task(tmp_path_factory.mktemp("task") / "task.json")
    return {"dataset_dir": str(dataset), "task": str(task), "iterations": STEPS, "device": "cpu"}


@pytest.fixture(scope="session")
def train(options):
    def train(folder, **changes):
        call("train", output_dir=str(folder), **options | changes)
        return folder

    return train


@pytest.fixture(scope="session")
def refused(train):
    return partial(failure, train)


@pytest.fixture
def trained(train, tmp_path_factory):
    """A finished run that nothing interrupted, trained once. Tests that change it take a `copy`."""
    folder = tmp_path_factory.getbasetemp() / "trained"
    return folder if folder.exists() else train(folder)


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")
