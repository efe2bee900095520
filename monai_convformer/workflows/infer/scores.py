"""Evaluation: the cases' scores, `metrics.json`, `cases.csv` and the report."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Engine, Events

from monai_convformer.data.files import Scan
from monai_convformer.data.label_space import LabelSpace
from monai_convformer.data.outputs import OutputFolder
from monai_convformer.data.task import Task
from monai_convformer.metrics import intervals, score_case, summarise
from monai_convformer.options import EvaluateOptions
from monai_convformer.reports.overlay import Scene, as_jpeg, comparison
from monai_convformer.reports.page import HEADINGS, REPORT, Results, examples, report
from monai_convformer.reports.tables import write_csv
from monai_convformer.trained.model import TrainedModel
from monai_convformer.utils.distributed import from_all_ranks, from_first_rank
from monai_convformer.utils.errors import refuse
from monai_convformer.utils.storage import files_digest, to_json

logger = logging.getLogger(__name__)

METRICS, CASES = "metrics.json", "cases.csv"


class Scores:
    """Scores cases on their labels' own grids, and writes the results. Of each case it keeps one small picture."""

    def __init__(self, task: Task, output_dir: Path) -> None:
        self.task, self.folder = task, OutputFolder(output_dir)
        for name in (METRICS, CASES, REPORT):
            self.folder.refuse_foreign(name)
        self.rows: list[dict[str, Any]] = []
        self.patients: list[tuple[str, str | None]] = []
        self.pictures: dict[str, bytes] = {}

    def add(self, case: Mapping[str, Any], scan: Scan, prediction: np.ndarray, reference: np.ndarray) -> None:
        name, chose_weights = case["name"], case.get("validated", False)
        for row in score_case(prediction, reference, LabelSpace(self.task).structures, scan.spacing):
            self.rows.append({"case": name, **row, "unit": scan.unit, "chose_weights": chose_weights})
        self.patients.append((name, case.get("patient")))
        self.pictures[name] = as_jpeg(comparison(Scene.of(scan, [reference, prediction], self.task.window)))

    def write(self, title: str, facts: Mapping[str, str], method: Mapping[str, Any]) -> None:
        """Every rank calls this. The report states the `facts`, and `metrics.json` the `method`."""
        rows = sorted(from_all_ranks(self.rows), key=lambda row: row["case"])
        patients, shown = dict(from_all_ranks(self.patients)), examples(rows).values()
        pictures = dict(from_all_ranks([item for item in self.pictures.items() if item[0] in shown]))

        def write() -> None:
            summary = summarise(rows) | {
                "unit": " and ".join(sorted({row["unit"] for row in rows})),
                "cases_that_chose_weights": len({row["case"] for row in rows if row["chose_weights"]}),
                "intervals": intervals(rows, patients),
                **method,
            }
            self._write(title, facts, Results(rows, summary, pictures))

        from_first_rank(write)

    def _write(self, title: str, facts: Mapping[str, str], results: Results) -> None:
        summary, notes = results.summary, []
        if choosers := summary["cases_that_chose_weights"]:
            notes.append(f"{choosers} of these cases chose the weights in validation, so the scores are optimistic.")
        with self.folder.writing(METRICS) as partial:
            partial.write_text(to_json(summary), encoding="utf-8")
        with self.folder.writing(CASES) as partial:
            write_csv(partial, list(results.rows[0]), results.rows)
        with self.folder.writing(REPORT) as partial:
            partial.write_text(report(title, facts, notes, results), encoding="utf-8", errors="backslashreplace")
        where = f"All scores are in {self.folder.path / METRICS}, and the report is {self.folder.path / REPORT}."
        logger.info("\n".join([_table(summary), f"Unit of distances: {summary['unit']}.", where, *notes]))


class ScoreWriter:
    """Scores the evaluator's cases. A case that fails stops the scores, since the mean would mislead."""

    def __init__(self, options: EvaluateOptions, model: TrainedModel) -> None:
        self.options, self.model, self.scores = options, model, Scores(model.task, options.output_dir)
        self.problems: list[str] = []

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: self._score(*engine.state.output))
        engine.add_event_handler(Events.COMPLETED, self._report)

    def _score(self, case: dict[str, Any]) -> None:
        if "error" in case:
            self.problems.append(case["error"])
        else:
            self.scores.add(case, case["scan"], case["mask"], case["reference"][0])

    def _report(self) -> None:
        refuse(from_all_ranks(self.problems))
        members, dataset = self.model.members, dataset_name(self.options.dataset_dir)
        model = " + ".join(member.folder.resolve().name for member in members)
        facts = {"Model": f"{model}{', with mirroring' * self.options.mirror}", "Dataset": dataset}
        method = {"weights": [files_digest([member.weights]) for member in members], "mirror": self.options.mirror}
        self.scores.write(f"Evaluation of {model} on {dataset}", facts, method)


def dataset_name(dataset_dir: Path | None) -> str:
    """Without the folders above it, which a report should not give away."""
    return dataset_dir.resolve().name if dataset_dir else "the heart phantom"


def _table(summary: Mapping[str, Any]) -> str:
    rows = [*summary["classes"].items(), ("mean", summary["mean"])]
    width = max(len(name) for name, _ in rows)
    lines = [" " * width + "".join(f"  {score:>9}" for score in HEADINGS)]
    for name, scores in rows:
        cells = ("-" if scores[score] is None else f"{scores[score]:.4f}" for score in HEADINGS)
        lines.append(f"{name:<{width}}" + "".join(f"  {cell:>9}" for cell in cells))
    return "\n".join(lines)
