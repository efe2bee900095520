"""What validates or is scored is new to the model: its pixels, its scan and its patient."""

import json
import shutil

import numpy as np
import pytest
from monai.bundle import run
from PIL import Image
from scipy import ndimage

from monai_convformer.data.layouts import find_dataset
from monai_convformer.data.learned import Learned, marks_of, marks_of_names
from monai_convformer.data.survey import survey
from monai_convformer.options import train_options
from monai_convformer.trained.model import TrainedModel
from monai_convformer.utils.errors import UserError
from monai_convformer.workflows.dataset import fold_numbers, study, unseen_cases
from tests.data.pipeline.test_datasets import TRAIN


def texture(shape, seed):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return (128 + 30 * values / values.std()).clip(0, 255).astype("u1")


@pytest.fixture
def write(make, tmp_path):
    def write(folder, images, spacing=(1, 1, 1)):
        for name, image in images.items():
            mask = np.zeros_like(image)
            mask[(slice(4, 12),) * image.ndim] = 1
            for part, array in (("images", image), ("masks", mask)):
                make.file(tmp_path / folder / part / f"{name}.{'png' if image.ndim == 2 else 'nii'}", array, spacing)
        return tmp_path / folder

    return write


@pytest.fixture
def studied(tmp_path):
    def studied(root, seed=0, fold=None, **others):
        return study(train_options(dataset_dir=root, cache_dir=tmp_path / "cache", fold=fold), seed, {}, **others)

    return studied


def slices():
    """Six scans of eight slices, numbered through."""
    return {8 * scan + index: plane for scan in range(6) for index, plane in enumerate(texture((8, 40, 40), scan))}


def test_slices_that_only_a_counter_names_stay_with_their_scan(write, studied):
    root = write("data", slices())
    for seed in range(3):
        found = studied(root, seed)
        assert len(found.split.val) == 8 and len({int(case.name) // 8 for case in found.split.val}) == 1
    assert "48 cases in 6 that" in str(found) and "neighbouring images (0 and 1)" in str(found)


def test_a_given_split_that_deals_out_such_slices_is_refused(write, studied, tmp_path):
    for name, image in slices().items():
        write(f"dealt/{'train' if name % 4 else 'test'}", {name: image})
        write(f"whole/{'train' if name < 40 else 'test'}", {name: image})
    with pytest.raises(UserError, match="neighbouring slices"):
        studied(tmp_path / "dealt")
    assert [*map(len, studied(tmp_path / "whole").split.sides().values())] == [32, 8, 8]


def test_pictures_that_only_share_a_scanners_frame_are_not_tied(write, studied):
    frames = [np.kron(texture((8, 8), seed) > 128, np.ones((8, 8), "u1")) for seed in (100, 101)]
    root = write("data", {n: texture((64, 64), n) * frames[n // 12] for n in range(24)})
    assert "each case by itself" in str(studied(root))


def test_a_resized_copy_of_a_test_image_is_not_trained_on(write, studied, tmp_path):
    images = {f"a{n}": texture((64, 64), n) for n in range(8)}
    write("data/train", images)
    write("data/test", {"b": np.asarray(Image.fromarray(images["a3"] // 2).resize((96, 96)))})
    split = studied(tmp_path / "data").split
    assert {case.name for case in split.train + split.val} == images.keys() - {"a3"}


def people(naming, seed, shape=(16, 16, 16)):
    return {naming.format(n): texture(shape, seed + n) for n in range(1, 7)}


@pytest.mark.parametrize(
    ("naming", "spacing", "count", "by_names_alone"),
    [
        ("patient{:03}_frame12", 1, 6, 6),
        ("Patient{:03}_frame2", 1, 6, 6),
        ("patient{:03}_frame12", 2, 0, 6),  # frames of one scan share a grid
        ("patient{:03}_frame01", 1, 0, 0),  # the same names on other pixels
        ("patient{:04}_2CH_ED", 1, 0, 0),
        ("patient{:03}", 1, 0, 0),
        ("patient1{:02}_frame12", 1, 0, 0),
    ],
)
def test_learned_patients_are_told_from_other_people(write, tmp_path, naming, spacing, count, by_names_alone):
    def surveyed(root):
        cases = find_dataset(root).cases
        return cases, survey(cases, tmp_path / "cache")[0]

    cases, facts = surveyed(write("first", people("patient{:03}_frame01", 0)))
    images, later = {own.pixels for own in facts.values()}, surveyed(write("later", people(naming, 10), [spacing] * 3))
    assert len(Learned(images, marks_of(cases, facts)).among(*later)) == count
    assert len(Learned(images, marks_of_names(facts)).among(*later)) == by_names_alone


def test_a_model_is_neither_scored_nor_validated_on_patients_that_it_learned(write, studied, tmp_path):
    first, later = (write(f"f{n}", people(f"patient{{:03}}_frame{n:02}", 10 * n, (16, 16))) for n in (1, 12))
    cache, record = tmp_path / "cache", tmp_path / "run/configs/run.json"
    options = {"dataset_dir": str(first), "output_dir": str(tmp_path / "run"), "cache_dir": str(cache), "device": "cpu"}
    run(config_file=TRAIN, iterations=1, **options)
    both = shutil.copytree(later, shutil.copytree(first, tmp_path / "both"), dirs_exist_ok=True)
    content = json.loads(record.read_text())
    sides = json.loads((tmp_path / "run/logs/split.json").read_text())
    (val,) = sides["val"]
    named = {side: dict(zip(sides[side], cases.values(), strict=True)) for side, cases in content["split"].items()}
    assert "patient" not in str(content["learned_marks"])
    for kept in (content, content | {"split": named, "learned_marks": []}):  # the second as earlier releases wrote it
        record.write_text(json.dumps(kept))
        model, twin = TrainedModel(tmp_path / "run"), val.replace("frame01", "frame12")
        for root, names in ((first, [val]), (later, [twin]), (both, [val, twin])):
            assert [case["name"] for case in unseen_cases(find_dataset(root), model, cache)] == names
            assert all(studied(root, seed, base=model).split.names()["val"] == names for seed in (1, 2))

    # A run keeps its split, even one that would not be drawn today.
    train = content["split"]["train"]
    content["split"] |= {"val": dict([train.popitem()]), "train": train | content["split"]["val"]}
    record.write_text(json.dumps(content))
    run(config_file=TRAIN, resume=True, **options)
    assert json.loads(record.read_text())["split"] == content["split"]


def test_given_folds_are_kept_and_others_drawn(write, studied, make):
    root = write("data", people("a{}", 0, (16, 16)))
    assert fold_numbers(find_dataset(root)) == [*range(5)] and fold_numbers(find_dataset(root), 3) == [0, 1, 2]
    assert len(studied(root, fold=2, folds=3).split.val) == 2
    folds = [{"train": ["a1", "a2"], "val": ["a3", "a4"]}, {"train": ["a3", "a5"], "val": ["a1"]}]
    make.file(root / "splits_final.json", folds)
    assert fold_numbers(find_dataset(root)) == [0, 1]
    assert [studied(root, fold=fold).split.names() for fold in (0, 1)] == [fold | {"test": []} for fold in folds]
    for wrong, words in (({"fold": 2}, "are 0, 1"), ({"fold": 0, "folds": 5}, "gives 2 folds")):
        with pytest.raises(UserError, match=words):
            studied(root, **wrong)
