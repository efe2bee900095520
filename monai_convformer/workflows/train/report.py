"""A run's HTML report: its curves, and how the weights that it kept do on the validation cases."""

import copy
import logging
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from monai_convformer.data.planning import describe
from monai_convformer.metrics import SCORES, intervals, summarise
from monai_convformer.reports.charts import curve
from monai_convformer.reports.overlay import Scene, as_jpeg, comparison
from monai_convformer.reports.page import REPORT, Results, report
from monai_convformer.trained.locations import LOGS, WEIGHTS
from monai_convformer.trained.record import read_record
from monai_convformer.trained.weights import load_weights
from monai_convformer.utils.distributed import rank
from monai_convformer.utils.storage import write_text
from monai_convformer.workflows.infer.evaluator import CaseEvaluator
from monai_convformer.workflows.train.run import Run
from monai_convformer.workflows.train.trainer import BudgetTrainer

logger = logging.getLogger(__name__)

CURVES = {"loss": "Training loss", "val_mean_dice": "Validation Dice", "learning_rate": "Learning rate"}


def read_curves(log_dir: str) -> dict[str, list[tuple[int, float]]]:
    """TensorBoard's scalars as (step, value), over all the sittings of a run, less the steps that a crash undid."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # slow to import

    if not Path(log_dir).is_dir():
        return {}
    events = EventAccumulator(log_dir, size_guidance={"scalars": 0}).Reload()
    return {
        name: sorted({event.step: event.value for event in events.Scalars(name)}.items())
        for name in events.Tags()["scalars"]
    }


class TrainingReport:
    """Writes the report when training ends or is stopped. It follows the saver and `TrainingProgress` as a handler.

    The page shows patients' images, so it lies in `logs/`, which is no part of a bundle that is passed on.
    """

    def __init__(self, run: Run, evaluator: CaseEvaluator) -> None:
        self.run, self.evaluator, self.path = run, evaluator, run.folder / LOGS / REPORT

    def attach(self, trainer: BudgetTrainer) -> None:
        if rank() > 0:
            return
        if not self.run.record.progress.finished:
            # An earlier sitting's report must not pass for the last one's, should the run be killed before that.
            trainer.add_event_handler(Events.STARTED, lambda _: self.path.unlink(missing_ok=True))
            trainer.add_event_handler(Events.TERMINATE | Events.COMPLETED, self._write)
        elif not self.path.is_file():
            trainer.add_event_handler(Events.COMPLETED, self._write)

    def _write(self, trainer: BudgetTrainer) -> None:
        folder, task, record = self.run.folder, self.run.task, read_record(self.run.folder)
        progress, curves = record.progress, read_curves(self.run.log_dir)
        results = self._validate(trainer) if progress.finished else None
        if progress.finished and trainer.signal and results is None:
            return  # for --resume to write in full
        steps, minutes = max((trainer.state.iteration, trainer.seconds / 60), (progress.iterations, progress.minutes))
        notes = [f"The run is not finished. {trainer.stop_reason}"] if trainer.stop_reason else []
        if results and task.keep == "best":
            notes.append("These cases chose the weights, so their scores are optimistic. Evaluate on a test split.")
        cases = ", ".join(f"{len(names)} {side}" for side, names in record.split.items())
        facts = {
            "Cases": f"{cases}{' (generated phantoms)' if record.phantom else ''}; seed {record.seed}",
            **{line.split()[0].capitalize(): line.split(maxsplit=1)[-1] for line in describe(task).split("\n  ")},
            "Trained": f"{steps:,} steps in {minutes:.1f} minutes on {record.device}",
            "Weights": f"the {task.keep}, from step {progress.saved_iteration}" if progress.saved_iteration else "none",
            "Scores": "of the validation cases, on the grid that the network works on" if results else "none",
        }
        charts = {
            CURVES.get(name, name): curve(name, points, progress.saved_iteration if name.startswith("val") else None)
            for name in {**CURVES, **curves}
            if (points := curves.get(name))
        }
        write_text(self.path, report(f"Training of {folder.resolve().name}", facts, notes, results, charts))
        logger.info(f"The report is {self.path}.")

    def _validate(self, trainer: BudgetTrainer) -> Results | None:
        """Distances are left to evaluation, as the working grid does not always have a spacing."""
        task, evaluator = self.run.task, self.evaluator
        predictor = copy.copy(evaluator.predictor)
        predictor.network = copy.deepcopy(predictor.network)
        load_weights(predictor.network, self.run.folder / WEIGHTS)
        rows, pictures, space = [], {}, predictor.space
        dataset: Any = evaluator.data_loader.dataset  # type: ignore[union-attr]
        for index, item in enumerate(dataset.data):
            if trainer.signal:
                return None
            sample, case = dataset[index], item.get("name", f"case {index + 1}")
            maps = [np.array(sample["label"][0]), predictor.finish(*predictor.with_logits([sample]))["mask"]]
            for name, tally in space.counts(maps[1], maps[0], sample["known"]).items():
                scores = dict.fromkeys(SCORES) | ({} if tally.status == "absent" else tally.scores())
                rows.append({"case": case, "class": name, "status": tally.status, **scores})
            pictures[case] = as_jpeg(
                comparison(Scene.working(np.asarray(sample["image"]), [*map(space.labelled, maps)], task))
            )
        patients = {case.name: case.group for case in self.run.split.val}
        return Results(rows, summarise(rows) | {"intervals": intervals(rows, patients)}, pictures) if rows else None
