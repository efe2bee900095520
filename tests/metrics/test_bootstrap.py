import numpy as np
from scipy import stats

from monai_convformer.metrics import SCORES, intervals

VALUES = np.random.default_rng(0).beta(5, 2, 40)


def rows(values, name="a"):
    return [{"case": f"c{n}", "class": name, **dict.fromkeys(SCORES, value)} for n, value in enumerate(values)]


def test_agrees_with_scipy():
    expected = stats.bootstrap([VALUES], np.mean, method="percentile", random_state=0).confidence_interval
    found = intervals(rows(VALUES))
    np.testing.assert_allclose(found["classes"]["a"]["dice"], expected, atol=0.004)
    assert found["mean"] == found["classes"]["a"]


def test_more_cases_of_the_same_patients_do_not_narrow_it():
    repeated, patients = rows(np.repeat(VALUES, 9)), {f"c{n}": f"p{n // 9}" for n in range(360)}
    alone = intervals(rows(VALUES))["mean"]["dice"]
    np.testing.assert_allclose(intervals(repeated, patients)["mean"]["dice"], alone, atol=0.005)
    assert np.ptp(intervals(repeated)["mean"]["dice"]) < np.ptp(alone) / 2


def test_a_class_that_one_patient_has_gets_none():
    found = intervals(rows([0.2, 0.4, 0.9]) + rows([0.5, None, None], "rare") + rows([None] * 3, "never"))
    assert [found["classes"][name]["dice"] is None for name in ("a", "rare", "never")] == [False, True, True]
    assert 0.2 <= found["mean"]["dice"][0] < found["mean"]["dice"][1] <= 0.9
    assert intervals(rows([0.5]))["mean"]["dice"] is None
