"""Nothing that exists is lost: not to a second run, a full disk or a diverging loss."""

import errno
import os
import shutil
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer import load
from monai_convformer.trained import weights as weights_module
from monai_convformer.trained.weights import load_state, save_state
from monai_convformer.workflows.infer import blocks, predictor
from monai_convformer.workflows.train import run
from monai_convformer.workflows.train.trainer import MOST_SKIPPED_STEPS
from tests.workflows.support import (
    assert_same_run,
    at,
    checkpoint,
    contents,
    failure,
    read,
    terminate,
    weights,
    write_dataset,
    write_task,
)


def test_a_finished_run_is_never_overwritten(train, refused, copy):
    before = contents(copy)
    assert "--resume" in refused(copy)
    train(copy, resume=True)
    assert contents(copy) == before
    shutil.rmtree(copy / "checkpoint")
    assert "Use a new folder" in refused(copy, resume=True)


@pytest.mark.parametrize("name", ["models/mine.pt", "LICENSE", "checkpoint/state.pt"])
def test_a_folder_with_other_files_of_the_same_names_is_refused(name, refused, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert name.split("/")[0] in refused(tmp_path, resume=True)
    assert list(contents(tmp_path).values()) == [b"mine"]


def test_two_runs_cannot_share_a_folder(train, refused, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "LOCK_SECONDS", 0)
    messages = []
    train(tmp_path, **at(3, lambda _: messages.extend([refused(tmp_path), refused(tmp_path, resume=True)])))
    assert "already holds a run" in messages[0]
    assert "in use" in messages[1]
    assert_same_run(tmp_path, trained)


def test_a_full_disk_at_any_write_leaves_a_run_that_resumes(train, refused, trained, tmp_path, monkeypatch):
    """The disk fills once at each file of the bundle, and at the second writing of those that are replaced."""
    replace, seen, target = os.replace, [], None

    def filling(source, destination):
        seen.append(str(destination))
        if target and sum(name.endswith(target[0]) for name in seen) == target[1]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, destination)

    monkeypatch.setattr(os, "replace", filling)
    files = [path.as_posix() for path in contents(trained) if path.parts[0] in ("configs", "docs", "LICENSE")]
    for target in [*((name, 1) for name in files), ("model.pt", 1), ("state.pt", 1), ("state.pt", 2), ("run.json", 2)]:
        seen.clear()
        assert f"{target[0]}: cannot be written: No space left" in refused(tmp_path, resume=True)
        assert not list(tmp_path.rglob(".partial-*"))
    assert checkpoint(tmp_path)["iteration"] > 0
    target = None
    assert_same_run(train(tmp_path, resume=True), trained)


def test_a_failure_in_the_first_validation_leaves_a_model_and_a_checkpoint(train, trained, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(predictor, "predict", lambda *_: torch.empty(2**60))
        train(tmp_path)
    assert checkpoint(tmp_path)["iteration"] == 2 and weights(tmp_path)
    assert_same_run(train(tmp_path, resume=True), trained)


def test_validation_of_many_logits_goes_block_by_block(train, tmp_path, monkeypatch):
    sizes, real = [], predictor.predict
    data, task = write_dataset(tmp_path / "data", shape=(64, 48)), write_task(tmp_path / "task.json", patch=[24, 24])
    job = {"dataset_dir": str(data), "task": str(task), "val_interval": 10}
    whole = read(train(tmp_path / "whole", **job) / "configs/run.json")["progress"]["validation_dice"]
    monkeypatch.setattr(blocks, "MOST_LOGITS", 2 * 32 * 32)
    monkeypatch.setattr(
        predictor, "predict", lambda images, *rest: sizes.append(images[0].numel()) or real(images, *rest)
    )
    progress = read(train(tmp_path / "blocks", **job) / "configs/run.json")["progress"]
    assert 0.7 < progress["validation_dice"] == pytest.approx(whole, abs=0.02) and max(sizes) <= 32 * 32


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(2, 20)), min_size=2, max_size=3), st.booleans())
def test_blocks_cover_every_voxel_in_its_own_place(sides, by_slices):
    shape, patch = zip(*sides, strict=True)
    image = torch.randint(256, (1, *shape), dtype=torch.uint8)
    assert torch.equal(blocks.by_blocks(lambda block: block[0].numpy(), image, 2**20, patch[by_slices:]), image)


def test_training_goes_on_where_compiling_fails(train, trained, tmp_path, monkeypatch, capsys):
    def without_triton(*_):
        raise RuntimeError("Cannot find a working triton installation.")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: without_triton)
    assert_same_run(train(tmp_path, compile=True), trained)
    assert "without torch.compile" in capsys.readouterr().out


def poison(trainer):
    augment = trainer.augmentation
    trainer.augmentation = lambda batch: augment(batch) | {"image": augment(batch)["image"] * torch.nan}
    return augment


def test_a_nan_step_is_skipped_with_its_batch_statistics(train, tmp_path):
    states, healthy = [], []

    def watch(trainer):
        states.append({k: v.clone() for k, v in trainer.network.state_dict().items() if v.is_floating_point()})
        if healthy:
            trainer.augmentation = healthy[0]
        else:
            healthy.append(poison(trainer))

    train(tmp_path, **at(lambda step: 3 <= step <= 5, watch))
    statistic = next(name for name in states[0] if name.endswith("running_mean"))
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=0)
    assert not torch.equal(states[2][statistic], states[1][statistic])
    assert read(tmp_path / "configs/run.json")["progress"]["finished"]


@pytest.mark.parametrize("keep", ["best", "last"])
def test_a_diverged_run_stops_with_its_last_good_weights(keep, refused, tmp_path):
    good, folder = [], tmp_path / "run"

    def blow_up(trainer):
        good.append(weights(folder))
        for parameter in trainer.network.parameters():
            parameter.data.fill_(torch.inf)

    task = str(write_task(tmp_path / "task.json", keep=keep))
    message = refused(folder, task=task, iterations=50, **at(7, blow_up))
    assert f"{MOST_SKIPPED_STEPS} steps in a row" in message
    assert "the model from step 5" in message
    torch.testing.assert_close(weights(folder), good[0])
    assert checkpoint(folder)["iteration"] == 5


def flip_a_weight(path):
    with zipfile.ZipFile(path) as archive:
        member = max((item for item in archive.infolist() if "/data/" in item.filename), key=lambda i: i.file_size)
    data = bytearray(path.read_bytes())
    data[member.header_offset + member.file_size // 2] ^= 0xFF
    path.write_bytes(data)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "one byte": flip_a_weight,
    "wrapped": lambda path: torch.save({"model": torch.load(path)}, path),
    "incomplete": lambda path: torch.save(dict(list(torch.load(path).items())[1:]), path),
    "not a dictionary": lambda path: torch.save(torch.ones(1), path),
    "pickled object": lambda path: torch.save(torch.nn.Linear(1, 1), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_weights_are_refused_by_name(damage, copy):
    DAMAGE[damage](copy / "models/model.pt")
    assert failure(load, copy).startswith(f"{copy / 'models/model.pt'}: ")


def test_a_damaged_checkpoint_is_refused_and_the_model_kept(refused, tmp_path):
    refused(tmp_path, **at(3, terminate))
    path = tmp_path / "checkpoint/state.pt"
    whole, model = path.read_bytes(), (tmp_path / "models/model.pt").read_bytes()
    for damage in ("cut", "one byte", "incomplete"):
        path.write_bytes(whole)
        DAMAGE[damage](path)
        assert refused(tmp_path, resume=True).startswith(f"{path}: ")
    assert (tmp_path / "models/model.pt").read_bytes() == model


def stamp_newer(path, monkeypatch):
    if path.suffix == ".json":
        path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2, "new_key": 0'))
        return
    with monkeypatch.context() as patch:
        patch.setattr(weights_module, "FORMAT_VERSION", 2)
        save_state(path, load_state(path))


@pytest.mark.parametrize("name", ["models/model.pt", "configs/task.json", "configs/run.json"])
def test_a_newer_model_is_refused_by_name(name, copy, monkeypatch):
    stamp_newer(copy / name, monkeypatch)
    assert f"{name}: has format version 2" in failure(load, copy)


def test_a_newer_checkpoint_is_refused_by_name(refused, tmp_path, monkeypatch):
    refused(tmp_path, **at(1, terminate))
    stamp_newer(tmp_path / "checkpoint/state.pt", monkeypatch)
    assert "state.pt: has format version 2" in refused(tmp_path, resume=True)


def test_a_record_cannot_name_a_function_as_its_network(copy):
    record = copy / "configs/run.json"
    record.write_text(record.read_text().replace("monai_convformer.ConvFormer", "builtins.dict"))
    assert "not an installed torch module" in failure(load, copy)
