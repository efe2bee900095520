"""The overrides that turn train.json into a round of fine-tuning on the cases that MONAI Label hands over."""

from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from monai.bundle import ConfigParser

VALIDATIONS = 10  # at most so many in a round, however many epochs it has


def round_overrides(parser: ConfigParser) -> dict[str, Any]:
    handlers, val, epochs = map(parser.get, ("train#handlers", "validate#dataset#data", "train#trainer#max_epochs"))
    # MONAI Label's loader would pass over weights that do not fit. The round loads the same file strictly.
    loaders = [one for one in handlers if isinstance(one, dict) and one.get("_target_") == "CheckpointLoader"]
    return {
        "this_run": parser["this_run"]
        | {
            "_target_": "monai_convformer.workflows.Round",
            "bundle_root": "@bundle_root",
            "train": _cases(parser["train#dataset#data"]),
            "val": _cases(val if isinstance(val, list) else []),
            "epochs": epochs,
            "weights": _path(loaders[0]["load_path"]) if loaders else None,
        },
        "average": "$@this_run.average(@network)",
        "judge": "$@this_run.judge(@validate#evaluator)",
        "plan": "$@this_run.plan",
        "train#dataset#data": "$@this_run.train_data",
        "validate#dataset#data": "$@this_run.val_data",
        "train#handlers": [*(one for one in handlers if one not in loaders), "@judge"],
        "train#trainer#max_epochs": min(epochs, VALIDATIONS) if isinstance(epochs, int) else epochs,
        "run": [*parser["run"], "$@this_run.publish(@judge)"],
    }


def _cases(items: list[dict[str, Any]]) -> list[dict[str, Path]]:
    return [{key: _path(item[key]) for key in ("image", "label")} for item in items]


def _path(given: str | Path) -> Path:
    """MONAI has by now put `::` for each `#` in a text. It leaves a file URI alone, and from here on a `Path`."""
    text = str(given)
    if text.startswith("file:"):
        return Path(url2pathname(urlparse(text)._replace(scheme="").geturl()))
    return Path(text if Path(text).exists() else text.replace("::", "#")).absolute()
