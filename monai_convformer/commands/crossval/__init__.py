"""`convformer crossval`: trains each fold, and scores each case with the fold that never saw it."""

import logging
from pathlib import Path
from typing import Any

from filelock import FileLock

from monai_convformer.commands.crossval.folds import CrossValidation
from monai_convformer.commands.crossval.scoring import score_folds
from monai_convformer.commands.crossval.training import devices_for, train_folds
from monai_convformer.options import CrossvalOptions
from monai_convformer.utils.validation import checked
from monai_convformer.workflows.calling import as_call

logger = logging.getLogger(__name__)

SCORING_LOCK = ".scoring.lock"


def crossval(**typed: Any) -> Path:
    """Train the folds that are not finished and, once all are, score them. Returns `output_dir`."""
    options = checked(CrossvalOptions, {name: value for name, value in typed.items() if value is not None}, "--")
    with as_call():
        folds = CrossValidation(options)
        due = [number for number in folds.unfinished() if options.fold in (None, number)]
        train_folds(folds, due, devices_for(options.device, typed.get("device")))
        if left := folds.unfinished():
            logger.info(f"The scores follow once these folds are trained too: {', '.join(map(str, left))}.")
        else:
            with FileLock(folds.folder / SCORING_LOCK):  # jobs of one fold each tend to finish together
                score_folds(folds)
            logger.info(f"As --model, {folds.folder} is the ensemble of its {len(folds.runs)} folds.")
    return folds.folder
