"""Cross-validation: honest folds, one plan, going on after a stop, several devices, and its folder as a model."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from monai_convformer import UserError, crossval, evaluate, load, predict
from monai_convformer.cli import main
from monai_convformer.commands import crossval as command
from monai_convformer.commands.crossval import training
from monai_convformer.commands.crossval.training import Device, devices_for
from monai_convformer.commands.package import package
from monai_convformer.label import serve
from monai_convformer.reports.tables import read_csv
from monai_convformer.trained.locations import SPLIT
from monai_convformer.trained.model import TrainedModel
from monai_convformer.workflows import BudgetTrainer
from tests.workflows.support import assert_same_run, contents, flags, read, write_dataset, write_task

PATIENTS = {f"$scan{number}": f"p{number // 2}" for number in range(12)}  # MONAI would evaluate such a name
TEST_CASES, EMPTIED = ["$scan10", "$scan11"], "$scan3"


def write_list(folder, names=PATIENTS, **columns):
    lines = [["image", "label", *columns]]
    lines += [[f"images/{n}.png", f"masks/{n}.png", *(str(value(n)) for value in columns.values())] for n in names]
    (folder / "cases.csv").write_text("\n".join(map(",".join, lines)))
    return folder / "cases.csv"


def side(name):
    return "test" if name in TEST_CASES else "val" if PATIENTS[name] == "p0" else "train"


def stems(names):
    return sorted(Path(name).name for name in names)


def split(run):
    return {key: stems(names) for key, names in read(run / SPLIT).items()}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = write_dataset(tmp_path_factory.mktemp("patients"), names=PATIENTS)
    Image.new("L", (32, 32)).save(folder / f"masks/{EMPTIED}.png")
    task = write_task(tmp_path_factory.mktemp("task") / "task.json", keep="best", average=0)
    cases = write_list(folder, patient=PATIENTS.get, split=side)
    return {"dataset_dir": cases, "task": task, "iterations": 20, "folds": 2, "device": "cpu", "val_interval": 10}


@pytest.fixture(scope="module")
def done(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crossval") / "study"
    main(["crossval", *flags(settings | {"output_dir": folder})])
    return folder


@pytest.fixture
def own_data(settings, tmp_path):
    return shutil.copytree(settings["dataset_dir"].parent, tmp_path / "data")


def test_each_case_is_scored_once_by_a_fold_that_never_met_its_patient(done):
    rows, runs = read_csv(done / "evaluation/cases.csv"), [done / "fold0", done / "fold1"]
    assert stems(row["case"] for row in rows) == sorted(PATIENTS.keys() - TEST_CASES)
    for run in runs:
        scored = stems(row["case"] for row in read_csv(run / "evaluation/cases.csv"))
        assert scored == split(run)["val"]
        assert split(run)["test"] == TEST_CASES
        assert not {*map(PATIENTS.get, scored)} & {*map(PATIENTS.get, split(run)["train"])}
        assert read(run / "configs/run.json")["progress"]["saved_iteration"] == 20
    tasks = [read(run / "configs/task.json") for run in runs]
    assert tasks[0] == tasks[1]
    assert tasks[0]["keep"] == "last"
    metrics = read(done / "evaluation/metrics.json")
    assert (metrics["cases"], metrics["cases_that_chose_weights"], len({*metrics["weights"]})) == (10, 0, 2)
    assert read(done / "configs/crossval.json") == {"format_version": 1, "members": ["fold0", "fold1"]}


def test_the_masks_and_scores_are_those_of_the_fold_that_held_the_case_out(done, settings):
    data, models = settings["dataset_dir"].parent, [load(done / f"fold{fold}") for fold in range(2)]
    for row in read_csv(done / "evaluation/label_errors.csv"):
        name = f"{Path(row['case']).name}.png"
        mask = np.array(Image.open(done / f"evaluation/predictions/{row['case']}_seg.png"))
        assert np.array_equal(mask, models[int(row["fold"])](data / "images" / name))
        label = np.array(Image.open(data / "masks" / name))
        assert float(row["dice"]) == pytest.approx(2 * (mask & label).sum() / (mask.sum() + label.sum()))


def test_a_wrong_label_ranks_first(done):
    first, *others = read_csv(done / "evaluation/label_errors.csv")
    assert (Path(first["case"]).name, first["labelled"], first["predicted"]) == (EMPTIED, "background", "foreground")
    assert all(float(row["contradiction"]) < float(first["contradiction"]) for row in others)
    page = (done / "evaluation/report.html").read_text().partition("Likely label errors")[2]
    assert page.index(first["case"]) < page.index(others[0]["case"])


def test_it_goes_on_after_a_stop_to_the_same_result(done, settings, tmp_path, monkeypatch):
    step, steps = BudgetTrainer._iteration, []

    def counted(trainer, *arguments):
        steps.append(trainer.state.iteration)
        if len(steps) == 27:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, *arguments)

    monkeypatch.setattr(BudgetTrainer, "_iteration", counted)
    with pytest.raises(UserError, match=r"SIGTERM(.|\n)*repeat the command\.$"):
        crossval(output_dir=tmp_path, **settings)
    assert not (tmp_path / "evaluation").exists()
    with pytest.raises(UserError, match="not finished in fold1"):
        load(tmp_path)
    crossval(settings["dataset_dir"], tmp_path, resume=True, device="cpu")
    assert steps == [*range(1, 21)] * 2
    assert_same_run(tmp_path / "fold1", done / "fold1")
    assert read(tmp_path / "evaluation/metrics.json")["mean"] == read(done / "evaluation/metrics.json")["mean"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"iterations": 21}, "--iterations 20"),
        ({"iterations": None}, "--iterations 20"),
        ({"iterations": None, "minutes": 1, "resume": True}, "no --minutes"),
        ({"seed": 1}, "--seed 0"),
        ({"folds": 3}, "--folds 2"),
        ({"task": None}, "another --task"),
        ({"preset": "small"}, "no --preset"),
        ({"finetune": "busi"}, "no --finetune"),
    ],
)
def test_other_settings_are_refused(done, settings, changes, cause):
    before = contents(done)
    with pytest.raises(UserError, match=f"was started with {cause}"):
        crossval(output_dir=done, **settings | changes)
    assert contents(done) == before


def test_finished_folds_can_be_scored_in_another_way(done, settings, tmp_path):
    folder = shutil.copytree(done, tmp_path / "study")
    crossval(output_dir=folder, mirror=True, tolerance=3, pixel_spacing=0.5, **settings)
    now, then = (read(one / "evaluation/metrics.json") for one in (folder, done))
    assert (now["mirror"], now["tolerance"], now["unit"], now["weights"]) == (True, 3, "mm", then["weights"])
    assert read(folder / "evaluation/earlier/1/metrics.json") == then


def test_other_labels_or_patients_are_refused(done, settings, own_data):
    for patient in (lambda name: name, PATIENTS.get):
        with pytest.raises(UserError, match="other data or folds"):
            crossval(output_dir=done, **settings | {"dataset_dir": write_list(own_data, patient=patient, split=side)})
        shutil.copy(own_data / "masks/$scan0.png", own_data / "masks/$scan1.png")


def test_a_folder_with_other_work_is_refused(done, settings):
    with pytest.raises(UserError, match="already holds configs"):
        crossval(output_dir=done / "fold0", **settings)


def test_a_mistake_before_training_binds_the_next_try_to_nothing(settings, tmp_path):
    huge = write_task(tmp_path / "huge.json", batch_size=10**8)
    with pytest.raises(UserError, match="memory"):
        crossval(output_dir=tmp_path, **settings | {"task": huge})
    crossval(output_dir=tmp_path, **settings | {"iterations": 1, "fold": 1})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["configs", "fold1", "huge.json"]


def test_given_folds_keep_their_numbers_and_a_case_without_one_only_trains(settings, own_data, tmp_path):
    def fold(name):
        return {"p0": -1, "p1": 1, "p2": 1}.get(PATIENTS[name], 2)

    given = settings | {"dataset_dir": write_list(own_data, patient=PATIENTS.get, fold=fold), "iterations": 1}
    with pytest.raises(UserError, match="gives 2 folds"):
        crossval(output_dir=tmp_path / "study", **given | {"folds": 5})
    folder = crossval(output_dir=tmp_path / "study", **given | {"folds": None})
    assert read(folder / "configs/crossval.json")["members"] == ["fold1", "fold2"]
    scored = {Path(row["case"]).name: int(row["fold"]) for row in read_csv(folder / "evaluation/label_errors.csv")}
    assert scored == {name: fold(name) for name in PATIENTS if fold(name) > 0}
    assert "2 cases that no fold held out" in (folder / "evaluation/report.html").read_text()


def test_a_case_that_two_given_folds_hold_out_is_scored_once(settings, tmp_path):
    data = write_dataset(tmp_path / "data", names="abcd")
    splits = [{"train": [*"ab"], "val": [*"cd"]}, {"train": [*"ad"], "val": [*"bc"]}]
    (data / "splits_final.json").write_text(json.dumps(splits))
    folder = crossval(output_dir=tmp_path / "study", **settings | {"dataset_dir": data, "iterations": 1})
    rows = read_csv(folder / "evaluation/label_errors.csv")
    assert {row["case"]: row["fold"] for row in rows} == {"b": "1", "c": "0", "d": "0"}


def test_what_a_model_to_fine_tune_has_met_is_not_scored(settings, trained, dataset, tmp_path):
    tuned = settings | {"finetune": trained, "iterations": 1, "task": None}
    with pytest.raises(UserError, match="has learned these cases"):
        crossval(output_dir=tmp_path / "study", **tuned | {"dataset_dir": dataset})
    data = write_dataset(shutil.copytree(dataset, tmp_path / "data"), names=["new", "novel"], seed=1)
    folder = crossval(output_dir=tmp_path / "study", **tuned | {"dataset_dir": data})
    assert [row["case"] for row in read_csv(folder / "evaluation/cases.csv")] == ["new", "novel"]


def test_train_takes_one_of_any_number_of_folds(done, settings, train, refused, tmp_path):
    given = {"dataset_dir": str(settings["dataset_dir"]), "folds": 2, "iterations": 1}
    assert "--folds needs the --fold" in refused(tmp_path / "run", **given)
    assert split(train(tmp_path / "run", fold=1, **given)) == split(done / "fold1")


@pytest.mark.parametrize(
    ("typed", "listed", "shown"),
    [(None, None, ["0", "1"]), ("cuda", "3, GPU-a", ["3", "GPU-a"]), ("cuda:0", "3,5", [None])],
)
def test_each_visible_gpu_is_shown_to_one_process(typed, listed, shown, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": listed} if listed else {})
    devices = devices_for(torch.device("cuda", 0), typed)
    assert [device.environment.get("CUDA_VISIBLE_DEVICES") for device in devices] == shown


def test_processes_side_by_side_share_a_cache_and_give_the_same_folds(done, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "devices_for", lambda *_: [Device("cpu")] * 2)
    start, cache, prepared = training._start, tmp_path / "cache", []
    monkeypatch.setattr(training, "_start", lambda *job: prepared.append({*cache.glob("*.case")}) or start(*job))
    folder = crossval(output_dir=tmp_path / "study", cache_dir=cache, **settings)
    assert prepared == [{*cache.glob("*.case")}] * 2
    assert len(prepared[0]) == 10
    for fold in ("fold0", "fold1"):
        assert_same_run(folder / fold, done / fold)
        assert "The run is finished" in (folder / f"logs/{fold}.log").read_text()


@pytest.fixture
def side_by_side(tmp_path, monkeypatch):
    """Trains folds by a shell script in place of Python. The device is in $GPU, and the option --fold in $5."""

    def side_by_side(script, folds):
        (python := tmp_path / "python").write_text(f"#!/bin/sh\ncd '{tmp_path}'\n{script}\n")
        python.chmod(0o755)
        monkeypatch.setattr(training.sys, "executable", str(python))
        monkeypatch.setattr(training, "POLL_SECONDS", 0.01)
        devices = [Device("cuda", {"GPU": name}) for name in "ab"]
        training._train_side_by_side({fold: {"fold": fold} for fold in range(folds)}, devices, tmp_path)

    return side_by_side


def test_a_device_that_fails_takes_no_other_fold(side_by_side, tmp_path):
    with pytest.raises(UserError, match=r"^Fold 0: cuda is full\.$"):
        side_by_side('[ $GPU = b ] && echo $5 >> trained || { echo "error: cuda is full."; exit 1; }', 4)
    assert (tmp_path / "trained").read_text().split() == ["--fold=1", "--fold=2", "--fold=3"]


def test_a_stop_reaches_every_process(side_by_side, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    script = """trap 'touch saved$GPU; exit 1' TERM; touch ready$GPU
    [ $GPU = b ] && { until [ -e readya ]; do sleep 0.01; done; sleep 0.2; kill $PPID; }
    for i in $(seq 200); do sleep 0.05; done"""
    with pytest.raises(UserError, match="repeat the command"):
        side_by_side(script, 3)
    assert sorted(path.name for path in tmp_path.glob("saved*")) == ["saveda", "savedb"]
    assert signal.getsignal(signal.SIGTERM) is handler
    assert not (tmp_path / "fold2.log").exists()


def test_the_folder_is_the_ensemble_of_its_folds(done, settings, tmp_path):
    image = settings["dataset_dir"].parent / f"images/{TEST_CASES[0]}.png"
    folds = [load(done / f"fold{fold}").probabilities(image) for fold in range(2)]
    assert np.abs(folds[0] - folds[1]).max() > 0.01
    np.testing.assert_allclose(load(done).probabilities(image), np.mean(folds, 0), atol=1e-4)
    (result,) = predict(done, image, tmp_path / "masks")
    assert np.array_equal(Image.open(result["output"]), load(done)(image))
    metrics = evaluate(done, settings["dataset_dir"], tmp_path / "test")
    assert (metrics["cases"], metrics["weights"]) == (2, read(done / "evaluation/metrics.json")["weights"])


def test_its_archive_holds_every_fold_and_the_pooled_scores(done, tmp_path):
    shutil.unpack_archive(package(model=done, output_dir=tmp_path), tmp_path)
    bundle = tmp_path / "convformer_study"
    assert read(bundle / "models/metrics.json") == read(done / "evaluation/metrics.json") | {"out_of_fold": True}
    assert len(load(bundle).others) == 1


def test_monai_label_is_given_every_fold(done, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "monailabel.main", SimpleNamespace(Main=lambda: SimpleNamespace(run=list)))
    monkeypatch.setenv("MONAI_LABEL_DATASTORE_FILE_EXT", "[]")
    monkeypatch.setattr(serve, "act_as_command", list)
    for _ in range(2):  # a restart knows its copy
        monkeypatch.setattr(sys, "argv", ["serve", f"--model={done}", f"--studies={done}", f"--app_dir={tmp_path}"])
        serve.main()
    assert TrainedModel(tmp_path / "model" / done.name).digest == TrainedModel(done).digest
