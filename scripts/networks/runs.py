"""The runs of one network on one dataset. Those that are finished are taken as they are."""

import gc
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from monai_convformer import crossval, evaluate, train
from monai_convformer.commands.crossval.folds import EVALUATION
from monai_convformer.networks import VARIANTS
from monai_convformer.options import BASELINES
from monai_convformer.reports.evaluation import Evaluation
from monai_convformer.trained.members import member_folders
from monai_convformer.trained.record import is_finished, read_record

NETWORKS = (*VARIANTS, *BASELINES)


class Result(NamedTuple):
    scores: Evaluation
    steps: float  # of a run


def on_test_split(network: str, folder: Path, options: dict[str, Any]) -> Result:
    if not is_finished(folder):
        train(output_dir=folder, resume=True, **_choice(network), **options)
        gc.collect()
    shared = {name: options[name] for name in ("dataset_dir", "device", "cache_dir") if name in options}
    evaluate(folder, output_dir=folder / EVALUATION, **shared)
    return _result(folder)


def over_folds(network: str, folder: Path, options: dict[str, Any]) -> Result:
    return _result(crossval(output_dir=folder, **_choice(network), **options))


def _choice(network: str) -> dict[str, str]:
    """Naming a variant, even `full`, keeps the planner from adding a pretrained encoder."""
    return {"variant" if network in VARIANTS else "baseline": network}


def _result(folder: Path) -> Result:
    steps = fmean(read_record(run).progress.iterations for run in member_folders(folder))
    return Result(Evaluation.read(folder / EVALUATION), steps)
