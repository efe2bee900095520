"""Stock MONAI parts in the real configs."""

import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.engines import SupervisedEvaluator
from monai.handlers import MeanDice, from_engine
from monai.losses import DiceCELoss
from monai.transforms import AsDiscreted
from PIL import Image

from monai_convformer import load
from monai_convformer.training.loss import for_deep_supervision
from tests.workflows.support import (
    CONFIGS,
    assert_same_run,
    at,
    call,
    checkpoint,
    read,
    terminate,
    weights,
    write_dataset,
)

BOTH = ["image", "label"]
TRAIN, INFERENCE = read(CONFIGS / "train.json"), read(CONFIGS / "inference.json")
STEPS = TRAIN["preprocessing"]["transforms"]
ZOO_DICE = {"_target_": "MeanDice", "include_background": False}
ZOO_DICE["output_transform"] = "$monai.handlers.from_engine(['pred', 'label'])"
ONE_HOT = {"_target_": "AsDiscreted", "keys": ["pred", "label"], "argmax": [True, False], "to_onehot": 2}


def part(target, keys=BOTH, **arguments):
    return {"_target_": target, "keys": keys, **arguments}


def dice(one, other):
    return 2 * ((one > 0) & (other > 0)).sum() / ((one > 0).sum() + (other > 0).sum())


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("volumes"), count=4, shape=(20, 16, 12), values=(5,))


SPATIAL = {
    "flip": [part("Flipd", spatial_axis=0)],
    "crop": [part("SpatialCropd", roi_start=[0, 0], roi_end=[26, 28])],
    "several": [
        part("ToTensord"),
        part("Rotate90d"),
        part("Resized", spatial_size=[40, 24], mode=["bilinear", "nearest"]),
        part("SpatialPadd", spatial_size=[44, 30]),
    ],
}


@pytest.mark.parametrize("name", SPATIAL)
def test_a_spatial_step_is_undone_wherever_the_model_predicts(name, train, dataset, tmp_path):
    steps = [*STEPS[:2], *SPATIAL[name][:1], STEPS[2], *SPATIAL[name][1:]]
    run = train(tmp_path / "run", iterations=30, val_interval=10, **{"preprocessing#transforms": steps})
    image, truth = dataset / "images/case0.png", np.asarray(Image.open(dataset / "masks/case0.png"))
    mask = load(run)(image)
    assert dice(mask, truth) > 0.8 > dice(mask[::-1], truth)
    assert dice(load(run).probabilities(image)[1] > 0.5, mask) > 0.99
    assert dice(load([run, run])(image), mask) > 0.99
    call("inference", run / "configs", input=str(image), output_dir=str(tmp_path / "out"))
    np.testing.assert_array_equal(Image.open(tmp_path / "out/case0_seg.png"), mask)

    stock_app = ConfigParser(read(run / "configs/inference.json") | {"bundle_root": run})  # as MONAI Label runs it
    case, (network, inferer) = stock_app.preprocessing({"image": image}), (stock_app.network, stock_app.inferer)
    with torch.no_grad():
        served = stock_app.post_transforms(case | {"pred": inferer(case["image"][None], network)[0]})
    np.testing.assert_array_equal(served["pred"].T * 255, mask)


@pytest.mark.parametrize(
    ("step", "place", "words"),
    [
        (part("Lambdad", func="$torch.fliplr"), 3, "Lambdad would leave masks in the wrong place"),
        (part("Flipd", "image", spatial_axis=0), 3, "Flipd would leave masks in the wrong place"),
        (part("CropForegroundd", source_key="label"), 3, "CropForegroundd fails on an image without a label"),
        (part("Flipd", spatial_axis=0), 1, "Flipd moves voxels, so it must come after ToWorkingGridd"),
        (part("Resized", spatial_size=[20, 20]), 3, "Resized blends the label's classes"),
        (part("RandFlipd"), 3, "RandFlipd is random"),
        (part("LoadImaged"), 0, "must start with LoadScand"),
    ],
)
def test_a_step_that_cannot_be_undone_is_refused_by_name_before_training(step, place, words, refused, tmp_path):
    assert words in refused(tmp_path / "run", **{"preprocessing#transforms": [*STEPS[:place], step, *STEPS[place:]]})
    assert not (tmp_path / "run").exists()


def test_the_zoos_postprocessing_inverts_and_saves_on_the_scans_grid(train, volumes, tmp_path):
    steps = [*STEPS, part("Orientationd", axcodes="LAS", labels=None), part("Flipd", spatial_axis=1)]
    run = train(tmp_path / "run", dataset_dir=str(volumes), val_interval=10, **{"preprocessing#transforms": steps})
    scan = nib.load(volumes / "images/case0.nii.gz").as_reoriented([[2, -1], [0, 1], [1, -1]])
    nib.save(nib.Nifti1Image(np.asarray(scan.dataobj), scan.affine), tmp_path / "scan.nii")
    zoo = [
        part("Activationsd", "pred", softmax=True),
        part("Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=False),
        part("AsDiscreted", "pred", argmax=True),
        part("SaveImaged", "pred", output_dir="@output_dir", separate_folder=False, print_log=False),
    ]
    places = {"input": str(tmp_path / "scan.nii"), "output_dir": str(tmp_path / "out")}
    call("inference", run / "configs", **places, **{"postprocessing#transforms": zoo})
    mask = load(run)(tmp_path / "scan.nii")
    assert dice(mask, scan.get_fdata() > 150) > 0.7
    for name in ("scan_trans", "scan_seg"):
        saved = nib.load(tmp_path / f"out/{name}.nii.gz")
        assert dice(saved.get_fdata(), mask) > 0.99
        np.testing.assert_allclose(saved.affine, scan.affine, atol=1e-4)


@pytest.mark.parametrize("place", [0, 2])
def test_stock_postprocessing_may_decide_the_classes_at_any_place(place, trained, dataset, tmp_path):
    steps = [*INFERENCE["postprocessing"]["transforms"]]
    steps.insert(place, part("AsDiscreted", "pred", argmax=place == 0, to_onehot=2 if place else None))
    image = dataset / "images/case0.png"
    call("inference", model=trained, input=image, output_dir=tmp_path, **{"postprocessing#transforms": steps})
    np.testing.assert_array_equal(Image.open(tmp_path / "case0_seg.png"), load(trained)(image))


def test_a_stock_flip_mirrors_each_sample_and_not_its_channels(train, tmp_path):
    data = write_dataset(tmp_path / "data")
    for path in (data / "images").iterdir():
        grey = np.asarray(Image.open(path))
        Image.fromarray(np.stack([grey, grey // 2, 255 - grey], axis=-1)).save(path)
    outputs = []
    for name, steps in (("plain", []), ("flipped", [part("RandFlipd", spatial_axis=0, prob=1)])):
        watch = at(1, lambda trainer: outputs.append(trainer.state.output))
        train(tmp_path / name, dataset_dir=str(data), iterations=1, **{"train#augmentation#transforms": steps}, **watch)
    for plain, flipped in zip(*outputs, strict=True):
        assert plain["image"].shape == (3, 32, 32) and plain["pred"].shape == (2, 32, 32)
        assert all(torch.equal(plain[key].flip(1), flipped[key]) for key in BOTH)


def test_stock_augmentation_in_3d_follows_the_seed_and_resumes_exactly(train, refused, volumes, tmp_path):
    ours, turned = TRAIN["train"]["augmentation"]["transforms"], []
    affine = part("RandAffined", prob=1, rotate_range=0.3, mode=["bilinear", "nearest"])
    either = {"_target_": "OneOf", "transforms": [ours[1], part("RandGaussianNoised", "image", prob=1)]}
    job = {"dataset_dir": str(volumes), "iterations": 4, "train#augmentation#transforms": [affine, ours[0], either]}
    whole = train(tmp_path / "whole", **job, **at(bool, lambda t: turned.append(t.augmentation.steps[0].R.rand())))
    assert len(set(turned)) == 4
    refused(tmp_path / "stopped", **job, **at(2, terminate))
    assert_same_run(train(tmp_path / "stopped", resume=True, **job), whole)


def test_the_zoos_metrics_and_handlers_give_what_they_give_in_a_stock_evaluator(train, dataset, tmp_path, capsys):
    trainers, saver = [], {"_target_": "CheckpointSaver", "save_dir": str(tmp_path / "zoo"), "save_key_metric": True}
    stats = {"_target_": "StatsHandler", "output_transform": "$monai.handlers.from_engine(['loss'], first=True)"}
    overrides = {
        "validate#key_metric": {"val_mean_dice": ZOO_DICE},
        "validate#evaluator#postprocessing": ONE_HOT,
        "validate#evaluator#additional_metrics": {"ours": TRAIN["validate"]["key_metric"]["val_mean_dice"]},
        "validate#handlers": [*TRAIN["validate"]["handlers"], saver | {"save_dict": {"model": "@network"}}],
        "train#trainer#postprocessing": ONE_HOT,
        "train#trainer#key_train_metric": {"train_dice": ZOO_DICE},
        "train#handlers": [*at(1, trainers.append)["train#handlers"], stats | {"name": "stats"}],
    }
    run = train(tmp_path / "run", iterations=4, **overrides, **{"train#trainer#max_epochs": 2})
    assert re.search(r"Iter: 1/.* -- Loss: \d", capsys.readouterr().out)
    assert 0 < trainers[0].state.metrics["train_dice"] < 1
    assert list(tmp_path.glob("zoo/*key_metric*.pt"))

    model, record = load(run), read(run / "configs/run.json")
    cases = [
        {"image": dataset / f"images/{n}.png", "label": [dataset / f"masks/{n}.png"]}
        for n in read(run / "logs/split.json")["val"]
    ]
    stock = SupervisedEvaluator(
        "cpu",
        [{key: model.preprocessing(case)[key].half().float()[None] for key in BOTH} for case in cases],
        model.network,
        postprocessing=AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=2),
        key_val_metric={"dice": MeanDice(include_background=False, output_transform=from_engine(["pred", "label"]))},
    )
    stock.run()
    assert 0 < stock.state.metrics["dice"] == pytest.approx(record["progress"]["validation_dice"], abs=1e-5)


def test_the_zoos_metric_agrees_with_an_evaluation(trained, dataset, tmp_path):
    evaluate = read(CONFIGS / "evaluate.json")
    saver = {"_target_": "MetricsSaver", "save_dir": str(tmp_path / "zoo"), "metrics": "*"}
    overrides = {
        "postprocessing#transforms": [*evaluate["postprocessing"]["transforms"], ONE_HOT | {"argmax": False}],
        "evaluator#key_val_metric": {"dice": ZOO_DICE},
        "handlers": [*evaluate["handlers"], saver],
    }
    call("evaluate", model=trained, dataset_dir=dataset, output_dir=tmp_path, **overrides)
    theirs = float((tmp_path / "zoo/metrics.csv").read_text().partition(",")[2])
    assert 0.8 < theirs == pytest.approx(read(tmp_path / "metrics.json")["mean"]["dice"], abs=1e-5)


@pytest.mark.parametrize("name", ["DiceCELoss", "DiceFocalLoss", "DeepSupervisionLoss"])
def test_stock_losses_learn_under_deep_supervision(name, train, tmp_path):
    loss = {"_target_": name, "to_onehot_y": True, "softmax": True}
    if name == "DeepSupervisionLoss":
        loss = {"_target_": name, "loss": loss | {"_target_": "DiceCELoss"}}
    run = train(tmp_path, loss=loss, val_interval=10)
    assert read(run / "configs/run.json")["progress"]["validation_dice"] > 0.8


def test_a_stock_loss_weighs_the_scales_as_ours_does():
    loss, label = DiceCELoss(to_onehot_y=True, softmax=True), torch.randint(2, (2, 1, 8, 8), dtype=torch.uint8)
    fine, coarse = torch.randn(2, 2, 8, 8), torch.randn(2, 2, 4, 4)
    expected = (2 * loss(fine, label) + loss(coarse, label[..., ::2, ::2])) / 3
    assert for_deep_supervision(loss)([fine.half(), coarse], label).item() == pytest.approx(expected.item(), rel=1e-3)


def test_the_schedule_scales_each_groups_own_rate_also_after_resuming(train, refused, tmp_path):
    groups = [
        {"params": "$list(@network.parameters())[:3]", "lr": 1e-5},
        {"params": "$list(@network.parameters())[3:]", "lr": 1e-4},
    ]
    job, rates = {"iterations": 4, "optimizer": {"_target_": "torch.optim.AdamW", "params": groups}}, []
    refused(tmp_path, **job, **at(2, terminate))
    train(tmp_path, resume=True, **job, **at(3, lambda t: rates.extend(g["lr"] for g in t.optimizer.param_groups)))
    assert rates == pytest.approx([0.5e-5, 0.5e-4])
    assert checkpoint(tmp_path)["iteration"] == 4


def test_a_runs_configs_hold_its_network_until_they_are_pointed_at_something_else(train, trained, volumes, tmp_path):
    for name in ("train", "inference", "evaluate"):
        network = ConfigParser({"net": read(trained / f"configs/{name}.json")["network_def"]}).get_parsed_content("net")
        network.load_state_dict(weights(trained))
    other = tmp_path / "other"
    job = {"dataset_dir": str(volumes), "iterations": 1, "device": "cpu", "network_def#dropout": 0.25}
    call("train", trained / "configs", output_dir=str(other), **job)
    assert [read(other / "configs/run.json")["network_def"][key] for key in ("spatial_dims", "dropout")] == [3, 0.25]
    call("inference", trained / "configs", model=other, input=volumes / "images", output_dir=tmp_path / "out")
    assert len(list(tmp_path.glob("out/*_seg.nii.gz"))) == 4


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.json")), ids=lambda path: path.name)
def test_configs_name_no_deep_path(path: Path):
    if path.name != "run.json":
        assert not re.findall(r"monai_convformer\.(?!ConvFormer\b|workflows\b(?!\.\w+\.))\S+", path.read_text())
