"""Evaluation: scoring each case, and saying by what method its mask was made."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from ignite.engine import Engine, Events

from monai_convformer.data.files import Scan, mask_suffix
from monai_convformer.data.files.write import save_mask
from monai_convformer.data.label_space import LabelSpace, Truth
from monai_convformer.data.outputs import OutputFolder
from monai_convformer.data.task import Task
from monai_convformer.options import EvaluateOptions, ScoringOptions
from monai_convformer.reports.evaluation import CASES, MASKS, METRICS, PICTURES, Evaluation, picture_name
from monai_convformer.reports.overlay import Scene, as_jpeg, comparison
from monai_convformer.reports.page import REPORT
from monai_convformer.trained.locations import stock_config
from monai_convformer.trained.model import TrainedModel
from monai_convformer.training.precision import half_type
from monai_convformer.utils.distributed import from_all_ranks, from_first_rank
from monai_convformer.utils.errors import refuse
from monai_convformer.utils.storage import files_digest
from monai_convformer.workflows.config import Config

SHAPE_MASKS = ("plan", "preprocessing", "network_def", "network", "inferer", "others", "postprocessing", "evaluator")
VOLUME_UNITS = {("mm", 3): "mm3", ("mm", 2): "mm2", ("pixel", 3): "voxels", ("pixel", 2): "pixels"}


class Scores:
    """Scores cases on their labels' own grids, and writes the results. Of each case it keeps one small picture."""

    def __init__(self, task: Task, options: ScoringOptions) -> None:
        self.task, self.tolerance, self.folder = task, options.tolerance, OutputFolder(options.output_dir)
        self.space = LabelSpace(task)
        for name in (METRICS, CASES, PICTURES, REPORT):
            self.folder.refuse_foreign(name)
        self.rows: list[dict[str, Any]] = []
        self.pictures: dict[str, bytes] = {}
        self.masks: dict[str, bytes] = {}

    def add(self, case: Mapping[str, Any], scan: Scan, prediction: np.ndarray | Truth, truth: Truth) -> None:
        about = {
            "case": case["name"],
            "unit": scan.unit,
            "volume_unit": VOLUME_UNITS[scan.unit, len(scan.shape)],
            "chose_weights": case.get("validated", False),
            "patient": case.get("patient"),
        }
        self.rows += [about | row for row in self.space.score(prediction, truth, scan.spacing, self.tolerance)]
        maps = [self.space.labelled(one.classes if isinstance(one, Truth) else one) for one in (truth, prediction)]
        scene = Scene.of(scan, maps, self.task.display_window)
        self.pictures[picture_name(case["name"])] = as_jpeg(comparison(scene))

    def add_mask(self, case: str, scan: Scan, prediction: np.ndarray) -> None:
        """Its compressed file waits for the scores, so that the folder never holds masks beside other masks' scores."""
        name = f"{MASKS}/{case}_seg{mask_suffix(scan)}"
        self.folder.refuse_foreign(name)
        with TemporaryDirectory() as scratch:
            path = Path(scratch, f"mask{mask_suffix(scan)}")
            save_mask(path, self.space.stored(prediction), scan)
            self.masks[name] = path.read_bytes()

    def write(self, title: str, facts: Mapping[str, str], method: Mapping[str, Any]) -> None:
        """Every rank calls this. The report states the `facts`, and `metrics.json` the `method`."""
        pictures, masks = (dict(from_all_ranks([*files.items()])) for files in (self.pictures, self.masks))
        evaluation = Evaluation(from_all_ranks(self.rows), {**method, "tolerance": self.tolerance}, pictures, masks)
        from_first_rank(lambda: evaluation.write(self.folder.path, title, facts))


class ScoreWriter:
    """Scores the evaluator's cases. A case that fails stops the scores, since the mean would mislead."""

    def __init__(self, options: EvaluateOptions, model: TrainedModel, config: Config) -> None:
        self.options, self.model, self.scores = options, model, Scores(model.task, options)
        self.overrides = _overrides(config, model)
        self.problems: list[str] = []

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: self._score(*engine.state.output))
        engine.add_event_handler(Events.COMPLETED, self._report)

    def _score(self, case: dict[str, Any]) -> None:
        if "error" in case:
            self.problems.append(case["error"])
            return
        self.scores.add(case, case["scan"], case["mask"], case["truth"])
        if self.options.save_masks:
            self.scores.add_mask(case["name"], case["scan"], case["mask"])

    def _report(self, engine: Any) -> None:
        refuse(from_all_ranks(self.problems))
        options, members, dataset = self.options, self.model.members, dataset_name(self.options.dataset_dir)
        model = " + ".join(member.folder.resolve().name for member in members)
        changes = ["with mirroring"] * options.mirror + ["with every component kept"] * (not options.keep_largest)
        changes += [f"with its own {name}" for name in self.overrides]
        method = {
            "weights": [files_digest([member.weights]) for member in members],
            "mirror": options.mirror,
            "keep_largest": options.keep_largest,
            "amp": options.amp and half_type(engine.network) is not None,
            "overrides": self.overrides,
        }
        facts = {"Model": ", ".join([model, *changes]), "Dataset": dataset}
        self.scores.write(f"Evaluation of {model} on {dataset}", facts, method)


def dataset_name(dataset_dir: Path | None) -> str:
    """Without the folders above it, which a report should not give away."""
    return dataset_dir.resolve().name if dataset_dir else "the heart phantom"


def _overrides(config: Config, model: TrainedModel) -> dict[str, Any]:
    """The entries that shape the masks and are neither the stock config's nor the model's own."""
    given, stock = config.plain(), stock_config("evaluate")
    own = stock | model.record.entries
    return {name: given.get(name) for name in SHAPE_MASKS if given.get(name) not in (stock.get(name), own.get(name))}
