"""Evaluations of the same cases side by side: their paired differences as tables, plots and a report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from monai_convformer.metrics import SCORES, differences
from monai_convformer.metrics.case import ERRORS
from monai_convformer.metrics.paired import Difference, paired_gaps
from monai_convformer.reports.charts import Strip, strips
from monai_convformer.reports.evaluation import METRICS, Evaluation
from monai_convformer.reports.folder import as_bytes, write_results
from monai_convformer.reports.overlay import css_colour
from monai_convformer.reports.page import REPORT, ranking, report
from monai_convformer.reports.sections import TITLES, Figure, Section
from monai_convformer.reports.tables import Table, number, p_text
from monai_convformer.utils.errors import UserError, did_you_mean
from monai_convformer.utils.storage import to_json

RESULTS, MARKDOWN, LATEX, PLOT = "comparison.json", "table.md", "table.tex", "differences.svg"
USUAL_SCORES = ("dice", "surface_dice", "hd95")
MOST_CASES = 4  # shown side by side


class Comparison:
    """Each of the named `evaluations` against the first, in `scores` or else those of `USUAL_SCORES` that all have."""

    def __init__(self, evaluations: Mapping[str, Evaluation], scores: Sequence[str] | None = None) -> None:
        self.evaluations = evaluations
        (self.name, self.baseline), *self.others = evaluations.items()
        for name, other in self.others:
            self._refuse_unlike(name, other)
        obstacles = {score: self._obstacle(score) for score in scores or USUAL_SCORES}
        self.scores = [score for score, obstacle in obstacles.items() if not obstacle]
        self.notes = [f"{score} cannot be compared: {obstacle}" for score, obstacle in obstacles.items() if obstacle]
        if self.notes and (scores or not self.scores):
            raise UserError("\n".join(self.notes))
        for name, one in evaluations.items():
            if any(row["chose_weights"] for row in one.rows):
                self.notes.append(f"Some of these cases chose the weights of {name}, so its scores are optimistic.")
        if not any(row["patient"] for one in evaluations.values() for row in one.rows):
            self.notes.append("No evaluation names its patients, so each case counts as one.")
        self.patients = min((one.patients for one in evaluations.values()), key=lambda own: len({*own.values()}))
        self.found = differences({name: one.rows for name, one in evaluations.items()}, self.patients, self.scores)
        self.tests = sum(each.p is not None for each in self.found)

    def table(self, score: str) -> Table:
        cases, patients = len(self.patients), len({*self.patients.values()})
        caption = (
            f"{self._title(score)}: means over {cases} cases of {patients} patients, "
            f"and the difference from {self.name} with its 95% bootstrap interval over patients. "
            f"{'Lower' if score in ERRORS else 'Higher'} is better. Each p is from a two-sided Wilcoxon signed-rank "
            f"test over patients, adjusted for {self.tests} test{'s' * (self.tests != 1)} by Holm's method."
        )
        several, rows = len(self.others) > 1, []
        for each in self._of(score):
            interval = " to ".join(number(end, "+") for end in each.interval or ()) or number(None)
            figures = number(each.baseline), number(each.mean), number(each.difference, "+"), interval
            rows.append([each.structure or "Mean", *[each.method] * several, *figures, p_text(each.adjusted_p)])
        columns = ["Method", f"Baseline ({self.name})", "Method's score"] if several else [*self.evaluations]
        return Table(caption, ["Class", *columns, "Difference", "95% interval", "p"], rows, 1 + several)

    def markdown(self) -> str:
        return "\n".join(self.table(score).markdown() for score in self.scores)

    def write(self, folder: Path) -> None:
        if (folder / METRICS).exists():
            raise UserError(f"--output_dir: {folder} holds an evaluation. Give the comparison a folder of its own.")
        tables, plots = [*map(self.table, self.scores)], [*map(self._plot, self.scores)]
        explained = "A dot is one case's difference, and the cross marks the difference of the means with its interval."
        sections = [
            Section(TITLES[score], f"{table.caption} {explained}", table, plot)
            for score, table, plot in zip(self.scores, tables, plots, strict=True)
        ]
        results = {"baseline": self.name, "cases": len(self.patients), "tests": self.tests, "notes": self.notes}
        facts = {"Baseline": self.name, "Tables": f"{MARKDOWN} and {LATEX}; {RESULTS} also has the unadjusted p"}
        title = f"{', '.join(name for name, _ in self.others)} against {self.name}"
        files = {
            RESULTS: to_json(results | {"differences": [*map(asdict, self.found)]}),
            MARKDOWN: self.markdown(),
            LATEX: "\n".join([r"% Needs \usepackage{booktabs}", *(table.latex() for table in tables)]),
            PLOT: plots[0],
            REPORT: report(title, facts, self.notes, sections=[sections[0], self._most_different(), *sections[1:]]),
        }
        write_results(folder, {name: as_bytes(text) for name, text in files.items()}, [RESULTS])

    def _refuse_unlike(self, name: str, other: Evaluation) -> None:
        base, both = self.baseline, f"{self.name} and {name}"
        for kind, ours, theirs in (("cases", base.patients, other.patients), ("classes", base.classes, other.classes)):
            sides = (self.name, {*ours} - {*theirs}), (name, {*theirs} - {*ours})
            if alone := [f"only {owner} has {_some(names)}" for owner, names in sides if names]:
                raise UserError(
                    f"{both} have different {kind}: {'; '.join(alone)}. Score both on one dataset. "
                    "With --model, `convformer score` takes the cases and classes of that model's evaluation."
                )
        partners = {(row["case"], row["class"]): row for row in other.rows}
        unlike = {
            row["case"]
            for row in base.rows
            if not _same_reference(row, partners.pop((row["case"], row["class"]), None))
        }
        if unlike := unlike | {case for case, _ in partners}:
            raise UserError(f"{both} have different reference labels for {_some(unlike)}. Score both on the same.")

    def _obstacle(self, score: str) -> str | None:
        if score not in SCORES:
            return f"the scores are {', '.join(SCORES)}.{did_you_mean(score, SCORES)}"
        for name, one in self.evaluations.items():
            if all(row[score] is None for row in one.rows):
                return f"{name} has no such scores. Evaluate it again."
            if score == "surface_dice" and one.method.get("tolerance") != self.baseline.method.get("tolerance"):
                return f"{self.name} and {name} were scored with a different --tolerance."
        return None

    def _title(self, score: str) -> str:
        if score == "surface_dice":
            return f"{TITLES[score]} within {self.baseline.method['tolerance']:g} {self.baseline.unit()}"
        units = dict.fromkeys(("hausdorff", "hd95", "surface_distance"), self.baseline.unit())
        units |= {"adb": "voxels", "volume_error": self.baseline.unit("volume_unit")}
        return f"{TITLES[score]} ({units[score]})" if score in units else TITLES[score]

    def _of(self, score: str) -> list[Difference]:
        """Class by class."""
        order = {name: index for index, name in enumerate([*self.baseline.classes, None])}
        return sorted((each for each in self.found if each.score == score), key=lambda each: order[each.structure])

    def _gaps(self, name: str, score: str) -> dict[str | None, dict[str, float]]:
        """Each case's difference, by class. Under None is its mean over the classes."""
        rows = paired_gaps(self.evaluations[name].rows, self.baseline.rows, [score])
        gaps: dict[str | None, dict[str, float]] = {structure: {} for structure in self.baseline.classes}
        for row in rows:
            if row[score] is not None:
                gaps[row["class"]][row["case"]] = row[score]
        return gaps | {None: ranking(rows, score)}

    def _plot(self, score: str) -> str:
        gaps, rows = {name: self._gaps(name, score) for name, _ in self.others}, []
        for each in self._of(score):
            label = (each.structure or "Mean") + f": {each.method}" * (len(gaps) > 1)
            colour = css_colour(3 + [*gaps].index(each.method))
            rows.append(Strip(label, colour, gaps[each.method][each.structure], each.difference, each.interval))
        return strips(f"{self._title(score)}, less that of {self.name}", rows, differences=True)

    def _most_different(self) -> Section:
        score = self.scores[0]
        gaps = {name: self._gaps(name, score)[None] for name, _ in self.others}
        spans = {case: np.ptp([0, *(own.get(case, 0) for own in gaps.values())]) for case in sorted(self.patients)}
        cases = sorted(filter(spans.__getitem__, spans), key=lambda case: -spans[case])[:MOST_CASES]
        own = {name: ranking(one.rows, score) for name, one in self.evaluations.items()}
        rows = [[case, *(number(scores.get(case)) for scores in own.values())] for case in cases]
        figures = [
            [
                Figure(name, picture, f"{case}: {TITLES[score]} {number(own[name].get(case))}")
                for name, one in self.evaluations.items()
                if (picture := one.picture(case))
            ]
            for case in cases
        ]
        text = f"By {TITLES[score]}, averaged over the classes." if cases else "No case's score differs."
        if any(figures):
            text += " Above, the reference. Below, the prediction, with the reference's outline in white."
        if bare := [name for name, one in self.evaluations.items() if not one.pictures]:
            text += f" There are no pictures of {', '.join(bare)}."
        alike = any(figures) and all(one.classes == self.baseline.classes for _, one in self.others)
        legend = {name: css_colour(index) for index, name in enumerate(self.baseline.classes, 1) if alike}
        table = Table("", ["Case", *own], rows) if rows else None
        return Section("The cases that differ most", text, table, figures=[*filter(None, figures)], legend=legend)


def _same_reference(row: Mapping, other: Mapping | None) -> bool:
    """Earlier releases kept only the reference's volume."""
    if other is None or (row["status"] == "unknown") != (other["status"] == "unknown"):
        return False
    identities = {row["reference_id"], other["reference_id"]} - {None}
    return len(identities) < 2 and bool(
        np.isclose(row["reference_volume"] or 0, other["reference_volume"] or 0, atol=0)
    )


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + f" and {len(listed) - 5} more" * (len(listed) > 5)
