"""Stopping a run in every way, and going on."""

import multiprocessing
import os
import random
import signal
import time

import pytest
import torch

from monai_convformer import load
from monai_convformer.workflows.infer import evaluator, predictor
from tests.workflows.support import (
    STEPS,
    assert_same_run,
    at,
    bundle_command,
    call,
    checkpoint,
    contents,
    failure,
    finish,
    read,
    started,
    terminate,
    weights,
    write_dataset,
    write_task,
)

KILLS = int(os.environ.get("CONVFORMER_TEST_KILLS", 3))


def wait_for(path, alive):
    while not path.exists():
        assert alive() or path.exists()
        time.sleep(0.002)


def train_on_one_thread(options):
    torch.set_num_threads(1)
    call("train", **options)


@pytest.mark.parametrize("attempt", range(KILLS))
def test_a_killed_run_resumes_to_the_same_weights(attempt, options, train, trained, tmp_path):
    context = multiprocessing.get_context("forkserver")
    chance, folder = random.Random(attempt), tmp_path / "run"
    step = 0 if attempt % 10 == 0 else chance.randrange(STEPS)
    reached = context.Event()
    hook = at(step, Announce(reached)) if step else {}
    job = options | hook | {"output_dir": str(folder), "cache_dir": str(tmp_path / "cache"), "checkpoint_minutes": 0}
    process = context.Process(target=train_on_one_thread, args=(job,))
    process.start()
    try:
        wait_for(folder / "checkpoint/lock", process.is_alive)
        assert not step or reached.wait(600)
        time.sleep(chance.uniform(0, 0.1 if step else 0.02))
    finally:
        process.kill()
        process.join()
    assert_same_run(train(folder, resume=True), trained)
    assert not list(folder.rglob(".partial-*"))


class Announce:
    def __init__(self, event):
        self.event = event

    def __deepcopy__(self, memo):
        return self

    def __call__(self, engine):
        self.event.set()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_job_saves_and_says_how_to_go_on(number, options, dataset, tmp_path):
    folder = tmp_path / "run"
    job = options | {"output_dir": folder, "iterations": 100_000, "num_workers": 2, "checkpoint_minutes": 0.005}
    with started(bundle_command("training", config_file="configs/train.json", **job)) as process:
        wait_for(folder / "checkpoint/state.pt", lambda: process.poll() is None)
        os.killpg(process.pid, number)
        result = finish(process)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert f"Stopped by {number.name}" in result.stderr
    assert f"--output_dir {folder} --resume True" in result.stderr
    assert read(folder / "configs/run.json")["progress"]["saved_iteration"] == checkpoint(folder)["iteration"]
    assert load(folder)(dataset / "images/case0.png").shape == (32, 32)


def test_a_run_stopped_again_and_again_ends_the_same(train, refused, trained, tmp_path):
    for step in (1, 6, STEPS):
        assert "--resume True" in refused(tmp_path, resume=True, **at(step, terminate))
        assert checkpoint(tmp_path)["iteration"] == step
    assert_same_run(train(tmp_path, resume=True), trained)


def test_a_signal_cuts_validation_short_and_its_score_does_not_count(train, refused, trained, tmp_path, monkeypatch):
    cases, predict = [], predictor.predict

    def signalling(*arguments):
        cases.append(terminate(None))
        return predict(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(predictor, "predict", signalling)
        patch.setattr(evaluator, "voxels_at_once", lambda _: 1)  # one case at a time
        assert "Stopped by SIGTERM" in refused(tmp_path)
    record = read(tmp_path / "configs/run.json")
    assert len(cases) == 1 < len(record["split"]["val"])
    assert record["progress"]["validation_dice"] is None
    assert_same_run(train(tmp_path, resume=True), trained)


def test_a_budget_in_minutes_counts_the_time_before_the_stop(train, refused, tmp_path):
    def spend_it(trainer):
        trainer._clock_start -= 3600
        terminate(trainer)

    refused(tmp_path, iterations=None, minutes=60, **at(3, spend_it))
    progress = read(train(tmp_path, iterations=None, resume=True) / "configs/run.json")["progress"]
    assert (progress["finished"], progress["iterations"]) == (True, 3)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_do_not_change_the_weights(method, train, trained, tmp_path):
    workers = {"num_workers": 2 if method == "fork" else 1, "train#dataloader#multiprocessing_context": method}
    assert_same_run(train(tmp_path, **workers), trained)


def test_the_seed_changes_the_weights(train, trained, tmp_path):
    name = next(iter(weights(trained)))
    assert not torch.equal(weights(train(tmp_path, seed=1))[name], weights(trained)[name])


def test_resuming_something_else_is_refused(refused, tmp_path):
    folder = tmp_path / "run"
    refused(folder, **at(3, terminate))
    before = contents(folder)
    relabelled = write_dataset(tmp_path / "relabelled")
    (relabelled / "masks/case0.png").write_bytes((relabelled / "masks/case1.png").read_bytes())
    for change, complaint in [
        ({"dataset_dir": str(write_dataset(tmp_path / "other", seed=1))}, "other data"),
        ({"dataset_dir": str(relabelled)}, "other data"),
        ({"dataset_dir": None}, "--dataset_dir"),
        ({"task": str(write_task(tmp_path / "task.json", batch_size=3))}, "another task"),
        ({"variant": "no_epe"}, "another task"),
        ({"seed": 1}, "--seed 0"),
        ({"iterations": 21}, "--iterations 20"),
        ({"iterations": None, "minutes": 1}, "no --minutes"),
        ({"loss#smooth": 0.1}, "another loss"),
    ]:
        assert complaint in refused(folder, resume=True, **change)
    assert contents(folder) == before


def test_a_moved_run_resumes_on_moved_data(train, refused, trained, tmp_path):
    refused(tmp_path / "run", **at(5, terminate))
    moved, data = (tmp_path / "run").rename(tmp_path / "moved"), write_dataset(tmp_path / "data")
    assert_same_run(train(moved, resume=True, dataset_dir=str(data), task=None, iterations=None), trained)


def test_resume_needs_a_folder(options):
    assert "--output_dir" in failure(call, "train", resume=True, **options)
