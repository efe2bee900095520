"""Structures that overlap, voxels and structures that nobody labelled, and numbered objects."""

import csv
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monai_convformer import load
from monai_convformer.commands.score import score_masks
from monai_convformer.data.files import Labels, read_labels, read_scan
from monai_convformer.data.files.labels import _joined
from monai_convformer.data.files.layers import Layer
from monai_convformer.data.files.values import count_values
from monai_convformer.data.grid import Grid
from monai_convformer.data.label_space import UNLABELLED, LabelSpace
from monai_convformer.data.sparse import shows_gaps, undrawn_slices
from monai_convformer.training import DeepDiceCELoss
from tests.workflows.support import call, read, write_dataset
from tests.workflows.test_meaning import planned

AFFINE = np.diag([1.5, 1.5, 2, 1])


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(values).save(path)
    else:
        nib.save(nib.Nifti1Image(values, AFFINE), path)


def box(start, side, shape=(32, 32)):
    mask = np.zeros(shape, bool)
    mask[tuple(slice(at, at + side) for at in start)] = True
    return mask


def write_structures(folder, count, seed=0, undrawn=()):
    """A tumour within a liver, and a vessel that crosses the liver's edge. Each adds its own brightness."""
    random, drawn = np.random.default_rng(seed), {}
    for number in range(count):
        corner = random.integers(1, 8, 2)
        masks = {"liver": box(corner, 16), "tumour": box(corner + 1, 7), "vessel": box(corner + 10, 12)}
        image = random.integers(0, 12, (32, 32)) + 60 * masks["liver"] + 170 * masks["tumour"] + 110 * masks["vessel"]
        save(folder / f"images/case{number}.png", image.astype("u1"))
        for name, mask in masks.items():
            if (number, name) not in undrawn:
                save(folder / f"masks/{name}/case{number}.png", mask.astype("u1") * 255)
        drawn[f"case{number}"] = masks
    return drawn


def rows(folder):
    with (folder / "cases.csv").open(encoding="utf-8-sig", newline="") as file:
        return {(row["case"], row["class"]): row for row in csv.DictReader(file)}


def test_overlapping_and_undrawn_structures_are_learned_scored_and_predicted_as_drawn(train, tmp_path):
    write_structures(tmp_path / "data", 12, undrawn=[(number, "vessel") for number in range(12) if number % 3])
    run = train(tmp_path / "run", dataset_dir=str(tmp_path / "data"), iterations=120, val_interval=10)
    task = read(run / "configs/task.json")
    assert task["labels"] == {"background": 0, "liver": 1, "tumour": 2, "vessel": 3, "liver+vessel": 4}
    assert task["regions"] == {"liver": [1, 2, 4], "tumour": [2], "vessel": [3, 4]} and task["partial"]

    drawn = write_structures(tmp_path / "new", 2, seed=1, undrawn=[(1, "tumour")])
    call("evaluate", model=run, dataset_dir=tmp_path / "new", output_dir=tmp_path / "scores")
    scores = rows(tmp_path / "scores")
    assert scores.pop(("case1", "tumour"))["status"] == "unknown"
    assert {key: float(row["reference_volume"]) for key, row in scores.items()} == {
        (case, name): drawn[case][name].sum() for case, name in scores
    }
    assert min(float(row["dice"]) for row in scores.values()) > 0.8  # two thirds of the vessels were never drawn

    call("inference", model=[run, run], input=tmp_path / "new/images", output_dir=tmp_path / "out")
    mask, apart = (
        np.asarray(Image.open(tmp_path / "out/case0_seg.png")),
        load(run).structures(tmp_path / "new/images/case0.png"),
    )
    assert (apart["liver"] & apart["vessel"]).any()
    for name, values in task["regions"].items():
        np.testing.assert_array_equal(np.isin(mask, values), apart[name])
        np.testing.assert_array_equal(
            np.asarray(Image.open(tmp_path / f"out/structures/case0/{name}.png")) > 0, apart[name]
        )
        assert f"case0,{name},{apart[name].sum()}," in (tmp_path / "out/volumes.csv").read_text()
    score_masks(masks=tmp_path / "out", dataset_dir=tmp_path / "new", model=run, output_dir=tmp_path / "again")
    assert rows(tmp_path / "again") == rows(tmp_path / "scores")


def test_a_stock_loss_is_refused_where_it_would_learn_the_undrawn_as_background(refused, tmp_path):
    write_structures(tmp_path / "data", 4, undrawn=[(0, "vessel")])
    assert "needs DeepDiceCELoss" in refused(
        tmp_path / "run", dataset_dir=str(tmp_path / "data"), loss={"_target_": "DiceLoss"}
    )


def test_nnunets_regions_and_ignore_reach_the_scores_and_slicers_layers(train, tmp_path):
    data, shape = tmp_path / "data", (16, 16, 16)
    for number in range(5):
        values = box([2 + number % 2] * 3, 10, shape).astype("u1") + box([4 + number % 2] * 3, 5, shape)
        save(
            data / f"imagesTr/c{number}_0000.nii.gz",
            100 * values + np.random.default_rng(number).integers(9, size=shape, dtype="u1"),
        )
        values[..., :6] = 3
        save(data / f"labelsTr/c{number}.nii.gz", values)
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    (data / "dataset.json").write_text(
        json.dumps({"labels": labels, "regions_class_order": [1, 2], "channel_names": {"0": "T1"}})
    )
    run = train(tmp_path / "run", dataset_dir=str(data), iterations=40, val_interval=10)
    call("evaluate", model=run, dataset_dir=data, output_dir=tmp_path / "scores")
    for (case, name), row in rows(tmp_path / "scores").items():
        values = np.asarray(nib.load(data / f"labelsTr/{case}.nii.gz").dataobj)
        assert float(row["reference_volume"]) == 4.5 * np.isin(values, labels[name]).sum() and float(row["dice"]) > 0.8

    image = data / "imagesTr/c0_0000.nii.gz"
    call("inference", model=run, input=image, output_dir=tmp_path / "out", slicer=True)
    mask, layers = load(run)(image), read_labels([*tmp_path.glob("out/slicer/*")], read_scan(image))
    assert set(np.unique(mask)) == {0, 1, 2} and layers.layered and [*layers.names.values()] == ["whole", "core"]
    np.testing.assert_array_equal(load(run).space.truth(layers).classes, mask)


@pytest.mark.parametrize(
    ("values", "void", "labels", "ignore"),
    [((1, 2), 255, [0, 1, 2], (255,)), ((1,), -1, [0, 1], (-1,)), ((128,), 255, [0, 128, 255], ())],
)
def test_a_void_value_is_no_class(values, void, labels, ignore, tmp_path):
    write_dataset(tmp_path, shape=(16, 16, 16), values=values)
    for path in tmp_path.glob("masks/*"):
        mask = np.asarray(nib.load(path).dataobj).astype("i2")
        mask[12:, 12:] = void
        save(path, mask)
    task = planned(tmp_path).task
    assert ([*task.labels.values()], task.ignore, task.partial) == (labels, ignore, bool(ignore))


def test_empty_slices_between_drawn_ones_are_unlabelled_and_survive_a_coarser_grid(tmp_path):
    write_dataset(tmp_path, shape=(16, 16, 48), values=(1,))
    assert not planned(tmp_path).task.sparse_slices
    for path in tmp_path.glob("masks/*"):
        save(path, np.asarray(nib.load(path).dataobj) * (np.arange(48) % 5 == 0).astype("u1"))
    scan = read_scan(tmp_path / "images/case0.nii.gz")
    labels = read_labels(tmp_path / "masks/case0.nii.gz", scan)
    truth, drawn = LabelSpace(planned(tmp_path).task).truth(labels), np.flatnonzero(labels.values.any(axis=(0, 1)))
    unlabelled = {at for at in range(max(drawn[0] - 4, 0), drawn[-1] + 5) if at % 5}
    assert {*np.flatnonzero(~truth.counted.any(axis=(0, 1)))} == unlabelled
    coarse = Grid.of(scan, [1.5, 1.5, 6], None, None).classes_to_working(truth.classes[None])
    assert (coarse == 1).any(dim=1).any(dim=1).sum() >= len(drawn) and (coarse == UNLABELLED).any()


def test_lesions_that_each_fill_one_slice_are_no_gaps():
    lesions = np.stack([box((8 * (at // 2), 3), 5) * (at % 2 == 0) for at in range(6)], axis=-1)
    assert not shows_gaps(lesions) and undrawn_slices(box((2, 2, 2), 4, (9, 9, 9))) is None


@pytest.mark.parametrize(
    ("counts", "scattered", "numbered"),
    [
        ([1, 3, 14, 2, 6, 9], True, True),
        ([60] * 5, True, True),
        ([300, 9, 350], True, True),
        ([9, 14, 6, 14, 12], False, False),
        ([1, 2, 3, 2, 3], True, False),
    ],
)
def test_numbered_objects_are_one_class_and_organs_in_their_places_are_not(counts, scattered, numbered, tmp_path):
    random = np.random.default_rng(0)
    for number, count in enumerate(counts):
        cells = np.zeros(400, "u2")
        cells[random.permutation(400)[:count] if scattered else 21 * np.arange(1, count + 1)] = np.arange(1, count + 1)
        mask = np.pad(np.kron(cells.reshape(20, 20), np.pad(np.ones((4, 4), "u2"), 1)), 4)
        save(tmp_path / f"masks/{'abcdef'[number]}.png", mask)
        save(
            tmp_path / f"images/{'abcdef'[number]}.png",
            ((mask > 0) * 150 + random.integers(99, size=mask.shape)).astype("u1"),
        )
    task = planned(tmp_path).task
    assert (task.numbered, task.num_classes) == (numbered, 2 if numbered else max(counts) + 1)
    labels = read_labels(tmp_path / "masks/a.png", read_scan(tmp_path / "images/a.png"))
    assert np.count_nonzero(LabelSpace(task).truth(labels).classes) == 16 * counts[0]


@given(st.integers(0, 1000), st.integers(2, 5))
def test_joined_layers_keep_every_structure(seed, count):
    masks = np.random.default_rng(seed).random((count, 6, 5, 4)) < 0.4
    values = [(mask * value).astype("u1", order="CF"[value % 2]) for value, mask in enumerate(masks, 1)]
    labels: Labels = _joined(Layer(one, {}, count_values(one), Path()) for one in values)
    for value, mask in enumerate(masks, 1):
        within = [value, *(overlap for overlap, parts in labels.overlaps.items() if value in parts)]
        np.testing.assert_array_equal(np.isin(labels.values, within), mask)


def test_patches_without_a_structure_do_not_reward_silencing_it():
    loss, label = DeepDiceCELoss(batch=True, regions=[[1]]), torch.zeros(2, 1, 64, 64)
    faint, silent = (torch.cat([label, label + logit], dim=1) for logit in (-7, -12))
    assert 0 < loss(faint, label) - loss(silent, label) < 0.01


def test_the_loss_is_the_plain_one_on_full_labels_and_blind_to_the_rest():
    torch.manual_seed(0)
    logits, label = torch.randn(2, 3, 8, 8, requires_grad=True), torch.randint(3, (2, 1, 8, 8))
    partial = DeepDiceCELoss(smooth=1, regions=[[1], [2]])
    assert partial(logits, label).item() == pytest.approx(DeepDiceCELoss()(logits, label).item(), rel=1e-5)

    label[:, :, 4:] = UNLABELLED
    assert partial(logits, label).item() == pytest.approx(DeepDiceCELoss()(logits[:, :, :4], label[:, :, :4]).item())
    label[label == 2], known = 0, torch.tensor([[True, False]] * 2)
    loss = partial(logits, label, known)
    assert loss.item() == pytest.approx(
        partial(logits.flip(1), label, known).item()
    )  # class 2 or background: no matter
    assert not torch.autograd.grad(loss, logits)[0][:, :, 4:].abs().max() > 1e-8
    assert partial(logits, torch.full_like(label, UNLABELLED)).item() == 0
