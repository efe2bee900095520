"""How far the means could be from those of another sample of patients."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_convformer.metrics.case import SCORES

RESAMPLES = 2000

Rows = Sequence[Mapping[str, Any]]
Patients = Mapping[str, str | None]


def intervals(rows: Rows, patients: Patients | None = None) -> dict[str, Any]:
    """95% percentile-bootstrap intervals, [low, high], for the `mean` and the `classes` that `summarise` gives.

    Args:
        rows: as `summarise` takes them.
        patients: by case. The cases of one patient are alike, so they are drawn together.

    A score that fewer than two patients have gets None.
    """
    classes = [*dict.fromkeys(row["class"] for row in rows)]
    sums, counts = by_patient(rows, patients or {}, classes, SCORES)
    draws, scored = resampled_means(sums, counts), np.concatenate([counts, counts.sum(1, keepdims=True)], 1)
    *own, mean = (
        {score: ends(draws[:, row, column], scored[:, row, column]) for column, score in enumerate(SCORES)}
        for row in range(len(classes) + 1)
    )
    return {"mean": mean, "classes": dict(zip(classes, own, strict=True))}


def by_patient(rows: Rows, patients: Patients, classes: Sequence[str], scores: Sequence[str]) -> np.ndarray:
    """(2, patients, classes, scores): the sums of the scores that there are, and their numbers."""
    owners = [patients.get(row["case"]) or row["case"] for row in rows]
    units, places = ({name: index for index, name in enumerate(names)} for names in (sorted(set(owners)), classes))
    totals = np.zeros((2, len(units), len(classes), len(scores)))
    for owner, row in zip(owners, rows, strict=True):
        values = np.array([row[score] for score in scores], float)
        totals[:, units[owner], places[row["class"]]] += np.nan_to_num(values), ~np.isnan(values)
    return totals


def means(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """From (..., classes, scores) totals, each class's means and then the mean of those. NaN where there are none."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        own = sums / counts
        return np.concatenate([own, np.nanmean(own, axis=-2, keepdims=True)], axis=-2)


def resampled_means(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The `means` of each draw of patients. The same number of patients always gives the same draws."""
    random, number = np.random.default_rng(0), len(sums)
    batches = (random.multinomial(number, np.full(number, 1 / number), RESAMPLES // 20) for _ in range(20))
    return np.concatenate([means(np.tensordot(drawn, sums, 1), np.tensordot(drawn, counts, 1)) for drawn in batches])


def ends(draws: np.ndarray, scored: np.ndarray) -> list[float] | None:
    """The middle 95% of `draws`, some of which can lack a rare class. `scored` is 0 for patients without a score."""
    return np.nanpercentile(draws, [2.5, 97.5]).tolist() if np.count_nonzero(scored) > 1 else None
