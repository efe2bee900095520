"""Means over cases and classes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from monai_convformer.metrics.case import SCORES, STATUSES
from monai_convformer.metrics.lesions import lesions_by_size
from monai_convformer.metrics.volume import agreement


def summarise(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Averages the rows of `score_case`, each with an added `case`: over cases for a class, then over classes.

    Returns:
        `mean`, the scores; `cases`, their number; and `classes`, with each one's scores, number of cases of each
        status, agreement of volumes, and `lesions` by size. Absent and unknown classes are counted but not averaged,
        and a score with nothing to average is None.
    """
    by_class = defaultdict(list)
    cases = set()
    for row in rows:
        by_class[row["class"]].append(row)
        cases.add(row["case"])
    classes = {
        name: {
            **_means(group),
            **{status: sum(row["status"] == status for row in group) for status in STATUSES},
            **agreement(group),
            "lesions": lesions_by_size(group),
        }
        for name, group in by_class.items()
    }
    return {"mean": _means(list(classes.values())), "classes": classes, "cases": len(cases)}


def _means(rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    columns = {score: [row[score] for row in rows if row[score] is not None] for score in SCORES}
    return {score: fmean(values) if values else None for score, values in columns.items()}
