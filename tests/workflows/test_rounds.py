"""train.json for the callers that mean the bundle's own model: `monai.bundle.load`, and MONAI Label."""

import shutil

import monai.bundle
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from monai_convformer import load
from monai_convformer.trained.write import copy_bundle
from monai_convformer.workflows.train.round_status import train_stats
from tests.workflows.support import CONFIGS, ROOT, at, call, contents, failure, read, terminate, weights, write_dataset


def handed(folder):
    pairs = zip(sorted(folder.glob("images/*")), sorted(folder.glob("masks/*")), strict=True)
    return [{"image": str(image), "label": str(label)} for image, label in pairs]


def changed(folder, key, change):
    """The cases, with each image or each label changed."""
    for case in (cases := handed(folder)):
        Image.fromarray(change(np.asarray(Image.open(case[key])))).save(case[key])
    return cases


def wider(mask):
    """Than the model draws it, so that there is something to learn."""
    return ndimage.maximum_filter(mask, 3)


def without_rounds(bundle):
    return {name: data for name, data in contents(bundle).items() if name.parts[0] != "rounds"}


def fine_tune(bundle, train, val=(), **options):
    """With the overrides that MONAI Label makes."""
    cases = {"train#dataset#data": [*train], "validate#dataset#data": [*val], "train#trainer#max_epochs": 1}
    call("train", bundle / "configs", bundle_root=str(bundle), device="cpu", **cases | {"iterations": 2} | options)
    return train_stats(bundle, is_running=False)


@pytest.fixture
def new(tmp_path):
    return handed(write_dataset(tmp_path / "new", count=3, values=(1,), seed=1))


def test_load_returns_the_bundles_own_network(copy, tmp_path):
    copy_bundle(ROOT / "models/hippocampus", tmp_path / "hippocampus")
    for bundle in (copy, tmp_path / "hippocampus"):
        network = monai.bundle.load(bundle.name, bundle_dir=tmp_path, device="cpu")
        torch.testing.assert_close(network.state_dict(), weights(bundle), rtol=0, atol=0)
    network = monai.bundle.load("copy", bundle_dir=tmp_path, device="cpu", net_override={"dropout": 0.375})
    assert {part.p for part in network.modules() if isinstance(part, torch.nn.Dropout)} == {0.375}


def test_a_better_round_is_served_keeps_the_earlier_model_and_records_what_it_learned(copy, trained, tmp_path):
    names = ["scan #1", "$scan", "@scan", "%scan", *"bcdefghi"]
    cases, seen = changed(write_dataset(tmp_path / "new #1", names=names, values=(1,), seed=1), "label", wider), []
    watch = at(lambda step: True, lambda _: seen.append(train_stats(copy, is_running=True)))
    stats = fine_tune(copy, cases, iterations=None, **watch, **{"train#trainer#max_epochs": 20})  # and val_split 0
    assert stats["served"]
    assert stats["best_metric"] == stats["dice_after"] > stats["dice_before"] == seen[0]["best_metric"] > 0.5
    assert sorted({one["epoch"] for one in seen}) == [*range(0, 20, 2)]
    assert [(one["total_epochs"], "total_time" in one) for one in (seen[-1], stats)] == [(20, False), (20, True)]
    split = read(copy / "rounds/1/logs/split.json")
    assert (split["val"], len(split["train"])) == (["i.png", "scan #1.png"], 10)
    assert str(tmp_path) not in (copy / "configs/run.json").read_text()

    fine_tune(copy, cases[2:], cases[:2])  # of which the first round had learned both
    assert read(copy / "rounds/2/logs/split.json")["val"] == split["val"]
    models = [(folder / "models/model.pt").read_bytes() for folder in (trained, *sorted(copy.glob("rounds/*")))]
    assert models[0] == models[1] != models[2] != models[3]
    assert (copy / "models/model.pt").read_bytes() in models[2:]
    assert read(copy / "configs/task.json") == read(trained / "configs/task.json")
    scoring = {"model": str(copy), "output_dir": str(tmp_path / "scores")}
    call("evaluate", dataset_dir=str(write_dataset(tmp_path / "old")), **scoring)
    assert len((tmp_path / "scores/cases.csv").read_text().splitlines()) == 1 + 2
    assert read(tmp_path / "scores/metrics.json")["mean"]["dice"] > 0.8


def test_a_round_on_bad_labels_or_too_few_is_not_served(copy, trained, new, tmp_path):
    def drawn(name, draw):
        return changed(write_dataset(tmp_path / name, names="abcde", values=(1,), seed=2), "label", draw)

    astray = drawn("astray", lambda mask: np.roll(mask, 16, axis=(0, 1)))
    predict = load(copy, "cpu", amp=False)  # in bfloat16, a round can round a draft's pixel the other way
    for case in new:  # as drafts that needed no correction
        Image.fromarray(predict(case["image"])).save(case["label"])
    for train, val, words in (
        (astray[:3], new[:2], "against 1.000 before."),
        (astray, [], "too low to trust"),
        (drawn("inverted", lambda mask: 1 - mask), [], "the labels seem wrong"),
        (drawn("empty", np.zeros_like), [], "that show a structure"),
        (new[:1], new[1:2], "checking it takes 2"),
    ):
        stats = fine_tune(copy, train, val, iterations=8, amp=False)
        assert (stats["served"], words in stats["decision"]) == (False, True), stats["decision"]
        assert stats["dice_before"] in (None, stats["best_metric"])
    assert without_rounds(copy) == contents(trained)


def test_a_round_on_other_scans_widens_what_the_model_accepts(copy, tmp_path):
    def brighter(image):
        return np.where(image < 100, 200 + image // 2, 0).astype(np.uint8)

    cases = changed(write_dataset(tmp_path / "new", count=3, values=(1,), seed=1), "image", brighter)
    assert "brighter" in failure(load(copy, "cpu"), cases[0]["image"])
    fine_tune(copy, cases)
    for image in (cases[0]["image"], write_dataset(tmp_path / "old", count=1) / "images/case0.png"):
        assert load(copy / "rounds/1", "cpu")(image).shape == (32, 32)


def test_images_of_one_name_in_several_folders_are_several_cases(copy, new, tmp_path):
    for number, case in enumerate(new):
        (tmp_path / f"patient{number}").mkdir()
        case["image"] = shutil.move(case["image"], f"{tmp_path}/patient{number}/scan.png")
    fine_tune(copy, new)
    assert [*map(len, read(copy / "rounds/1/configs/run.json")["split"].values())] == [1, 2, 0]


def test_a_round_that_fails_leaves_the_model_as_it_was(copy, trained, new, tmp_path):
    handlers = read(CONFIGS / "train.json")["train"]["handlers"]
    torch.save({f"module.{name}": tensor for name, tensor in weights(copy).items()}, tmp_path / "other.pt")
    loader = {
        "_target_": "CheckpointLoader",
        "load_path": str(tmp_path / "other.pt"),
        "load_dict": {"model": "@network"},
    }
    for cases, options, words in (
        ([], {}, "no labelled case"),
        (new, {"preset": "small"}, "--preset is for a new run"),
        (new, {"train#handlers": [loader, *handlers]}, "not this network's"),
        (new, at(1, terminate), "Stopped by SIGTERM"),
    ):
        assert words in failure(fine_tune, copy, cases, **options)
    assert without_rounds(copy) == contents(trained)


def test_going_on_from_a_stopped_round_records_what_that_had_learned(copy, new):
    failure(fine_tune, copy, new[:1], **at(1, terminate))
    loader = {"_target_": "CheckpointLoader", "load_path": str(copy / "rounds/1/models/model.pt")}
    fine_tune(copy, new[1:], **{"train#handlers": [loader, *read(CONFIGS / "train.json")["train"]["handlers"]]})
    (stopped,) = read(copy / "rounds/1/configs/run.json")["split"]["train"].values()
    assert stopped in read(copy / "rounds/2/configs/run.json")["learned_before"]


def test_the_packages_own_model_is_not_fine_tuned(new):
    assert "shipped model" in failure(fine_tune, ROOT, new, **{"train#trainer#max_epochs": 0})
