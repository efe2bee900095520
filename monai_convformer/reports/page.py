"""The HTML report: one file, without scripts or links, in which the template keeps users' names text."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from monai_convformer import __version__
from monai_convformer.reports.charts import Strip, strips
from monai_convformer.reports.overlay import css_colour
from monai_convformer.reports.sections import TITLES, Section, lesions_section, volumes_section
from monai_convformer.reports.tables import number

REPORT = "report.html"
HEADINGS = {
    key: TITLES[key] for key in ("dice", "iou", "precision", "recall", "surface_dice", "hd95", "surface_distance")
}


@dataclass(frozen=True)
class Results:
    """The rows of `score_case`, their summary with its `intervals`, and the `examples` as JPEG by case."""

    rows: Sequence[Mapping[str, Any]]
    summary: Mapping[str, Any]
    pictures: Mapping[str, bytes]


def ranking(rows: Iterable[Mapping[str, Any]], score: str = "dice") -> dict[str, float]:
    """Each case's score over the classes that have one, from the lowest to the highest."""
    scores = defaultdict(list)
    for row in rows:
        if row[score] is not None:
            scores[row["case"]].append(row[score])
    return dict(sorted(((case, fmean(own)) for case, own in scores.items()), key=lambda item: item[::-1]))


def examples(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """The best, the median and the worst case, as far as they are different cases."""
    cases = list(ranking(rows))
    if len(cases) < 3:
        return dict(zip(("Best", "Worst") if len(cases) == 2 else ("Only",), cases[::-1], strict=False))
    return {"Best": cases[-1], "Median": cases[(len(cases) - 1) // 2], "Worst": cases[0]}


def report(
    title: str,
    facts: Mapping[str, str],
    notes: Sequence[str] = (),
    results: Results | None = None,
    curves: Mapping[str, str] | None = None,
    sections: Sequence[Section] = (),
) -> str:
    """The page. `curves` holds charts by their headings, and `sections` follow the results."""
    from jinja2 import Environment, StrictUndefined  # slow to import, and predictions do not need it

    templates = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    templates.globals |= {"number": number, "base64": lambda content: b64encode(content).decode()}
    template = templates.from_string(Path(__file__).with_name(REPORT).read_text(encoding="utf-8"))
    scores: dict[str, Any] = _shown(results) if results else {"summary": None}
    if results and results.summary["mean"]["volume_error"] is not None:
        volumes = volumes_section(results.rows, results.summary, scores["colours"])
        sections = [lesions_section(results.summary), volumes, *sections]
    page = {"title": title, "facts": facts, "notes": notes, "curves": curves, "sections": sections}
    return template.render(version=__version__, **page, **scores)


def _shown(results: Results) -> dict[str, Any]:
    summary, dice = results.summary, ranking(results.rows)
    colours = {name: css_colour(index) for index, name in enumerate(summary["classes"], 1)}
    by_class: dict[str, dict[str, float]] = {name: {} for name in colours}
    for row in results.rows:
        if row["dice"] is not None:
            by_class[row["class"]][row["case"]] = row["dice"]
    intervals = summary["intervals"]["classes"]
    rows = [
        Strip(name, colours[name], by_class[name], scores["dice"], intervals[name]["dice"])
        for name, scores in summary["classes"].items()
    ]
    return {
        "summary": summary,
        "headings": {score: text for score, text in HEADINGS.items() if summary["mean"][score] is not None},
        "colours": colours,
        "strips": strips("Dice of each case", rows),
        "ranking": dice,
        "examples": [
            (label, case, results.pictures[case])
            for label, case in examples(results.rows).items()
            if case in results.pictures
        ],
    }
