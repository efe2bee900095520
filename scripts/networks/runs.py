"""The runs of one network on one dataset. Those that are finished are taken as they are."""

import gc
from pathlib import Path
from typing import Any, NamedTuple

from monai_convformer import crossval, evaluate, train
from monai_convformer.commands.crossval.folds import EVALUATION, CrossValidation
from monai_convformer.networks import VARIANTS
from monai_convformer.options import CrossvalOptions
from monai_convformer.reports.evaluation import Evaluation
from monai_convformer.trained.locations import stock_config
from monai_convformer.trained.record import is_finished, read_record
from monai_convformer.utils.storage import write_json
from monai_convformer.utils.validation import checked

NETWORKS = (*VARIANTS, "dynunet", "segresnet", "swinunetr")


class Result(NamedTuple):
    scores: Evaluation
    steps: float  # of a run


def on_test_split(network: str, folder: Path, options: dict[str, Any]) -> Result:
    _train(network, {"output_dir": folder, "resume": True, **_variant(network), **options})
    shared = {name: options[name] for name in ("dataset_dir", "device", "cache_dir") if name in options}
    evaluate(folder, output_dir=folder / EVALUATION, **shared)
    return Result(Evaluation.read(folder / EVALUATION), read_record(folder).progress.iterations)


def over_folds(network: str, folder: Path, options: dict[str, Any]) -> Result:
    """`crossval` plans the folds and scores them. It cannot put another network in them, so they are trained here."""
    options = {"output_dir": folder, **_variant(network), **options}
    folds = CrossValidation(checked(CrossvalOptions, options, "--"))
    write_json(task_file := folder / "configs/task.json", folds.setup.task.model_dump(mode="json"))
    for number in folds.runs:
        _train(network, folds.train_options(number, task_file) | {"device": folds.options.device})
    task_file.unlink()
    crossval(**options)
    steps = [read_record(run).progress.iterations for run in folds.runs.values()]
    return Result(Evaluation.read(folder / EVALUATION), sum(steps) / len(steps))


def _variant(network: str) -> dict[str, str]:
    """Naming one keeps the planner from adding a pretrained encoder."""
    return {"variant": network if network in VARIANTS else "full"}


def _train(network: str, options: dict[str, Any]) -> None:
    if not is_finished(options["output_dir"]):
        train(**options, **({} if network in VARIANTS else stock_config(network)))
        gc.collect()
