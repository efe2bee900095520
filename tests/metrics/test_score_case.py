import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from medpy.metric import binary
from monai.metrics import compute_surface_dice
from scipy import ndimage
from scipy.spatial.distance import cdist

from monai_convformer.metrics import SCORES, dice_per_class, nearest, score_case, score_structures
from monai_convformer.metrics.lesions import LESION_SCORES


@pytest.fixture(params=["tree", "transform"])
def method(request, monkeypatch):
    """Forces each way of measuring distances, and the branches that small images would not reach."""
    monkeypatch.setattr(nearest, "TRANSFORM_PIXEL", 10**9 if request.param == "tree" else 0)
    monkeypatch.setattr(nearest, "NEAR", 2)
    monkeypatch.setattr(nearest, "CHUNK", 50)


@st.composite
def cases(draw):
    """Two maps of classes 0 to 2, from speckle to smooth blobs, and a spacing."""
    shape = draw(st.lists(st.integers(2, 14), min_size=2, max_size=3))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    fields = [ndimage.gaussian_filter(random.normal(size=shape), draw(st.sampled_from([0, 1, 3]))) for _ in range(2)]
    maps = [np.digitize(field, np.quantile(field, [0.4, 0.9])) for field in fields]
    assume(all(len(np.unique(labels)) == 3 for labels in maps))
    return *maps, [draw(st.sampled_from([0.7, 1.0, 2.5])) for _ in shape]


def independent_scores(prediction, reference, spacing):
    batches = [torch.from_numpy(mask)[None, None] for mask in (prediction, reference)]
    apart = cdist(np.argwhere(prediction), np.argwhere(reference))
    precision, recall = binary.precision(prediction, reference), binary.recall(prediction, reference)
    return {
        "dice": binary.dc(prediction, reference),
        "iou": binary.jc(prediction, reference),
        "precision": precision,
        "recall": recall,
        "f1": 2 * precision * recall / (precision + recall or 1),
        "specificity": binary.specificity(prediction, reference),
        "hausdorff": binary.hd(prediction, reference, spacing),
        "hd95": binary.hd95(prediction, reference, spacing),
        "surface_distance": binary.assd(prediction, reference, spacing),
        "adb": np.concatenate([apart.min(0), apart.min(1)]).mean(),
        "surface_dice": compute_surface_dice(*batches, [2.0], include_background=True, spacing=spacing).item(),
        "volume_error": abs(prediction.sum() - reference.sum()) * math.prod(spacing),
        "relative_volume_error": abs(binary.ravd(prediction, reference)),
    }


def scores(row):
    return {score: row[score] for score in SCORES if score not in LESION_SCORES}


@given(cases())
def test_agrees_with_medpy_and_brute_force(method, case):
    prediction, reference, spacing = case
    for label, row in enumerate(score_case(prediction, reference, ["a", "b"], spacing), 1):
        assert scores(row) == pytest.approx(independent_scores(prediction == label, reference == label, spacing))


@given(cases(), st.sampled_from("CF"), st.sampled_from("CF"), st.sampled_from([np.uint8, np.int16, np.uint64]))
def test_memory_layout_and_dtype_change_nothing(case, left, right, dtype):
    prediction, reference, spacing = case
    rows = score_case(prediction.astype(dtype, order=left), reference.astype(np.int8, order=right), ["a", "b"], spacing)
    assert rows == [pytest.approx(row) for row in score_case(prediction, reference, ["a", "b"], spacing)]


@given(cases())
def test_validation_dice_is_the_evaluation_dice(case):
    prediction, reference, spacing = case
    dice = dice_per_class(torch.from_numpy(prediction), torch.from_numpy(reference), 2)
    assert dice.tolist() == [row["dice"] for row in score_case(prediction, reference, ["a", "b"], spacing)]


@pytest.mark.parametrize(("spacing", "step"), [((5.0, 2.0), 2.0), ((3.0, 3.0), 3.0)])
def test_two_bars_worked_by_hand(method, spacing, step):
    prediction, reference = np.zeros((2, 3, 10), bool)
    reference[1, 1:5] = prediction[1, 3:8] = True  # 2 shared; the rest are 2, 1 and 1, 2, 3 pixels from the other bar
    (row,) = score_case(prediction, reference, ["bar"], spacing, tolerance=step)
    assert scores(row) | {key: row[key] for key in ("reference_volume", "predicted_volume", "status")} == pytest.approx(
        {
            "surface_dice": 6 / 9,
            "volume_error": math.prod(spacing),
            "relative_volume_error": 1 / 4,
            "dice": 4 / 9,
            "iou": 2 / 7,
            "precision": 2 / 5,
            "recall": 2 / 4,
            "f1": 4 / 9,
            "specificity": 23 / 26,
            "hausdorff": 3 * step,
            "hd95": 2.6 * step,
            "surface_distance": step,
            "adb": 1.0,
            "reference_volume": 4 * math.prod(spacing),
            "predicted_volume": 5 * math.prod(spacing),
            "status": "found",
        }
    )


def test_empty_masks():
    prediction, reference = np.zeros((2, 3, 4), np.uint8)
    reference[0, :2], prediction[2, :3] = 1, 2
    missed, false_alarm, absent = score_case(prediction, reference, ["a", "b", "c"], (2.0, 2.0))
    assert [row["status"] for row in (missed, false_alarm, absent)] == ["missed", "false_alarm", "absent"]
    worst = dict.fromkeys(scores(missed), 0.0) | {"hausdorff": 10.0, "hd95": 10.0, "surface_distance": 10.0, "adb": 5.0}
    assert scores(missed) == worst | {"specificity": 1.0, "volume_error": 8, "relative_volume_error": 1}
    assert scores(false_alarm) == worst | {"specificity": 9 / 12, "volume_error": 12, "relative_volume_error": None}
    assert all(absent[score] is None for score in SCORES)
    np.testing.assert_array_equal(dice_per_class(prediction, reference, 3), [0, 0, np.nan])


def test_a_perfect_class_that_fills_the_image():
    full = np.full((3, 4, 5), 300)
    row = score_case(full, full, [str(label) for label in range(300)], (1, 2, 3))[-1]
    assert list(scores(row).values()) == [1.0] * 6 + [0.0] * 4 + [1.0, 0.0, 0.0]


@given(cases(), st.integers(0, 99))
def test_what_is_not_counted_changes_no_score(case, seed):
    *maps, spacing = case
    random = np.random.default_rng(seed)
    counted = random.random(maps[0].shape) < 0.7
    spoilt = [np.where(counted, labels, random.integers(0, 256, labels.shape)) for labels in maps]
    rows = score_case(*maps, ["a", "b"], spacing, counted=counted)
    assert score_case(*spoilt, ["a", "b"], spacing, counted=counted) == rows
    everything = score_case(*maps, ["a", "b"], spacing, counted=np.ones_like(counted))
    assert everything == [pytest.approx(row) for row in score_case(*maps, ["a", "b"], spacing)]


def test_one_labelled_slice_scores_as_that_picture():
    prediction, reference, counted = np.zeros((3, 5, 30, 30), bool)
    prediction[:, 4:20, 5:25] = reference[:, 8:24, 5:22] = counted[2] = True
    (sparse,) = score_case(prediction, reference, ["a"], (1, 1, 1), counted=counted)
    assert scores(sparse) == pytest.approx(scores(score_case(prediction[2], reference[2], ["a"], (1, 1))[0]))
    (scribble,) = score_case(prediction, reference, ["a"], (1, 1, 1), counted=counted & reference)
    assert scribble["recall"] == 0.75 and scribble["hd95"] is scribble["surface_dice"] is None


@given(cases())
def test_structures_may_overlap_or_be_unknown(case):
    prediction, reference, spacing = case
    predictions, references = [prediction > 0, prediction == 2, prediction == 1], [reference > 0, reference == 2, None]
    whole, core, undrawn = score_structures(predictions, references, ["whole", "core", "undrawn"], spacing)
    assert whole["dice"] == pytest.approx(binary.dc(prediction > 0, reference > 0))
    assert core == score_case(prediction, reference, ["rim", "core"], spacing)[1]
    assert undrawn == dict.fromkeys(core) | {"class": "undrawn", "status": "unknown"}


def test_a_noisy_volume_takes_a_few_bytes_per_voxel():
    reference = np.zeros((96, 192, 192), np.uint8)
    reference[30:60, 60:120, 60:120] = 1
    prediction = reference | (np.random.default_rng(0).random(reference.shape) < 0.02)
    tracemalloc.start()
    try:
        (row,) = score_case(prediction, reference, ["box"], (2.0, 0.8, 0.8))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * reference.size
    assert row["precision"] == reference.sum() / prediction.sum()
    assert row["hd95"] == pytest.approx(binary.hd95(prediction, reference, (2.0, 0.8, 0.8)))


@pytest.mark.parametrize(
    ("prediction", "reference", "spacing", "message"),
    [
        ([[0, 1]], [[0], [1]], (1, 1), r"shape \(1, 2\)"),
        ([[0, 2]], [[0, 1]], (1, 1), "prediction holds class 2"),
        ([[0, 1]], [[-1, 1]], (1, 1), "reference holds class -1"),
        ([[0, 0.9999]], [[0, 1]], (1, 1), "integer classes"),
        ([0, 1], [0, 1], (1,), "2D or 3D"),
        ([[0, 1]], [[0, 1]], (1, 1, 1), "2 positive numbers"),
        ([[0, 1]], [[0, 1]], (1, 0), "2 positive numbers"),
    ],
)
def test_bad_input_is_named(prediction, reference, spacing, message):
    with pytest.raises(ValueError, match=message):
        score_case(prediction, reference, ["a"], spacing)
