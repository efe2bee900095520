"""How far the means could be from those of another sample of patients."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_convformer.metrics.case import SCORES

RESAMPLES = 2000


def intervals(rows: Sequence[Mapping[str, Any]], patients: Mapping[str, str | None] | None = None) -> dict[str, Any]:
    """95% percentile-bootstrap intervals, [low, high], for the `mean` and the `classes` that `summarise` gives.

    Args:
        rows: as `summarise` takes them.
        patients: by case. The cases of one patient are alike, so they are drawn together.

    A score that fewer than two patients have gets None.
    """
    owners = [(patients or {}).get(row["case"]) or row["case"] for row in rows]
    units = {name: index for index, name in enumerate(sorted(set(owners)))}
    classes = {name: index for index, name in enumerate(dict.fromkeys(row["class"] for row in rows))}
    sums, counts = totals = np.zeros((2, len(units), len(classes), len(SCORES)))
    for owner, row in zip(owners, rows, strict=True):
        values = np.array([row[score] for score in SCORES], float)
        totals[:, units[owner], classes[row["class"]]] += np.nan_to_num(values), ~np.isnan(values)

    random = np.random.default_rng(0)
    means = np.empty((RESAMPLES, len(classes), len(SCORES)))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a draw can lack a rare class
        for batch in np.array_split(means, 20):
            drawn = random.multinomial(len(units), np.full(len(units), 1 / len(units)), len(batch))
            batch[:] = np.tensordot(drawn, sums, 1) / np.tensordot(drawn, counts, 1)
        overall = np.nanmean(means, axis=1)

    def ends(draws: np.ndarray, scored: np.ndarray) -> dict[str, list[float] | None]:
        return {
            score: np.nanpercentile(column, [2.5, 97.5]).tolist() if np.count_nonzero(have) > 1 else None
            for score, column, have in zip(SCORES, draws.T, scored.T, strict=True)
        }

    return {
        "mean": ends(overall, counts.sum(axis=1)),
        "classes": {name: ends(means[:, index], counts[:, index]) for name, index in classes.items()},
    }
