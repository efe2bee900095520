import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer.metrics import dice_per_class
from monai_convformer.metrics.contradiction import contradiction

MASK = np.array([0, 0, 1, 1, 2, 2, 0, 0], np.uint8)
APART = [[1], [2]]


def predicted(mask, certainty=1.0, classes=3):
    return np.where(np.moveaxis(np.eye(classes)[mask], -1, 0), certainty, (1 - certainty) / (classes - 1))


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (MASK, (0, 0, 0)),
        ([0, 0, 1, 1, 0, 0, 0, 0], (1, 0, 2)),  # a structure that was not drawn
        ([0, 0, 1, 1, 2, 2, 2, 2], (1 / 3, 2, 0)),  # one that was drawn too large
        ([0, 0, 2, 2, 0, 0, 0, 0], (1, 2, 1)),
        ([0, 0, 1, 1, 255, 255, 0, 255], (0, 0, 0)),  # voxels that were left unlabelled
        ([255] * 8, (0, 0, 0)),
    ],
)
def test_it_names_the_classes_that_disagree_most(label, expected):
    assert contradiction(predicted(MASK), np.array(label, np.uint8), APART) == pytest.approx(expected)


def test_only_the_given_structures_count_each_with_all_its_classes():
    assert contradiction(predicted(MASK), MASK % 2, [[1]]).strength == 0
    assert contradiction(predicted(MASK), MASK[::-1], [[1, 2]]).strength == 0
    assert contradiction(predicted(MASK), MASK % 2, [[1, 2]]) == pytest.approx((1 / 3, 0, 2))


@pytest.mark.parametrize("mask", [MASK, 0 * MASK])
def test_a_doubtful_prediction_contradicts_less(mask):
    label = MASK * (mask == 0)
    sure, doubtful = (contradiction(predicted(mask, certainty), label, APART) for certainty in (1, 0.4))
    assert sure.strength == 1
    assert 0 < doubtful.strength < 0.5


@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 5, 40]), st.sampled_from([(6, 7), (3, 4, 5)]))
def test_it_is_at_most_the_worst_class_s_error_which_certainty_reaches(seed, classes, shape):
    random = np.random.default_rng(seed)
    probabilities = np.moveaxis(random.dirichlet(np.ones(classes), shape), -1, 0)
    mask = probabilities.argmax(0).astype(np.uint8)
    label = np.where(random.random(shape) < 0.8, mask, random.integers(classes, size=shape)).astype(np.uint8)
    worst = 1 - np.nanmin(dice_per_class(mask, label, classes - 1))
    structures = [[index] for index in range(1, classes)]
    assert 0 <= contradiction(probabilities, label, structures).strength <= worst + 1e-9
    assert contradiction(predicted(mask, 1, classes), label, structures).strength == pytest.approx(worst)
