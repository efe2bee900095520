"""Means over cases and classes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from monai_convformer.metrics.case import SCORES, STATUSES


def summarise(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Averages the rows of `score_case`, each with an added `case`: over cases for a class, then over classes.

    Returns:
        `mean`, the scores; `classes`, each class's scores and its number of cases with each status; and `cases`.
        Absent classes are counted but not averaged, and a score with nothing to average is None.
    """
    by_class = defaultdict(list)
    cases = set()
    for row in rows:
        by_class[row["class"]].append(row)
        cases.add(row["case"])
    classes = {
        name: _means(group) | {status: sum(row["status"] == status for row in group) for status in STATUSES}
        for name, group in by_class.items()
    }
    return {"mean": _means(list(classes.values())), "classes": classes, "cases": len(cases)}


def _means(rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    columns = {score: [row[score] for row in rows if row[score] is not None] for score in SCORES}
    return {score: fmean(values) if values else None for score, values in columns.items()}
