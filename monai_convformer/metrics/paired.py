"""Whether one method scores better than another on the same cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from monai_convformer.metrics.bootstrap import Patients, Rows, by_patient, ends, means, resampled_means
from monai_convformer.metrics.case import ERRORS


@dataclass(frozen=True)
class Difference:
    """A method's mean score against the baseline's, for one class or, where `structure` is None, over all."""

    method: str
    score: str
    structure: str | None
    baseline: float | None
    mean: float | None
    difference: float | None  # the method's less the baseline's
    interval: list[float] | None
    patients: int
    p: float | None  # two-sided, of Wilcoxon's signed-rank test
    adjusted_p: float | None = None


def differences(methods: Mapping[str, Rows], patients: Patients, scores: Sequence[str]) -> list[Difference]:
    """Each method against the first, which has rows for the same cases and classes. Holm's method adjusts every p."""
    (_, baseline), *others = methods.items()
    found = [each for name, rows in others for each in _against(name, rows, baseline, patients, scores)]
    adjusted = iter(holm([each.p for each in found if each.p is not None]))
    return [each if each.p is None else replace(each, adjusted_p=next(adjusted)) for each in found]


def paired_gaps(rows: Rows, baseline: Rows, scores: Sequence[str]) -> list[dict[str, Any]]:
    """The rows less the baseline's. Against a false alarm, a mask that is rightly empty has the best score."""
    partners = {(row["case"], row["class"]): row for row in baseline}

    def gap(pair: Sequence[Mapping[str, Any]], score: str) -> float | None:
        best = float(score not in ERRORS) if {row["status"] for row in pair} != {"absent"} else None
        one, other = (best if row["status"] == "absent" else row[score] for row in pair)
        return None if one is None or other is None else one - other

    return [
        {"case": row["case"], "class": row["class"]}
        | {score: gap((row, partners[row["case"], row["class"]]), score) for score in scores}
        for row in rows
    ]


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among all the tests stays within the level."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


def _against(method: str, rows: Rows, baseline: Rows, patients: Patients, scores: Sequence[str]) -> list[Difference]:
    classes = [*dict.fromkeys(row["class"] for row in baseline)]
    theirs, ours, paired = (
        by_patient(each, patients, classes, scores) for each in (baseline, rows, paired_gaps(rows, baseline, scores))
    )
    before, after, gaps = means(*theirs.sum(1)), means(*ours.sum(1)), means(*paired)
    draws = resampled_means(*ours) - resampled_means(*theirs)
    structures: list[str | None] = [*classes, None] if len(classes) > 1 else [*classes]
    found = []
    for (column, score), (row, structure) in product(enumerate(scores), enumerate(structures)):
        old, new, own = before[row, column], after[row, column], gaps[:, row, column]
        scored = ~np.isnan(own)
        figures = [None if np.isnan(value) else float(value) for value in (old, new, new - old)]
        interval = None if figures[2] is None else ends(draws[:, row, column], scored)
        test = interval, int(scored.sum()), _wilcoxon(own[scored])
        found.append(Difference(method, score, structure, figures[0], figures[1], figures[2], *test))
    return found


def _wilcoxon(gaps: np.ndarray) -> float | None:
    """Of one difference for each patient, whose cases are not independent. Those of 0 are dropped."""
    from scipy.stats import wilcoxon  # slow to import

    if len(gaps) < 2:
        return None
    gaps = gaps.round(12)  # or the rounding of a subtraction would break ties
    return float(wilcoxon(gaps[gaps != 0]).pvalue) if gaps.any() else 1.0
