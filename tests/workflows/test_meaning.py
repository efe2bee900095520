"""Channels, labels and the task must mean the same in training and afterwards."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from monai_convformer import UserError, load
from monai_convformer.trained import locations
from monai_convformer.workflows import train_options
from monai_convformer.workflows.dataset import study
from tests.workflows.support import ROOT, call, failure, read, write_dataset, write_task


def planned(folder, **choices):
    return study(train_options(dataset_dir=folder, device="cpu"), 0, choices)


def rewrite(path, **changes):
    path.write_text(json.dumps(read(path) | changes))


def test_channels_keep_the_order_of_the_training_list(train, tmp_path):
    data = write_dataset(tmp_path / "data", count=4, shape=(16, 16, 16), values=(1,))
    rows = []
    for path in sorted((data / "images").iterdir()):
        name, scan = path.name.removesuffix(".nii.gz"), nib.load(path)
        path.rename(path.with_name(f"{name}_t2.nii.gz"))
        image = nib.load(path.with_name(f"{name}_t2.nii.gz")).get_fdata()
        nib.save(nib.Nifti1Image(255 - image, scan.affine), path.with_name(f"{name}_adc.nii.gz"))
        rows.append({"image": [f"images/{name}_{end}.nii.gz" for end in ("t2", "adc")], "label": f"masks/{path.name}"})
    (data / "list.json").write_text(json.dumps({"training": rows}))
    run = train(tmp_path / "run", dataset_dir=str(data / "list.json"), iterations=30)
    assert read(run / "configs/task.json")["channel_names"] == ["t2", "adc"]

    call("inference", model=str(run), input=str(data / "images"), output_dir=str(tmp_path / "out"))
    t2, adc = (data / f"images/case0_{end}.nii.gz" for end in ("t2", "adc"))
    mask = nib.load(tmp_path / "out/case0_seg.nii.gz").get_fdata()
    assert (mask == nib.load(data / "masks/case0.nii.gz").get_fdata()).mean() > 0.97
    assert mask.any() and np.array_equal(load(run)([t2, adc]), mask) and np.array_equal(load(run)([adc, t2]), mask)
    call("evaluate", model=str(run), dataset_dir=str(data), output_dir=str(tmp_path / "scores"))
    assert read(tmp_path / "scores/metrics.json")["cases"] == 1
    with pytest.raises(UserError, match="task's are t2, adc"):
        load(run)([t2, shutil.copy(adc, data / "images/case0_flair.nii.gz")])


def test_a_blank_slice_in_every_patient_does_not_join_them(tmp_path):
    names = [f"patient{patient}_{part}" for patient in range(8) for part in ("blank", "middle")]
    data = write_dataset(tmp_path, names=names)
    for path in data.glob("*/*_blank.png"):
        Image.new("L", (32, 32)).save(path)
    assert (len(planned(data, validation_fraction=0.25).split.train)) == 12


def test_a_background_that_is_not_zero_is_refused_until_the_task_names_it(train, refused, tmp_path):
    data = write_dataset(tmp_path / "data")
    for path in (data / "masks").iterdir():
        Image.fromarray(255 - np.asarray(Image.open(path))).save(path)
    assert '"background": 255' in refused(tmp_path / "run", dataset_dir=str(data))
    task = write_task(tmp_path / "task.json", labels={"background": 255, "box": 0})
    mask = load(train(tmp_path / "run", dataset_dir=str(data), task=str(task)))(data / "images/case0.png")
    assert (mask == np.asarray(Image.open(data / "masks/case0.png"))).mean() > 0.95


def test_cases_that_will_be_scored_choose_no_weights(tmp_path):
    write_dataset(tmp_path / "train")
    assert planned(tmp_path).task.keep == "last"
    write_dataset(tmp_path / "test", names=["new"], seed=1)
    assert planned(tmp_path).task.keep == "best"


def test_volumes_marked_with_1_and_with_255_have_one_class(tmp_path):
    write_dataset(tmp_path, shape=(12, 12, 12), values=(1,), names=["a", "b"])
    write_dataset(tmp_path, shape=(12, 12, 12), values=(255,), names=["c", "d"], seed=1)
    task = planned(tmp_path).task
    assert (task.labels, task.label_aliases) == ({"background": 0, "foreground": 255}, {1: 255})


def test_a_dataset_that_numbers_the_classes_otherwise_is_refused(train, refused, tmp_path):
    data = write_dataset(tmp_path / "data", values=(1, 2))
    task = str(write_task(tmp_path / "task.json", labels={"LV": 1, "RV": 2}))
    run = train(tmp_path / "run", dataset_dir=str(data), task=task, iterations=1)
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "rv": 1, "lv": 2}}))
    assert "stores rv as 1" in refused(tmp_path / "other", dataset_dir=str(data), task=task)
    assert "stores rv as 1" in failure(
        call, "evaluate", model=str(run), dataset_dir=str(data), output_dir=str(tmp_path)
    )


def test_editing_a_runs_task_in_place_does_not_change_what_its_weights_mean(copy, refused):
    rewrite(copy / "configs/task.json", labels={"background": 0, "box": 255}, learning_rate=0.5)
    assert load(copy).task.class_names == ["background", "box"]
    assert "learning_rate was 0.02" in refused(copy, resume=True, task=str(copy / "configs/task.json"))
    rewrite(copy / "configs/task.json", size=[64, 64])
    with pytest.raises(UserError, match=r"size was \[32, 32\]"):
        load(copy)


def test_preprocessing_edited_in_train_json_follows_the_model(options, tmp_path, monkeypatch):
    configs = shutil.copytree(ROOT / "configs", tmp_path / "checkout/configs")
    monkeypatch.setattr(locations, "OWN_BUNDLE", configs.parent)
    edited = read(configs / "train.json")["preprocessing"]
    edited["transforms"].append({"_target_": "ShiftIntensityd", "keys": "image", "offset": 1})
    rewrite(configs / "train.json", preprocessing=edited)
    (configs.parent / "models").mkdir()
    call("train", configs, output_dir=str(tmp_path / "run"), **options | {"iterations": 1})
    assert read(tmp_path / "run/configs/inference.json")["preprocessing"] == edited


def test_a_key_given_twice_is_refused(refused, tmp_path):
    (tmp_path / "task.json").write_text('{"batch_size": 2, "batch_size": 4}')
    assert "'batch_size' is given twice" in refused(tmp_path / "run", task=str(tmp_path / "task.json"))
