"""Which cases judge a round, and what they decide."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer.workflows.train.verdict import choose_judges, confusion, verdict

NAMES = ["background", "LV", "RV"]


def row(lv=(0, 20), rv=(20, 40)):
    classes = np.zeros(100, np.uint8)
    classes[slice(*lv)], classes[slice(*rv)] = 1, 2
    return classes


def decided(labels, earlier, new, own_dice=None):
    """Each model gives one mask for all cases."""
    *olds, tables = (np.array([confusion(label, mask, 3) for label in labels]) for mask in (*earlier, new))
    return verdict(np.array(olds), tables, NAMES, own_dice)


GOOD, FAIR, POOR, EMPTY = row(), row((4, 20), (20, 36)), row((16, 20), (20, 24)), row((0, 0), (0, 0))


def test_a_model_is_served_only_if_no_earlier_one_is_better():
    assert decided([GOOD] * 2, [FAIR], FAIR).is_served
    assert not decided([GOOD] * 2, [POOR, GOOD], FAIR).is_served
    outcome = decided([GOOD] * 2, [POOR], FAIR)
    assert (outcome.is_served, outcome.before, outcome.after) == (True, pytest.approx(1 / 3), pytest.approx(8 / 9))


def test_unlabelled_voxels_count_for_neither_model():
    assert decided([np.where(FAIR == GOOD, GOOD, 255)] * 2, [GOOD], FAIR).after == 1


def test_false_alarms_count_and_empty_cases_vouch_for_nothing():
    assert not decided([GOOD, EMPTY, EMPTY], [EMPTY], GOOD).is_served
    assert "too low" in decided([GOOD, EMPTY, EMPTY], [EMPTY], EMPTY).reason


def test_a_low_score_is_trusted_only_of_a_model_that_never_scored_more():
    assert not decided([GOOD] * 2, [EMPTY], POOR, own_dice=0.9).is_served
    assert decided([GOOD] * 2, [EMPTY], POOR, own_dice=0.3).is_served


@pytest.mark.parametrize(
    ("label", "words"),
    [
        (row((20, 40), (0, 20)), "their LV is what the model knows as RV"),
        (row((20, 40), (0, 0)), "their LV is what the model knows as RV"),
        (row((40, 100), (20, 40)), "their background is what the model knows as LV"),
        (row((0, 100), (0, 0)), "no background"),
    ],
)
def test_a_mistake_in_every_label_is_not_served_however_well_it_was_learned(label, words):
    outcome = decided([label] * 2, [GOOD], label)
    assert (outcome.is_served, outcome.after, words in outcome.reason) == (False, 1, True)


def test_a_large_structure_that_the_model_missed_is_no_mistake():
    large = row((0, 80), (0, 0))
    assert decided([large] * 2, [EMPTY], large).is_served


@given(st.lists(st.integers(1, 3), max_size=8), st.integers(0, 4), st.data())
def test_judges_are_whole_patients_and_leave_something_to_learn(sizes, learned, data):
    groups = [{f"{patient}-{number}" for number in range(size)} for patient, size in enumerate(sizes)]
    names = sorted(set().union(*groups))
    labelled, asked = ({name for name in names if data.draw(st.booleans())} for _ in range(2))
    judges = choose_judges(groups, labelled, asked, len(names) + learned)
    assert all(group <= judges or group.isdisjoint(judges) for group in groups)
    telling = [group for group in groups if group & labelled]
    if judges:
        assert len(judges) < len(names) + learned
        assert sum(group <= judges for group in telling) >= 2
    else:
        assert len(telling) < 2 or (len(groups) == 2 and not learned)


def test_the_cases_that_were_asked_for_judge_first():
    groups = [{name} for name in "abcdef"]
    assert choose_judges(groups, {*"abcdef"}, "abc", 6) == {*"abc"}
    assert choose_judges(groups, {*"abcdef"}, "a", 6) == {*"af"}
