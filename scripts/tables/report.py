"""Scores over seeds, printed beside the paper's."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from scipy.stats import ttest_ind_from_stats

from monai_convformer.reports.comparison import Comparison
from monai_convformer.reports.evaluation import Evaluation, picture_name
from monai_convformer.reports.tables import p_text
from scripts.markdown import print_header, print_row
from scripts.tables.paper import ABLATION, RESULTS, RUNS, Figure

Seeds = Sequence[Mapping[str, Any]]  # each seed's metrics.json


class Sample(NamedTuple):
    mean: float
    deviation: float  # with n - 1
    runs: int

    def __str__(self) -> str:
        return _number(self.mean) + (f" ± {self.deviation:.3f}" if self.runs > 1 else "")


def sample(seeds: Seeds, figure: Figure) -> Sample:
    """Our counterpart of `figure`. A structure that is in none of a seed's cases has no score, and so no mean."""
    values = [(seed["classes"][figure.structure] if figure.structure else seed["mean"])[figure.score] for seed in seeds]
    if None in values:
        return Sample(math.nan, math.nan, 0)
    return Sample(fmean(values), stdev(values) if len(values) > 1 else math.nan, len(values))


def p_value(one: Sample, other: Sample) -> str:
    """Welch's two-sided t-test. Against a figure without a deviation, that is the one-sample test."""
    if min(one.runs, other.runs) < 2 or one.deviation == other.deviation == 0:
        return "-"
    return p_text(ttest_ind_from_stats(*one, *other, equal_var=False).pvalue)


def over_patients(variants: Mapping[str, Sequence[Evaluation]], scores: Sequence[str] = ("f1",)) -> Comparison:
    """Each variant's `scores` against `full`'s, paired by seed and case. A patient counts once, however many seeds."""

    def joined(seeds: Sequence[Evaluation]) -> Evaluation:
        rows: list[dict[str, Any]] = []
        pictures: dict[str, bytes] = {}
        for seed, one in enumerate(seeds):
            patients = one.patients
            names = {case: f"seed{seed}/{case}" for case in patients}
            rows += [{**row, "case": names[row["case"]], "patient": patients[row["case"]]} for row in one.rows]
            pictures |= {picture_name(name): picture for case, name in names.items() if (picture := one.picture(case))}
        return Evaluation(rows, seeds[0].method, pictures)

    return Comparison({name: joined(variants[name]) for name in dict.fromkeys(["full", *variants])}, scores)


def print_results(table: int, seeds: Seeds) -> None:
    print_header(["", *next(iter(RESULTS[table].values()))])
    for name, columns in RESULTS[table].items():
        pairs = [(sample(seeds, each), Sample(each.mean, each.deviation, RUNS)) for each in columns.values()]
        print_row([f"{name}, ours", *(str(ours) for ours, _ in pairs)])
        print_row(["Paper", *(str(paper) if paper.deviation else _number(paper.mean) for _, paper in pairs)])
        print_row(["p", *(p_value(*pair) for pair in pairs)])
    if table == 2:
        test = f"a one-sample t-test of our seeds against the paper's figure. Our Hausdorff is in {seeds[0]['unit']}"
    else:
        test = f"Welch's t-test of our seeds against the paper's mean and deviation over {RUNS} runs"
    print(f"\nEach p is two-sided, from {test}. The test means something only on the paper's own data.")


def print_ablation(variants: Mapping[str, Seeds], costs: Mapping[str, tuple[int, float]]) -> None:
    columns = RESULTS[1]["ConvFormer"]
    full = sample(variants["full"], columns["F1"])
    ours = ["Variant", "Parameters", "Seconds per step", *columns, "F1 - `full`", "p"]
    print_header([*ours, f"Paper: {', '.join(columns)}", "Paper: F1 - `full`"])
    for name, paper in ABLATION.items():
        (parameters, seconds), f1 = costs[name], sample(variants[name], columns["F1"])
        scores = [str(sample(variants[name], figure)) for figure in columns.values()]
        gaps = [f"{f1.mean - full.mean:+.3f}", p_value(f1, full), f"{paper[-1] - ABLATION['full'][-1]:+.3f}"]
        gap, p, paper_gap = [""] * 3 if name == "full" else gaps
        cost = [f"{parameters / 1e6:.2f}M", f"{seconds:.3f}"]
        print_row([f"`{name}`", *cost, *scores, gap, p, ", ".join(map(_number, paper)), paper_gap])
    print(
        "\nEach p is two-sided, from Welch's t-test of the variant's F1 against `full`'s over our seeds, with no "
        "correction for making five tests. The paper reports p < 0.05 for `no_epe` and `no_residuals`."
    )


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"
