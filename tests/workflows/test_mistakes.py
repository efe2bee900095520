"""Each mistake ends in a few lines that name it."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from monai_convformer import cli
from monai_convformer.training import TrainingStep
from monai_convformer.utils.explain import explain
from monai_convformer.workflows.train import run
from tests.workflows.support import at, bundle_command, call, failure, python, read, write_dataset


@pytest.fixture
def last_words(capsys):
    """What the process would print on standard error if it ended in the call's error."""

    def last_words(function, *arguments, **options):
        with pytest.raises(Exception) as caught:
            function(*arguments, **options)
        capsys.readouterr()
        explain(caught.type, caught.value, caught.tb)
        return capsys.readouterr().err

    return last_words


def assert_short(text, *words):
    assert text.startswith("error: ")
    assert len(text.splitlines()) <= 3
    for word in words:
        assert word in text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ouput_dir": "x"}, ["--ouput_dir", "Did you mean --output_dir?"]),
        ({"learning_rate": 0.1}, ["--learning_rate", "task file"]),
        ({"train#handler": []}, ["Did you mean --train#handlers?"]),
        ({"network_def#droput": 0.1}, ["ConvFormer has no argument droput. Did you mean dropout?"]),
        ({"train#trainer#max_epoch": 3}, ["Did you mean max_epochs?"]),
        ({"network_def#preset": "huge"}, ["ConvFormer", "huge"]),
        ({"network_def#_target_": "NoSuchNet"}, ["NoSuchNet"]),
        ({"train#preprocessing": {"_target_": "Compose"}}, ["would not repeat", "train#augmentation"]),
        ({"preset": "huge"}, ["--preset", "tiny"]),
        ({"iterations": "many"}, ["--iterations", "many"]),
        ({"iterations": True}, ["--iterations", "needs a number"]),
        ({"iterations": 0}, ["--iterations"]),
        ({"minutes": 1}, ["not both"]),
        ({"checkpoint_minutes": "often"}, ["--checkpoint_minutes"]),
        ({"val_interval": 0}, ["--val_interval"]),
        ({"resume": "maybe"}, ["--resume"]),
        ({"device": "gpu"}, ["--device", "gpu"]),
        ({"task": "isic"}, ["--task", "Did you mean isic2017?"]),
        ({"finetune": "nowhere"}, ["nowhere"]),
        ({"dataset_dir": "nowhere"}, ["nowhere"]),
        ({"dataset_dir": "empty"}, ["empty"]),
    ],
)
def test_a_mistake_in_training_is_explained_and_writes_nothing(change, words, last_words, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    assert_short(last_words(train, "run", **change), *words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("config", "change", "word"),
    [
        ("inference", {}, "Give --input"),
        ("inference", {"input": "nowhere"}, "nowhere"),
        ("inference", {"input": "empty"}, "empty"),
        ("inference", {"input": "empty", "model": "empty"}, "configs/task.json"),
        ("inference", {"inptu": "empty"}, "Did you mean --input?"),
        ("evaluate", {}, "Give --dataset_dir"),
        ("evaluate", {"dataset_dir": "nowhere"}, "nowhere"),
        ("evaluate", {"dataset_dir": "empty"}, "empty"),
    ],
)
def test_a_mistake_in_using_a_model_is_explained(config, change, word, last_words, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    assert_short(last_words(call, config, **{"model": str(trained)} | change), word)


def test_the_real_command_ends_without_a_traceback(options, tmp_path):
    typed = options | {"output_dir": tmp_path, "network_def#droput": 0.1}
    result = python(bundle_command("training", config_file="configs/train.json", **typed))
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert len(result.stderr.splitlines()) < 6
    assert result.stderr.endswith("Did you mean dropout?\n")


def test_a_bug_keeps_its_traceback(last_words, train, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "study", lambda *_, **__: int("bug"))
    assert "Traceback" in last_words(train, tmp_path)


def test_lower_case_false_is_false_at_any_depth(train, refused, copy, tmp_path):
    assert "already holds a run" in refused(copy, resume="false")
    seen = []
    words = {"loss#batch": "false", "seed": "null", "network_def#_desc_": "none"}
    train(tmp_path / "run", iterations=1, **words, **at(1, lambda trainer: seen.append(trainer.loss_function.batch)))
    assert seen == [False]
    assert read(tmp_path / "run/configs/run.json")["config"]["network_def"]["_desc_"] == "none"  # often a mode's name


def test_too_little_main_memory_is_found_before_training(last_words, train, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert_short(last_words(train, tmp_path), "memory", "batch_size or patch")
    assert not list(tmp_path.iterdir())


def no_gpu_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("step", [no_gpu_memory, lambda *_: torch.empty(2**60, dtype=torch.uint8)])
def test_running_out_of_memory_says_what_to_lower(step, last_words, train, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingStep, "__call__", step)
    assert_short(last_words(train, tmp_path), "too little memory", "batch_size or patch")


def test_an_error_in_a_worker_names_its_case(last_words, train, tmp_path):
    def lose_the_cache(trainer):
        write_dataset(data, seed=1)
        for path in tmp_path.glob("cache/*.case"):
            path.unlink()

    data = write_dataset(tmp_path / "data")
    job = {"cache_dir": str(tmp_path / "cache"), "num_workers": 1, "iterations": 1000} | at(1, lose_the_cache)
    assert_short(last_words(train, tmp_path / "run", dataset_dir=str(data), **job), "images/case", "changed while")


def test_the_short_command_offers_the_nearest_option(last_words):
    assert_short(last_words(cli.main, ["train", "--dataset-dir", "x"]), "Did you mean --dataset_dir?")


def test_check_lists_every_problem(tmp_path):
    data = write_dataset(tmp_path, count=14)
    for number in range(10):
        (data / f"images/case{number}.png").write_bytes(b"")
    (data / "masks/case10.png").unlink()
    message = failure(cli.main, ["check", "--dataset_dir", str(data)])
    assert [number for number in range(14) if f"case{number}.png" in message] == list(range(11))


def test_torchrun_without_the_overlay_is_refused(refused, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "multi_gpu_train.json" in refused(tmp_path)
