"""Running a workflow from Python. MONAI's own runner would replace the process's logging and add to `sys.path`."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from monai.bundle import ConfigParser

from monai_convformer.options import EvaluateOptions, Options, PredictOptions, TrainOptions
from monai_convformer.trained.locations import OWN_BUNDLE, stock_config
from monai_convformer.utils.errors import plain_mistakes
from monai_convformer.utils.validation import checked
from monai_convformer.workflows.config import Config

OPTIONS: dict[str, type[Options]] = {"train": TrainOptions, "evaluate": EvaluateOptions, "inference": PredictOptions}
LEVELS = {"monai_convformer": logging.INFO, "ignite": logging.CRITICAL}  # as in configs/logging.conf


def run_workflow(name: str, given: Mapping[str, Any]) -> Config:
    """Run the stock config `name` with the `given` options and overrides, and return it with all that it built."""
    declared = OPTIONS[name]
    typed = {key: value for key, value in given.items() if key in declared.model_fields and value is not None}
    overrides = {key: value for key, value in given.items() if key not in declared.model_fields}
    options = {key: value for key, value in checked(declared, typed, "--") if key in typed}  # no path is left as text
    config = Config(ConfigParser(stock_config(name) | {"bundle_root": OWN_BUNDLE}))
    config.parser.update(options | overrides)
    with as_call():
        config.prepare()
        config["run"]
    return config


@contextmanager
def as_call() -> Iterator[None]:
    """Show what a command would, raise a mistake as a plain `UserError`, and leave the process as it was.

    Logging that the caller has set up is kept.
    """
    with ExitStack() as undo:
        for name, level in LEVELS.items():
            if not (logger := logging.getLogger(name)).level:
                logger.setLevel(level)
                undo.callback(logger.setLevel, logging.NOTSET)
        if not (logger := logging.getLogger("monai_convformer")).hasHandlers():
            logger.addHandler(console := logging.StreamHandler(sys.stdout))
            undo.callback(logger.removeHandler, console)
        undo.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        with plain_mistakes():
            yield
