import json

import pytest

from monai_convformer.metrics import SCORES, score_case, summarise

CASES = {  # prediction, reference
    "perfect": ([[1, 1, 1, 1, 1, 2]], [[1, 1, 1, 1, 1, 2]]),
    "half": ([[1, 0, 0, 0, 0, 0]], [[1, 1, 1, 0, 0, 0]]),
    "wrong": ([[0, 0, 0, 0, 0, 2]], [[1, 0, 0, 0, 0, 0]]),
    "healthy": ([[0, 0, 0, 0, 0, 0]], [[0, 0, 0, 0, 0, 0]]),
    "again": ([[0, 0, 0, 0, 0, 2]], [[0, 0, 0, 0, 0, 2]]),
    "once more": ([[0, 0, 0, 0, 2, 2]], [[0, 0, 0, 0, 2, 2]]),
}


@pytest.fixture
def summary():
    return summarise(
        row | {"case": case} for case, maps in CASES.items() for row in score_case(*maps, ["a", "b", "never"], (1, 1))
    )


def test_cases_and_classes_weigh_the_same_whatever_their_size(summary):
    assert summary["classes"]["a"]["dice"] == (1 + 0.5 + 0) / 3
    assert summary["classes"]["b"]["dice"] == (1 + 0 + 1 + 1) / 4
    assert summary["mean"]["dice"] == (0.5 + 0.75) / 2
    assert summary["cases"] == 6


def test_misses_are_penalised_and_every_status_is_counted(summary):
    a, b, never = summary["classes"].values()
    assert a["hausdorff"] == pytest.approx((0 + 2 + 37**0.5) / 3)
    counts = [[row[status] for status in ("found", "missed", "false_alarm", "absent")] for row in (a, b, never)]
    assert counts == [[2, 1, 0, 3], [3, 0, 1, 2], [0, 0, 0, 6]]


def test_is_strict_json_even_with_nothing_to_average(summary):
    assert json.loads(json.dumps(summary, allow_nan=False))["classes"]["never"]["dice"] is None
    assert summarise([]) == {"mean": dict.fromkeys(SCORES), "classes": {}, "cases": 0}


def test_volumes_agree_as_bland_and_altman_have_it(summary):
    a, _, never = summary["classes"].values()  # a's volumes differ by 0, -2 and -1
    assert (a["volume_error"], a["volume_bias"]) == (1, -1) and a["volume_limits"] == pytest.approx([-2.96, 0.96])
    assert never["volume_bias"] is never["volume_limits"] is None
