from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer.data.layouts import Case
from monai_convformer.data.splits import split_cases, without_leaks
from monai_convformer.data.ties import Ties
from monai_convformer.utils.errors import UserError


def case(name, split=None, group=None):
    return Case(str(name), (Path(f"{name}.png"),), (Path(f"{name}_mask.png"),), split, group)


TWENTY = [case(number) for number in range(1001, 1021)]
patients = st.lists(st.integers(1, 6), min_size=2, max_size=12).map(
    lambda sizes: [case(f"{p}-{scan}", group=str(p)) for p, size in enumerate(sizes) for scan in range(size)]
)


def test_twenty_cases_give_the_same_sixteen_and_four_everywhere():
    split = split_cases(TWENTY, 0, 0.2)
    assert split.names()["val"] == ["1015", "1016", "1018", "1019"]
    assert (len(split.train), split.test) == (16, ())
    assert split_cases(TWENTY, 1, 0.2).val != split.val


def test_official_splits_are_kept():
    cases = [*TWENTY, case("v", "val"), case("t", "test")]
    assert split_cases(cases, 0, 0.5).names() == {"train": [c.name for c in TWENTY], "val": ["v"], "test": ["t"]}


def test_validation_is_never_drawn_from_the_test_split():
    split = split_cases([*TWENTY, *(case(f"t{number}", "test") for number in range(20))], 0, 0.2)
    assert [len(side) for side in split.sides().values()] == [16, 4, 20]


def test_one_patient_leaves_nothing_to_validate_on():
    assert split_cases([case("a", group="p"), case("b", group="p")], 0, 0.5).names()["val"] == []


@given(patients, st.integers(), st.floats(0.001, 0.99), st.randoms())
def test_patients_stay_whole_and_both_sides_have_one_in_any_order(cases, seed, fraction, random):
    split = split_cases(cases, seed, fraction)
    assert split.train and split.val
    assert {c.group for c in split.train}.isdisjoint(c.group for c in split.val)
    assert sorted(c.name for c in split.train + split.val) == sorted(c.name for c in cases)
    assert split_cases(random.sample(cases, len(cases)), seed, fraction) == split


@given(patients, st.integers())
def test_folds_validate_every_case_outside_the_test_split_once(cases, seed):
    pool = [*cases, case("v", "val")]
    splits = [split_cases([*pool, case("t", "test")], seed, 0.2, fold=fold, folds=3) for fold in range(3)]
    assert sorted(c.name for split in splits for c in split.val) == sorted(c.name for c in pool)
    for split in splits:
        assert split.val and split.names()["test"] == ["t"]
        assert {c.group for c in split.train}.isdisjoint(c.group for c in split.val)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"fold": 5}, "fold 5"), ({"fold": -1}, "fold -1"), ({"fold": 0, "folds": 21}, "21 folds")],
)
def test_impossible_options_are_refused(options, words):
    with pytest.raises(UserError, match=words):
        split_cases(TWENTY, 0, 0.2, **options)


@given(st.integers())
def test_a_copy_ties_its_patient_to_the_original(seed):
    cases = [case(f"{p}{scan}", group=p) for p in "abcd" for scan in (1, 2)]
    split = split_cases(cases, seed, 0.5, ties=Ties([("a1", "b2"), ("b1", "c1")]))
    assert {frozenset(c.group for c in side) for side in (split.train, split.val)} == {frozenset("abc"), frozenset("d")}


def test_a_fraction_of_zero_trains_on_every_case():
    assert len(split_cases(TWENTY, 0, 0).train) == 20


def test_a_copy_is_kept_only_on_the_latest_side_that_has_it():
    sides = {"train": "abcd", "val": "ef", "test": "g"}
    split = split_cases([case(name, side) for side, names in sides.items() for name in names], 0, 0.2)
    kept, messages = without_leaks(split, Ties(["ab", "ce", "df", "dg"]))
    assert kept.names() == {"train": ["a", "b"], "val": ["e"], "test": ["g"]}
    assert sorted(messages) == [
        "Left c.png out of train: the same image is in val, e.png.",
        "Left d.png out of train: the same image is in test, g.png.",
        "Left f.png out of val: the same image is in test, g.png.",
    ]
