import numpy as np
import pytest
from scipy import stats

from monai_convformer.metrics import differences
from monai_convformer.metrics.paired import holm

BEFORE = np.random.default_rng(0).beta(5, 2, 30)
AFTER = BEFORE + np.random.default_rng(1).normal(0.01, 0.02, 30)


def rows(values, name="a"):
    statuses = {None: "absent", 0: "false_alarm"}
    return [
        {"case": f"c{n}", "class": name, "dice": value, "status": statuses.get(value, "found")}
        for n, value in enumerate(values)
    ]


def test_agrees_with_scipy_on_the_pairs():
    (found,) = differences({"old": rows(BEFORE), "new": rows(AFTER)[::-1]}, {}, ["dice"])
    interval = stats.bootstrap([AFTER - BEFORE], np.mean, method="percentile", random_state=0).confidence_interval
    np.testing.assert_allclose(found.interval, interval, atol=5e-4)
    assert found.difference == pytest.approx(np.mean(AFTER - BEFORE))
    assert found.p == found.adjusted_p == pytest.approx(stats.wilcoxon(AFTER, BEFORE).pvalue)


def test_more_cases_of_the_same_patients_add_no_evidence():
    (alone,) = differences({"old": rows(BEFORE), "new": rows(AFTER)}, {}, ["dice"])
    methods = {"old": rows(np.repeat(BEFORE, 9)), "new": rows(np.repeat(AFTER, 9))}
    (found,) = differences(methods, {f"c{n}": f"p{n // 9}" for n in range(270)}, ["dice"])
    assert (found.patients, found.p) == (30, pytest.approx(alone.p))
    np.testing.assert_allclose(found.interval, alone.interval, atol=1e-3)


def test_every_test_of_a_comparison_counts_in_the_adjustment():
    old = rows(BEFORE) + rows(BEFORE, "b") + rows([None] * 30, "never")
    new = rows(AFTER) + rows(BEFORE, "b") + rows([None] * 30, "never")
    a, b, never, mean, *same = differences({"old": old, "new": new, "same": old}, {}, ["dice"])
    assert a.adjusted_p == pytest.approx(6 * a.p) and b.p == 1 and never.p is never.difference is None
    assert mean.structure is None and mean.difference == pytest.approx(a.difference / 2)
    assert [each.difference for each in same] == [0, 0, None, 0]


def test_holm_worked_by_hand():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])
    assert holm([0.7, 0.6]) == [1, 1] and holm([]) == []


def test_false_alarms_count_against_masks_that_are_rightly_empty():
    (found,) = differences({"old": rows([0.8] * 2 + [None] * 6), "new": rows([0.8] * 2 + [0] * 6)}, {}, ["dice"])
    assert (found.baseline, found.mean, found.patients) == (0.8, 0.2, 8) and found.p == pytest.approx(2 / 2**6)
