"""train.json plans a new model. Two callers mean the bundle's own: `monai.bundle.load`, and MONAI Label."""

import inspect
from typing import Any

from monai.bundle import ConfigParser, load

from monai_convformer.trained.model import TrainedModel
from monai_convformer.workflows.config import callers, running_workflow

VALIDATIONS = 10  # about so many in a round, however many epochs it has


def adopt() -> None:
    """Point the running config at the model in `bundle_root`, if that is what its caller means."""
    workflow = running_workflow()
    if workflow is None:
        return
    parser = workflow.parser
    loading = next((frame for frame in callers() if frame.f_code is inspect.unwrap(load).__code__), None)
    if not loading and not isinstance(parser.get("train#dataset#data"), list):
        return
    record = TrainedModel(None, parser["bundle_root"]).record
    parser["network_def"] = record.network_def | (loading.f_locals["net_override"] if loading else {})
    if not loading:
        parser.update(_round(parser) | {"preprocessing": record.preprocessing or parser["preprocessing"]})
    parser.parse(reset=True)


def _round(parser: ConfigParser) -> dict[str, Any]:
    """The overrides that train on the cases that were handed over."""
    handlers, val, epochs = map(parser.get, ("train#handlers", "validate#dataset#data", "train#trainer#max_epochs"))
    # MONAI Label's loader would pass over weights that do not fit. The round loads the same file strictly.
    loaders = [one for one in handlers if isinstance(one, dict) and one.get("_target_") == "CheckpointLoader"]
    return {
        "this_run": {
            "_target_": "monai_convformer.workflows.train.rounds.Round",
            "options": "@options",
            "bundle_root": "@bundle_root",
            "train": parser["train#dataset#data"],
            "val": val if isinstance(val, list) else [],
            "epochs": epochs,
            "weights": loaders[0]["load_path"] if loaders else None,
        },
        "plan": "$@this_run.plan",
        "train#dataset#data": "$@this_run.train_data",
        "validate#dataset#data": "$@this_run.val_data",
        "train#handlers": [one for one in handlers if one not in loaders],
        "val_interval": max(1, epochs // VALIDATIONS) if isinstance(epochs, int) else 1,
        "run": [*parser["run"], "$@this_run.publish()"],
    }
