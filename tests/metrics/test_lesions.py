import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from monai.metrics import compute_panoptic_quality
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from monai_convformer.metrics import score_case, summarise
from monai_convformer.metrics.lesions import LEAST_IOU, Lesions

SHAPES = st.lists(st.integers(1, 14), min_size=2, max_size=3)


def numbered(mask):
    return ndimage.label(mask, np.ones((3,) * mask.ndim))[0]


def by_size(prediction, reference, spacing):
    rows = [row | {"case": "a"} for row in score_case(prediction, reference, ["a"], spacing)]
    return rows[0], summarise(rows)["classes"]["a"]["lesions"]


@given(SHAPES, st.sampled_from([0, 0.05, 0.15, 0.4, 1]), st.integers(0, 99))
def test_lesions_are_scipys_components(shape, share, seed):
    mask = np.random.default_rng(seed).random(shape) < share
    assert sorted(Lesions(mask).voxels) == sorted(np.bincount(numbered(mask).ravel())[1:])


def blobs(seed):
    common, *own = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(3, 60, 60)), (0, 2, 2))
    return [common + noise > 0.25 for noise in own]


@given(st.integers(0, 999))
@example(123)  # taking the best pair first would find one lesion less
@example(125)  # so would an assignment in which pairs below the threshold compete
def test_matches_are_the_best_assignment(seed):
    masks = blobs(seed)
    ours, theirs = ([parts == n for n in range(1, parts.max() + 1)] for parts in map(numbered, masks))
    iou = np.array([[(one & other).sum() / (one | other).sum() for other in theirs] for one in ours])
    iou[iou <= LEAST_IOU] = 0
    found = np.count_nonzero(iou[linear_sum_assignment(iou, maximize=True)])
    assert by_size(*masks, (1, 1))[1]["all"]["found"] == found


@given(st.integers(0, 999), st.sampled_from([1e-6, 0.5]))
def test_matches_are_those_of_monais_panoptic_quality(monkeypatch, seed, threshold):
    """Between these thresholds, MONAI lets a pair that cannot match take a lesion from one that can."""
    monkeypatch.setattr("monai_convformer.metrics.lesions.LEAST_IOU", threshold)
    masks = blobs(seed)
    pair = (torch.from_numpy(numbered(mask)) for mask in masks)
    found, false, missed, _ = compute_panoptic_quality(*pair, "rq", True, threshold, 1e-9, True).tolist()
    row, lesions = by_size(*masks, (1, 1))
    assert [lesions["all"][outcome] for outcome in ("found", "missed", "false")] == [found, missed, false]
    assert row["lesion_precision"] == pytest.approx(found / (found + false))
    assert row["lesion_recall"] == pytest.approx(found / (found + missed))
    assert row["lesion_f1"] == pytest.approx(2 * found / (2 * found + missed + false))


def test_sizes_are_diameters_in_the_spacings_unit():
    prediction, reference = np.zeros((2, 10, 10, 40), bool)
    reference[:4, :4, :4] = True  # as a ball, 9.9 mm across
    reference[:8, :8, 6:14] = prediction[:9, :9, 6:15] = True  # 19.9 and 22.3
    prediction[:9, :9, 20:29] = True
    lesions = by_size(prediction, reference, (2, 2, 2))[1]
    counts = {size: [own[outcome] for outcome in ("found", "missed", "false")] for size, own in lesions.items()}
    assert counts == {"small": [0, 1, 0], "medium": [1, 0, 0], "large": [0, 0, 1], "all": [1, 1, 1]}
    assert (lesions["small"]["precision"], lesions["small"]["recall"], lesions["all"]["f1"]) == (None, 0, 0.5)


def test_one_prediction_finds_one_lesion_and_a_flood_none():
    reference, merged = np.zeros((2, 20, 20), bool)
    reference[:3, :3] = reference[:3, 4:7] = merged[:3, :7] = True
    assert by_size(merged, reference, (1, 1))[0]["lesion_recall"] == 0.5
    assert by_size(np.ones_like(merged), reference, (1, 1))[0]["lesion_f1"] == 0
