"""The commands as functions. Each takes its command's options as keywords, and raises `UserError` for a mistake.

Each imports its work when it is called, so that importing the package does not import torch.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_convformer.utils.storage import read_json

Place = str | Path
Places = Place | Sequence[Place]


def train(dataset_dir: Place | None = None, output_dir: Place | None = None, **options: Any) -> Path:
    """Train a model, as `convformer train` does. Returns the run's folder, which is a model."""
    from monai_convformer.workflows.calling import run_workflow

    return run_workflow("train", {"dataset_dir": dataset_dir, "output_dir": output_dir, **options})["this_run"].folder


def crossval(dataset_dir: Place | None, output_dir: Place, **options: Any) -> Path:
    """Cross-validate, as `convformer crossval` does. Returns its folder: a model, with the scores in `evaluation`."""
    from monai_convformer.commands.crossval import crossval

    return crossval(dataset_dir=dataset_dir, output_dir=output_dir, **options)


def evaluate(
    model: Places | None = None, dataset_dir: Place | None = None, output_dir: Place | None = None, **options: Any
) -> dict[str, Any]:
    """Score a model on held-out cases, as `convformer evaluate` does. Returns the content of `metrics.json`."""
    from monai_convformer.reports.evaluation import METRICS
    from monai_convformer.workflows.calling import run_workflow

    config = run_workflow("evaluate", {"model": model, "dataset_dir": dataset_dir, "output_dir": output_dir, **options})
    return read_json(config["options"].output_dir / METRICS)


def predict(
    model: Places | None = None, input: Places | None = None, output_dir: Place | None = None, **options: Any
) -> list[dict[str, Any]]:
    """Write a mask for each image, as `convformer predict` does. Returns the content of `results.json`."""
    from monai_convformer.workflows.calling import run_workflow
    from monai_convformer.workflows.infer.masks import RESULTS

    config = run_workflow("inference", {"model": model, "input": input, "output_dir": output_dir, **options})
    return read_json(config["options"].output_dir / RESULTS)


def compare(evaluations: Sequence[Place], output_dir: Place = "comparison", **options: Any) -> dict[str, Any]:
    """Compare evaluations with the first, as `convformer compare` does. Returns the content of `comparison.json`."""
    from monai_convformer.commands.compare import compare
    from monai_convformer.reports.comparison import RESULTS
    from monai_convformer.workflows.calling import as_call

    with as_call():
        compare(evaluations=evaluations, output_dir=output_dir, **options)
    return read_json(Path(output_dir).expanduser() / RESULTS)
