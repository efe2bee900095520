"""The cases whose labels the out-of-fold predictions contradict, as a CSV and a section of the report."""

import logging
from collections.abc import Mapping
from itertools import compress
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events

from monai_convformer.data.outputs import OutputFolder
from monai_convformer.metrics.contradiction import Contradiction, contradiction
from monai_convformer.reports.evaluation import Evaluation
from monai_convformer.reports.page import ranking
from monai_convformer.reports.sections import Figure, Section
from monai_convformer.reports.tables import Table, number, write_csv

logger = logging.getLogger(__name__)

LABEL_ERRORS = "label_errors.csv"
COLUMNS = ("case", "contradiction", "labelled", "predicted", "dice", "fold")
MOST_LISTED, MOST_PICTURES = 10, 6


class Suspects:
    """Attached to each fold's evaluator, it measures every case on the grid that the network works on."""

    def __init__(self) -> None:
        self.found: dict[str, Contradiction] = {}
        self.names: list[str] = []

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: self._measure(*engine.state.output))

    def section(self, scores: Evaluation) -> Section:
        listed = [row for row in self._rows(scores) if row["contradiction"]][:MOST_LISTED]
        if not listed:
            return Section("Likely label errors", "No confident prediction contradicts a label.")
        text = (
            "The cases in which confident predictions contradict the label most, from 0 to 1. Check these labels "
            f"first, though a hard case can rank here too. {LABEL_ERRORS} ranks all cases."
        )
        cells = [
            [row["case"], row["labelled"], row["predicted"], number(row["contradiction"]), number(row["dice"])]
            for row in listed
        ]
        table = Table("", ["Case", "Labelled as", "Predicted as", "Contradiction", "Dice"], cells, 3)
        figures = [
            Figure(row["case"], picture, "The label above, and the prediction below")
            for row in listed[:MOST_PICTURES]
            if (picture := scores.picture(row["case"]))
        ]
        return Section("Likely label errors", text, table, figures=[figures])

    def write(self, folder: Path, scores: Evaluation, folds: Mapping[str, int]) -> None:
        with OutputFolder(folder).writing(LABEL_ERRORS) as partial:
            write_csv(partial, COLUMNS, (row | {"fold": folds[row["case"]]} for row in self._rows(scores)))
        logger.info(f"{folder / LABEL_ERRORS} ranks the cases by how likely their labels are wrong.")

    def _measure(self, case: dict[str, Any]) -> None:
        if "error" not in case:
            space, truth = case["label_space"], case["truth"]
            label = case["grid"].classes_to_working(truth.classes[None])[0].numpy()
            probabilities, drawn = space.activate(case["logits"]).cpu().numpy(), compress(space.regions, truth.known)
            self.names, self.found[case["name"]] = space.names, contradiction(probabilities, label, drawn)

    def _rows(self, scores: Evaluation) -> list[dict[str, Any]]:
        """From the most contradicted."""
        dice = ranking(scores.rows)
        return [
            {"case": case, "contradiction": round(found.strength, 4), "dice": dice.get(case)}
            | {key: self.names[getattr(found, key)] if found.strength else "" for key in ("labelled", "predicted")}
            for case, found in sorted(self.found.items(), key=lambda item: (-item[1].strength, item[0]))
        ]
