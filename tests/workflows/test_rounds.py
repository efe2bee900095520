"""train.json for the callers that mean the bundle's own model: `monai.bundle.load`, and MONAI Label."""

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monai_convformer.data.task import read_task
from monai_convformer.trained.write import copy_bundle
from monai_convformer.workflows.train.rounds import with_indices
from tests.workflows.support import CONFIGS, ROOT, at, call, contents, failure, read, terminate, weights, write_dataset


def handed(folder):
    pairs = zip(sorted(folder.glob("images/*")), sorted(folder.glob("masks/*")), strict=True)
    return [{"image": str(image), "label": str(label)} for image, label in pairs]


def fine_tune(bundle, train, val=(), **options):
    """With the overrides that MONAI Label makes."""
    cases = {"train#dataset#data": [*train], "validate#dataset#data": [*val], "train#trainer#max_epochs": 1}
    call("train", bundle / "configs", bundle_root=str(bundle), device="cpu", **cases | {"iterations": 2} | options)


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


def test_rounds_replace_the_model_keep_the_earlier_ones_and_record_what_was_learned(copy, trained, new, tmp_path):
    fine_tune(copy, new[:2], new[2:])
    assert read(copy / "rounds/1/logs/split.json")["val"] == ["case2.png"]
    fine_tune(copy, new[2:], new[:1])
    assert not read(copy / "configs/run.json")["split"]["val"]  # the first round had learned it

    models = [(folder / "models/model.pt").read_bytes() for folder in (trained, *sorted(copy.glob("rounds/*")), copy)]
    assert models[0] == models[1] != models[2] != models[3] == models[4]
    assert read(copy / "configs/task.json") == read(trained / "configs/task.json")
    scoring = {"model": str(copy), "output_dir": str(tmp_path / "scores")}
    assert "trained on all" in failure(call, "evaluate", dataset_dir=str(tmp_path / "new"), **scoring)
    call("evaluate", dataset_dir=str(write_dataset(tmp_path / "old")), **scoring)
    assert len((tmp_path / "scores/cases.csv").read_text().splitlines()) == 1 + 2
    assert read(tmp_path / "scores/metrics.json")["mean"]["dice"] > 0.8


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
    assert {name: data for name, data in contents(copy).items() if name.parts[0] != "rounds"} == contents(trained)


def test_going_on_from_a_stopped_round_records_what_that_had_learned(copy, new):
    failure(fine_tune, copy, new[:1], **at(1, terminate))
    loader = {"_target_": "CheckpointLoader", "load_path": str(copy / "rounds/1/models/model.pt")}
    fine_tune(copy, new[1:], **{"train#handlers": [loader, *read(CONFIGS / "train.json")["train"]["handlers"]]})
    (stopped,) = read(copy / "rounds/1/configs/run.json")["split"]["train"].values()
    assert stopped in read(copy / "configs/run.json")["learned_before"]


def test_the_packages_own_model_is_not_fine_tuned(new):
    assert "shipped model" in failure(fine_tune, ROOT, new, **{"train#trainer#max_epochs": 0})


def test_a_pictures_label_may_be_a_volume_of_one_slice(copy, new, tmp_path):
    volume = tmp_path / "label.nii.gz"
    nib.save(nib.Nifti1Image(np.asarray(Image.open(new[0]["label"])).T[..., None], np.diag([-1, -1, 1, 1])), volume)
    fine_tune(copy, new[:1])
    expected = weights(copy)
    copy_bundle(copy / "rounds/0", tmp_path / "again")
    fine_tune(tmp_path / "again", [new[0] | {"label": str(volume)}])
    torch.testing.assert_close(weights(tmp_path / "again"), expected, rtol=0, atol=0)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=4, unique=True))
def test_an_index_always_means_its_class_and_a_stored_value_never_another(values):
    labels = {"background": 0} | {f"class {value}": value for value in values}
    task = with_indices(read_task(CONFIGS / "task.json").model_copy(update={"labels": labels}))
    assert task.labels == {name: index for index, name in enumerate(labels)}
    assert all(task.label_aliases.get(index, index) == index for index in task.labels.values())
    stored = {labels[name]: index for name, index in task.labels.items()}
    assert task.label_aliases in ([stored] if min(values) > len(values) else [stored, {}])
