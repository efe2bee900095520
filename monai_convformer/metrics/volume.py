"""Scores that compare the sizes of two masks, wherever they lie."""

from collections.abc import Iterable, Mapping
from statistics import fmean, stdev
from typing import Any

VOLUME_SCORES = ("volume_error", "relative_volume_error")


def volume_scores(predicted: float, reference: float) -> dict[str, float | None]:
    error = abs(predicted - reference)
    return {"volume_error": error, "relative_volume_error": error / reference if reference else None}


def agreement(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Bland and Altman's bias, the mean of predicted less reference volume, and their 95% limits of agreement."""
    gaps = [row["predicted_volume"] - row["reference_volume"] for row in rows if row["volume_error"] is not None]
    bias = fmean(gaps) if gaps else None
    limits = [fmean(gaps) + side * stdev(gaps) for side in (-1.96, 1.96)] if len(gaps) > 1 else None
    return {"volume_bias": bias, "volume_limits": limits}
