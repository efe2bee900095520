"""The commands as functions, called as a notebook calls them."""

import logging
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import monai_convformer
from monai_convformer import UserError, compare, evaluate, predict
from tests.workflows.support import ROOT, assert_same_run, read


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Call it for a process in which nobody has set up logging. pytest adds its handlers as a test starts."""

    def notebook():
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json", "--output_dir", "theirs"])
        monkeypatch.setattr(logging.getLogger(), "handlers", [])
        for name in ("monai_convformer", "ignite"):
            logging.getLogger(name).setLevel(logging.NOTSET)

    return notebook


def process():
    loggers = [logging.getLogger(name) for name in (None, "monai_convformer", "ignite", "monai.bundle")]
    return {
        "logging": [(logger.level, logger.disabled, [*logger.handlers]) for logger in loggers],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "python": ([*sys.path], sys.excepthook, dict(os.environ), Path.cwd()),
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled()),
    }


def test_the_functions_return_what_the_commands_write_and_leave_the_process_alone(notebook, options, trained, capsys):
    notebook()
    before, data = process(), options["dataset_dir"]
    run = monai_convformer.train(output_dir="$run", **options)
    assert run == Path("$run")
    assert_same_run(run, trained)
    shown = capsys.readouterr()
    assert shown.out.count("The run is finished") == 1
    assert "Training 100%" in shown.err

    assert evaluate(run, data) == read(Path("evaluation/metrics.json"))
    with ThreadPoolExecutor() as thread:
        mirrored = thread.submit(evaluate, [run, trained], data, "@both", mirror=True).result()
    assert (mirrored["mirror"], len(mirrored["weights"])) == (True, 2)
    assert compare(["evaluation", "@both"], scores=["dice"]) == read(Path("comparison/comparison.json"))
    (result,) = predict(run, Path(data, "images/case0.png"), preview=False)
    assert result["output"] == str(Path("predictions/case0_seg.png").absolute())
    assert process() == before


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        ("train", {"iteration": 5}, "Did you mean --iterations"),
        ("train", {"iterations": 0}, "--iterations: Input should be greater than 0"),
        ("train", {"dataset_dir": "missing"}, "missing"),
        ("evaluate", {"model": "missing"}, "The model missing is neither"),
        ("crossval", {"output_dir": "study", "folds": 9}, "9 folds need as many patients"),
    ],
)
def test_a_mistake_is_a_plain_user_error(notebook, dataset, function, changes, message):
    notebook()
    before = process()
    with pytest.raises(UserError, match=message):
        getattr(monai_convformer, function)(**{"dataset_dir": dataset} | changes)
    assert process() == before
    assert not any(Path().iterdir())


def test_a_config_can_be_overridden_and_the_callers_logging_is_kept(notebook, options, capsys):
    notebook()
    logging.getLogger("monai_convformer").setLevel(logging.WARNING)
    run = monai_convformer.train(**options | {"iterations": 1, "loss#batch": True})
    assert read(run / "configs/run.json")["config"]["loss"]["batch"] is True
    assert (run.parent, capsys.readouterr().out) == (Path("runs"), "")
    assert logging.getLogger("monai_convformer").level == logging.WARNING


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in monai_convformer.__all__ if f"### `{name}" not in page] == []
