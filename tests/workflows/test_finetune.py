import shutil

import torch

from tests.workflows.support import (
    assert_same_run,
    at,
    call,
    failure,
    read,
    terminate,
    weights,
    write_dataset,
    write_task,
)


def first_weights(train, folder, **options):
    """The network before its first step, which has no effect at a learning rate of nearly nothing."""
    seen = []
    task = folder.with_suffix(".json")
    task.write_text('{"batch_size": 2, "learning_rate": 1e-30}')
    train(folder, iterations=1, task=str(task), **options, **at(1, lambda trainer: seen.append(trainer.network)))
    return {name: parameter.detach() for name, parameter in seen[0].named_parameters()}


def changed(new, old):
    return {name for name in new if new[name].shape != old[name].shape or not torch.allclose(new[name], old[name])}


def test_the_same_classes_keep_every_weight(train, trained, tmp_path, capsys):
    assert not changed(first_weights(train, tmp_path / "run", finetune=str(trained)), weights(trained))
    count = len(weights(trained))
    assert f"Loaded {count} of {count} tensors from {trained}." in capsys.readouterr().out


def test_other_classes_get_new_heads_and_other_images_their_own_patch(train, trained, tmp_path, capsys):
    data = write_dataset(tmp_path / "data", shape=(64, 48), values=(1, 2))
    new = first_weights(train, tmp_path / "run", finetune=str(trained), dataset_dir=str(data))
    heads = {name for name in new if name.startswith(("decoder.deconv_stem", "decoder.coarse_heads"))}
    assert changed(new, weights(trained)) == heads
    assert "start anew" in capsys.readouterr().out
    task, base = (read(folder / "configs/task.json") for folder in (tmp_path / "run", trained))
    assert task["patch"] == task["size"] != base["patch"]
    assert task["strides"] == base["strides"]


def test_a_2d_model_takes_volumes_by_slices(train, trained, tmp_path):
    data = write_dataset(tmp_path / "data", count=3, shape=(24, 24, 12), values=(1,))
    first_weights(train, tmp_path / "run", finetune=str(trained), dataset_dir=str(data))
    task = read(tmp_path / "run/configs/task.json")
    assert (task["image_dims"], task["slice_axis"], len(task["patch"])) == (3, 2, 2)


def test_another_network_is_refused(refused, trained, tmp_path):
    data = write_dataset(tmp_path / "data", count=3, shape=(24, 24, 12), values=(1,))
    solid = write_task(tmp_path / "task.json", patch=[16, 16, 16])
    for change in ({"preset": "small"}, {"variant": "no_residuals"}, {"dataset_dir": str(data), "task": str(solid)}):
        assert refused(tmp_path / "run", finetune=str(trained), **{"task": None} | change).startswith("--finetune: ")
    assert not (tmp_path / "run").exists()


def test_resuming_needs_the_base_model_only_until_the_first_checkpoint(train, refused, copy, tmp_path):
    whole = train(tmp_path / "whole", finetune=str(copy))
    refused(tmp_path / "early", finetune=str(copy), **at(1, terminate))
    late = shutil.copytree(tmp_path / "early", tmp_path / "late")
    (tmp_path / "early/checkpoint/state.pt").unlink()
    assert "--finetune" in refused(tmp_path / "early", resume=True)
    shutil.rmtree(copy)
    assert_same_run(train(late, resume=True, finetune=str(copy)), whole)


def test_what_the_base_model_learned_is_never_scored(train, trained, tmp_path):
    tuned = train(tmp_path / "run", finetune=str(trained), dataset_dir=str(write_dataset(tmp_path / "new", seed=1)))
    old = write_dataset(tmp_path / "old")
    for name in read(trained / "logs/split.json")["val"]:
        for path in old.glob(f"*/{name}.png"):
            path.unlink()
    message = failure(call, "evaluate", model=str(tuned), dataset_dir=str(old), output_dir=str(tmp_path / "scores"))
    assert "trained on all of these cases" in message
