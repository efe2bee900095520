"""Evaluation: which cases count, their scores, `metrics.json` and `cases.csv`."""

import csv
import logging
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events

from ..data.outputs import OutputFolder
from ..data.planning import label_conflicts
from ..data.survey import survey
from ..distributed import from_all_ranks, from_first_rank
from ..errors import UserError, refuse
from ..metrics import score_case, summarise
from ..storage import to_json
from .model import TrainedModel
from .options import PredictOptions
from .study import as_data, list_dataset

logger = logging.getLogger(__name__)

METRICS, CASES = "metrics.json", "cases.csv"
SHOWN = ("dice", "iou", "precision", "recall", "hd95", "surface_distance")


def held_out_cases(options: PredictOptions, model: TrainedModel) -> list[dict[str, Any]]:
    """The labelled test split or, without one, the whole dataset; either way less what the model was trained on."""
    if options.dataset_dir is None and not model.record.phantom:
        raise UserError("Give --dataset_dir: the labelled dataset to score.")

    def choose() -> list[dict[str, Any]]:
        listing = list_dataset(options)
        refuse([*listing.problems, *label_conflicts(model.task.labels, listing)])
        cases = [case for case in listing.cases if case.split == "test"] or listing.cases
        facts, problems = survey(cases, options.cache)
        refuse(problems)
        learned, watched = model.record.learned, set(model.record.split["val"].values())
        unseen = [case for case in cases if facts[case.name].pixels not in learned]
        if not unseen:
            raise UserError(f"{listing.root}: the model was trained on all of these cases, so none can be scored.")
        logger.info(f"Scoring {len(unseen)} cases, and leaving out {len(cases) - len(unseen)} that were trained on.")
        return [as_data(case, "reference") | {"validated": facts[case.name].pixels in watched} for case in unseen]

    return from_first_rank(choose)


class ScoreWriter:
    """Scores each case on its label's own grid. A case that fails stops the scores, since the mean would mislead."""

    def __init__(self, options: PredictOptions, model: TrainedModel) -> None:
        self.task, self.folder = model.task, OutputFolder(options.output_dir or Path("evaluation"))
        for name in (METRICS, CASES):
            self.folder.refuse_foreign(name)
        self.rows: list[dict[str, Any]] = []
        self.problems: list[str] = []

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: self._score(engine.state.output))
        engine.add_event_handler(Events.COMPLETED, self._report)

    def _score(self, case: dict[str, Any]) -> None:
        if "error" in case:
            self.problems.append(case["error"])
            return
        scan, chose_weights = case["scan"], case["validated"] and self.task.keep == "best"
        for row in score_case(case["pred"][0], case["reference"][0], self.task.class_names[1:], scan.spacing):
            self.rows.append({"case": case["name"], **row, "unit": scan.unit, "chose_weights": chose_weights})

    def _report(self) -> None:
        rows = sorted(from_all_ranks(self.rows), key=lambda row: row["case"])
        refuse(from_all_ranks(self.problems))
        from_first_rank(lambda: self._write(rows))

    def _write(self, rows: list[dict[str, Any]]) -> None:
        choosers = len({row["case"] for row in rows if row["chose_weights"]})
        units = " and ".join(sorted({row["unit"] for row in rows}))
        summary = summarise(rows) | {"unit": units, "cases_that_chose_weights": choosers}
        with self.folder.writing(METRICS) as partial:
            partial.write_text(to_json(summary), encoding="utf-8")
        with (
            self.folder.writing(CASES) as partial,
            partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
        ):
            table = csv.DictWriter(file, list(rows[0]))
            table.writeheader()
            table.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
        logger.info(f"{_table(summary)}\nUnit of distances: {units}. All scores are in {self.folder.path / METRICS}.")
        if choosers:
            logger.info(f"{choosers} of these cases chose the weights in validation, so the scores are optimistic.")


def _inert(value: Any) -> Any:
    """A spreadsheet would run a name such as =SUM(A1)."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _table(summary: dict[str, Any]) -> str:
    rows = [*summary["classes"].items(), ("mean", summary["mean"])]
    width = max(len(name) for name, _ in rows)
    lines = [" " * width + "".join(f"  {score:>9}" for score in SHOWN)]
    for name, scores in rows:
        cells = ("-" if scores[score] is None else f"{scores[score]:.4f}" for score in SHOWN)
        lines.append(f"{name:<{width}}" + "".join(f"  {cell:>9}" for cell in cells))
    return "\n".join(lines)
