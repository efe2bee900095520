"""Tiny datasets, and ways to run the bundle in this process and in others."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.bundle import run
from PIL import Image

from monai_convformer.data.label_space import LabelSpace
from monai_convformer.data.task import read_task
from monai_convformer.utils.errors import user_error

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
STEPS = 20
ARCHITECTURE = {
    "stem_kernel": 3,
    "widths": [8, 16, 16, 16],
    "blocks": [1, 1, 1],
    "decoder_blocks": 1,
    "layers": [1, 1, 1, 1],
    "heads": [1, 1, 1, 1],
    "encoder_width": 16,
    "expansion": 1,
    "points": 2,
    "dropout": 0.1,
}


def write_dataset(folder, count=8, shape=(32, 32), values=(255,), seed=0, names=None):
    """Bright boxes in noise, one for each label value: pictures or volumes, by `shape`."""
    random = np.random.default_rng(seed)
    for name in names or [f"case{number}" for number in range(count)]:
        image, mask = random.integers(0, 60, shape, dtype=np.uint8), np.zeros(shape, np.uint8)
        for index, value in enumerate(values):
            box = tuple(slice(start := random.integers(side // 2), start + side // 3) for side in shape)
            image[box] = image[box] // 2 + 220 - 100 * index
            mask[box] = value
        for part, array in (("images", image), ("masks", mask)):
            (folder / part).mkdir(parents=True, exist_ok=True)
            if len(shape) == 2:
                Image.fromarray(array).save(folder / part / f"{name}.png")
            else:
                nib.save(nib.Nifti1Image(array, np.diag([1.5, 1.5, 2, 1])), folder / part / f"{name}.nii.gz")
    return folder


def write_task(path, **keys):
    small = {"architecture": ARCHITECTURE, "batch_size": 2, "validation_fraction": 0.25, "learning_rate": 0.02}
    path.write_text(json.dumps(small | {"keep": "best"} | keys))
    return path


def label_space(count):
    labels = {f"class {index}": index for index in range(count)}
    return LabelSpace(read_task(CONFIGS / "task.json").model_copy(update={"labels": labels}))


def call(config, configs=CONFIGS, **options):
    run(config_file=str(configs / f"{config}.json"), **options)


def failure(function, *args, **options):
    """The message of the user's mistake that the call ends in."""
    with pytest.raises((RuntimeError, ValueError)) as caught:
        function(*args, **options)
    if user_error(caught.value) is None:
        raise caught.value
    return str(user_error(caught.value))


def read(path):
    return json.loads(path.read_text())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checkpoint(folder):
    return torch.load(folder / "checkpoint/state.pt")


def weights(folder):
    return torch.load(folder / "models/model.pt")


def assert_same_run(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
    for part in ("network", "average"):
        torch.testing.assert_close(checkpoint(one)[part], checkpoint(other)[part], rtol=0, atol=0)
    progress = [read(folder / "configs/run.json")["progress"] | {"minutes": 0} for folder in (one, other)]
    assert progress[0] == progress[1]


class At:
    """A handler that calls `action` with the engine after each iteration that `when` picks."""

    def __init__(self, when, action):
        self.when, self.action = when, action

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.stepped)

    def stepped(self, engine):
        if self.when(engine.state.iteration):
            self.action(engine)


def at(step, action):
    """The override that adds an `At` to training's handlers."""
    handlers = read(CONFIGS / "train.json")["train"]["handlers"]
    return {"train#handlers": [*handlers, At(step if callable(step) else step.__eq__, action)]}


def terminate(engine):
    signal.raise_signal(signal.SIGTERM)


def flags(options):
    return [text for name, value in options.items() for text in (f"--{name}", str(value))]


def bundle_command(*words, **options):
    return ["-m", "monai.bundle", "run", *words, *flags(options)]


@contextmanager
def started(arguments, cwd=ROOT):
    """A Python process in a group of its own, which does not outlive the test."""
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM if "torch.distributed.run" in arguments else signal.SIGKILL)
        process.wait()


def finish(process):
    out, err = process.communicate(timeout=600)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def python(arguments, cwd=ROOT):
    with started(arguments, cwd) as process:
        return finish(process)
