"""Post-processing removes specks, and never a structure."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy import ndimage

from monai_convformer import load
from monai_convformer.data.components import KeepLargestd, components
from monai_convformer.data.files import Scan
from monai_convformer.data.grid import Grid
from monai_convformer.workflows import ComponentChoice, TrainedModel
from monai_convformer.workflows.infer import predictor
from tests.workflows.support import call, label_space, read, write_dataset

SPACE = label_space(3)


def classes(*boxes):
    """Squares given as (class, corner, side)."""
    drawn = np.zeros((1, 24, 24), np.uint8)
    for index, corner, side in boxes:
        drawn[0, corner : corner + side, corner : corner + side] = index
    return drawn


def learned_limits(labels, known=()):
    class Cached(list):
        def arrays(self, index):
            return None, self[index], None, np.array(known, bool)

    return ComponentChoice(SimpleNamespace(cases=Cached(labels))).limits


@pytest.mark.parametrize(
    ("labels", "limits"),
    [
        ([classes((1, 0, 10))] * 10, {1: 20}),
        ([classes((1, 0, 10), (2, 12, 5))] * 9 + [classes((1, 0, 10), (1, 14, 5))], {1: 5}),
        ([classes((1, 0, 10))] * 9 + [classes((1, 0, 10), (1, 20, 2))], {}),
        ([classes((1, 0, 10))] * 9 + [classes()] * 5, {}),
    ],
    ids=["single", "the smallest anywhere counts", "true specks", "too few"],
)
def test_a_speck_is_a_fifth_of_the_smallest_true_structure(labels, limits):
    assert learned_limits(labels)["speck_voxels"] == limits


@pytest.mark.parametrize(
    ("other", "known", "limits"),
    [
        (classes((1, 0, 10)), [], {2: 10}),
        (classes((1, 0, 10)), [True, True], {2: 10}),
        (classes((1, 0, 10)), [True, False], {}),
        (classes((1, 0, 10), (255, 12, 5)), [True, True], {}),
        (classes((1, 0, 10), (2, 12, 9)), [], {}),
        (classes(), [], {}),
    ],
    ids=["absent", "drawn as absent", "not drawn", "in an unlabelled part", "never absent", "an empty label"],
)
def test_only_a_class_that_scans_can_lack_may_go_whole(other, known, limits):
    both = classes((1, 0, 10), (2, 12, 5), (2, 19, 5))
    assert learned_limits([both] * 10 + [other], known)["trace_voxels"] == limits


@pytest.mark.parametrize(("side", "enabled", "stays"), [(2, True, False), (3, True, True), (2, False, True)])
def test_a_trace_of_a_class_that_scans_can_lack_goes(side, enabled, stays):
    drawn = classes((1, 0, 12), (2, 4, side), (2, 20, 1))
    case = KeepLargestd({}, "abc", enabled, traces={2: 10})({"pred": torch.tensor(drawn), "label_space": SPACE})
    np.testing.assert_array_equal(
        SPACE.decide(SPACE.as_scores(case["pred"])), (drawn if stays else classes((1, 0, 12)))[0]
    )


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=3, max_side=7), elements=st.sampled_from([0, 0, 1, 2, 255])))
def test_components_are_those_that_scipy_finds_for_each_class(drawn):
    found = [*components(drawn)]
    assert [index for index, *_ in found] == np.unique(drawn[drawn > 0]).tolist()
    for index, box, numbered, sizes in found:
        expected = ndimage.label(drawn == index, np.ones([3] * drawn.ndim))[0][drawn == index] - 1
        np.testing.assert_array_equal(numbered[drawn[box] == index], expected)
        np.testing.assert_array_equal(sizes, np.bincount(expected))


@pytest.mark.parametrize("seed", range(8))
def test_only_the_specks_of_a_chosen_class_go(seed):
    dims, random = 2 + seed % 2, np.random.default_rng(seed)
    scores = ndimage.gaussian_filter(random.normal(size=(3, *[14] * dims)), (0, *[0.8] * dims))
    scores[1] -= 0.2
    logits, before = torch.tensor(scores, dtype=torch.float32), scores.argmax(axis=0)
    numbered, _ = ndimage.label(before == 1, np.ones([3] * dims))
    sizes = np.bincount(numbered.ravel())[1:]
    kept = np.append(False, sizes >= min(4, sizes.max()))[numbered]
    case = KeepLargestd({1: 4}, "abc")({"pred": logits, "label_space": SPACE})
    assert sum(speck["voxels"] for speck in case["removed"]) == ((before == 1) & ~kept).sum()
    after = case["pred"].argmax(dim=0).numpy()
    np.testing.assert_array_equal(after == 1, kept)
    np.testing.assert_array_equal(after[before != 1], before[before != 1])
    np.testing.assert_array_equal(logits.argmax(dim=0), before)
    grid = Grid.of(Scan(np.zeros((1, *[42] * dims)), np.eye(4), True, "mm", Path()), [3] * dims, None, None)
    near = np.kron(ndimage.maximum_filter(kept, 5), np.ones([3] * dims, bool))
    assert not (grid.logits_to_scan(case["pred"], SPACE)[0][~near] == 1).any()


def test_a_speck_within_another_structure_leaves_no_hole():
    drawn = torch.tensor(classes((2, 0, 12), (1, 4, 1), (1, 14, 8)))
    cleaned = KeepLargestd({1: 4}, "abc")({"pred": drawn, "label_space": SPACE})["pred"]
    np.testing.assert_array_equal(cleaned.argmax(dim=0), classes((2, 0, 12), (1, 14, 8))[0])


def test_a_second_lesion_stays_and_a_speck_goes_on_record(train, trained, tmp_path, monkeypatch):
    drawn = np.zeros((32, 32), np.uint8)
    drawn[:12, :12], drawn[20:26, 20:26], drawn[-1, :2] = 1, 1, 1
    logits = torch.tensor(np.stack([1 - drawn, drawn])).float()
    monkeypatch.setattr(predictor, "predict", lambda images, *_: [logits] * len(images))
    data = write_dataset(tmp_path / "data", count=14)
    image, run = data / "images/case0.png", train(tmp_path / "run", dataset_dir=str(data), iterations=2)
    assert TrainedModel(run).largest_component == {1: 20}
    call("inference", model=str(run), input=str(image), output_dir=str(tmp_path / "out"))
    assert read(tmp_path / "out/results.json")[0]["removed"] == [{"class": "foreground", "voxels": 2}]
    assert np.count_nonzero(Image.open(tmp_path / "out/case0_seg.png")) == 144 + 36
    assert (
        np.count_nonzero(load(run, keep_largest=False)(image)) == np.count_nonzero(load([run, trained])(image)) == 182
    )

    record = read(run / "configs/run.json")  # as release 0.2.0 stored its choice
    record["progress"] = {"largest_component": [1]}
    (run / "configs/run.json").write_text(json.dumps(record))
    assert np.count_nonzero(load(run)(image)) == 144 + 36
