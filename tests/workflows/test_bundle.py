"""A run's folder as a MONAI bundle, and the commands that users type."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.networks.nets import DynUNet
from PIL import Image

from monai_convformer import cli, load
from monai_convformer.workflows.config import paths_as_typed
from tests.workflows.support import (
    CONFIGS,
    ROOT,
    assert_same_run,
    bundle_command,
    call,
    contents,
    failure,
    flags,
    python,
    read,
    weights,
)


def test_the_documented_commands_and_a_moved_run_from_another_folder(options, trained, dataset, tmp_path):
    def succeed(command, cwd=ROOT):
        result = python(command, cwd)
        assert result.returncode == 0, result.stderr

    succeed(bundle_command("training", config_file="configs/train.json", output_dir=tmp_path / "run", **options))
    assert_same_run(tmp_path / "run", trained)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    scoring = {"model": moved, "dataset_dir": dataset, "output_dir": tmp_path / "scores"}
    succeed(bundle_command(config_file="configs/evaluate.json", **scoring))
    assert read(tmp_path / "scores/metrics.json")["mean"]["dice"] > 0.8
    shutil.copytree(dataset / "images", tmp_path / "case#2")
    succeed(bundle_command(config_file=moved / "configs/inference.json", input="case#2", output_dir="1.10"), tmp_path)
    assert len(list(tmp_path.glob("1.10/*_seg.png"))) == 8


def test_paths_are_read_as_typed_and_lists_and_expressions_as_monai_reads_them():
    words = ["run", "--dataset_dir=2024_01", "--output-dir", "a,b", "--seed", "1", "--resume", "--finetune", "1e3"]
    assert paths_as_typed(words) == {"dataset_dir": Path("2024_01"), "output_dir": Path("a,b"), "finetune": Path("1e3")}
    for text in ("['a','b']", "a,b", "$@bundle_root", "'a#b'", "null"):
        assert paths_as_typed(["--input", text]) == {}


def test_a_run_says_where_its_cache_is_and_keeps_it_within_bounds(train, tmp_path, capsys):
    (tmp_path / "cache").mkdir()
    (stale := tmp_path / f"cache/{'0' * 24}.case").write_text("of an earlier size")
    os.utime(stale, (time.time() - 60,) * 2)
    train(tmp_path / "run", iterations=1, cache_dir=str(tmp_path / "cache"), cache_gb=0)
    assert f"{tmp_path / 'cache'}, and holds 0 MB" in capsys.readouterr().out
    assert not stale.exists() and len(list(tmp_path.glob("cache/*"))) == 16


def test_a_runs_own_evaluation_needs_no_model(trained, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call("evaluate", trained / "configs", dataset_dir=str(dataset))
    assert (tmp_path / "evaluation/metrics.json").is_file()


def test_a_run_records_how_it_was_made_and_no_path(train, trained, dataset, tmp_path, tmp_path_factory):
    paths = {"dataset_dir": f"$'{dataset}'", "cache_dir": str(tmp_path / "cache"), "finetune": str(trained)}
    folder = train(tmp_path / "run", seed=7, **paths, **{"loss#smooth": 0.5})
    record = read(folder / "configs/run.json")
    assert record["seed"] == 7
    assert record["versions"].keys() >= {"monai-convformer", "monai", "torch", "python"}
    sides = read(folder / "logs/split.json")
    assert sorted(sides["train"] + sides["val"]) == [f"case{number}" for number in range(8)]
    assert record["config"]["loss"]["smooth"] == 0.5
    assert record["network_def"]["out_channels"] == 2
    files = contents(folder)
    assert any(name.parts[0] == "logs" for name in files)
    for place in (tmp_path_factory.getbasetemp(), ROOT):
        assert not [name for name, content in files.items() if bytes(place) in content]


def test_the_weights_are_a_bare_state_dict(trained):
    network = ConfigParser({"network": read(trained / "configs/run.json")["network_def"]}).get_parsed_content("network")
    assert tuple(network.load_state_dict(weights(trained))) == ([], [])


@pytest.mark.parametrize(("kind", "config"), [("train", "train.json"), ("infer", "inference.json")])
def test_monai_finds_every_property(kind, config, trained, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workflow = ConfigWorkflow(
        str(trained / "configs" / config), workflow_type=kind, **options if kind == "train" else {}
    )
    workflow.initialize()
    assert workflow.check_properties() == []
    assert not list(tmp_path.iterdir())


def test_another_network_trains_and_predicts(train, dataset, tmp_path):
    network = {
        "_target_": "DynUNet",
        "spatial_dims": "$@plan.spatial_dims",
        "in_channels": "$@plan.channels",
        "out_channels": "$@plan.num_classes",
        "kernel_size": [3, 3, 3],
        "strides": [1, 2, 2],
        "upsample_kernel_size": [2, 2],
        "filters": [4, 8, 8],
        "deep_supervision": True,
    }
    folder = train(tmp_path / "run", network_def=network, iterations=2)
    call("inference", model=str(folder), input=str(dataset / "images/case0.png"), output_dir=str(tmp_path))
    assert (tmp_path / "case0_seg.png").is_file()
    assert isinstance(load(folder).network, DynUNet)


def test_a_baseline_is_the_network_of_its_overlay_and_no_other(train, refused, tmp_path):
    folder = train(tmp_path / "run", baseline="dynunet", iterations=2)
    assert isinstance(load(folder).network, DynUNet)
    assert "another network_def" in refused(folder, baseline="segresnet", iterations=2, resume=True)
    assert "--baseline" in refused(tmp_path / "a", baseline="unet")
    for other in ({"variant": "no_epe"}, {"network_def#dropout": 0.5}):
        assert "replaces the whole network" in refused(tmp_path / "a", baseline="dynunet", **other)


def test_other_preprocessing_follows_the_model_everywhere(train, dataset, tmp_path):
    steps = read(CONFIGS / "train.json")["preprocessing"]["transforms"]
    negate = {"_target_": "ScaleIntensityd", "keys": "image", "minv": None, "maxv": None, "factor": -2}
    folder = train(tmp_path / "run", **{"preprocessing#transforms": [*steps, negate]})
    image, truth = dataset / "images/case0.png", np.asarray(Image.open(dataset / "masks/case0.png"))
    call("inference", model=str(folder), input=str(image), output_dir=str(tmp_path / "a"))
    call("inference", folder / "configs", input=str(image), output_dir=str(tmp_path / "b"))
    for mask in (load(folder)(image), *(Image.open(tmp_path / name / "case0_seg.png") for name in "ab")):
        assert (np.asarray(mask) == truth).mean() > 0.95
    other = {"preprocessing#transforms": steps[:2], "output_dir": str(tmp_path / "c")}
    assert "own preprocessing" in failure(call, "inference", model=str(folder), input=str(image), **other)


def test_preprocessing_that_predictions_could_not_repeat_is_refused(refused, tmp_path):
    steps = read(CONFIGS / "train.json")["preprocessing"]["transforms"]
    shift = {"_target_": "ShiftIntensityd", "keys": "image", "offset": "@shift"}
    assert "@shift" in refused(tmp_path, shift=1, **{"preprocessing#transforms": [*steps, shift]})


def test_the_short_commands_run_the_same_workflows_quietly(options, trained, dataset, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cli.main(["check", "--dataset_dir", str(dataset)])
    assert "No problems found" in capsys.readouterr().out
    cli.main(["train", *flags(options), "--output_dir", "@run", "--amp", "true", "--resume"])
    assert_same_run(tmp_path / "@run", trained)
    cli.main(["evaluate", "--model", "@run", "--dataset_dir", str(dataset)])
    assert (tmp_path / "evaluation/cases.csv").is_file()
    arguments = ["predict", "--model", "@run", "--input", *(str(dataset / f"images/case{n}.png") for n in range(2))]
    result = python(["-c", "from monai_convformer.cli import main; main()", *arguments], cwd=tmp_path)
    assert (result.returncode, result.stdout) == (
        0,
        "Predicting with @run, which segments foreground in 2D images.\n"
        "2 of 2 masks are in predictions, and their sizes in volumes.csv.\n",
    )
    assert all(line.startswith("Predicting") for line in result.stderr.splitlines() if line)


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_lists_every_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert {word.removeprefix("--") for word in capsys.readouterr().out.split()} >= cli.COMMANDS[command][
        0
    ].model_fields.keys()


def test_the_short_command_takes_its_intervals_as_numbers(options, tmp_path):
    intervals = ["--val_interval", "10", "--checkpoint_minutes", "0.5"]
    cli.main(["train", *flags(options | {"iterations": 10}), *intervals, "--output_dir", str(tmp_path)])
    assert read(tmp_path / "configs/run.json")["progress"]["saved_iteration"] == 10


def test_the_short_commands_score_masks_and_draw_attention(trained, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ["--model", str(trained)]
    cli.main(["predict", *model, str(trained), "--mirror", "--input", str(dataset / "images")])
    cli.main(["score", *model, "--masks", "predictions", "--dataset_dir", str(dataset)])
    assert read(tmp_path / "evaluation/metrics.json")["mean"]["dice"] > 0.8
    cli.main(["attention", *model, "--input", str(dataset / "images/case0.png"), "--point", "10", "12"])
    assert list(tmp_path.glob("attention/case0*.png"))
