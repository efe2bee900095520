"""Scoring a round against the models that it would replace, and keeping its status for MONAI Label's clients."""

import copy
import math
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from monai_convformer.trained.locations import WEIGHTS
from monai_convformer.trained.weights import load_weights
from monai_convformer.utils.distributed import rank
from monai_convformer.utils.storage import write_json
from monai_convformer.workflows.infer.evaluator import CaseEvaluator
from monai_convformer.workflows.train.round_status import STATUS
from monai_convformer.workflows.train.trainer import BudgetTrainer
from monai_convformer.workflows.train.verdict import Verdict, case_dice, confusion, verdict


class Judge:
    """A handler of the round in `folder`, whose `rivals` are weights. It works on the first rank alone."""

    def __init__(self, folder: Path, epochs: int, rivals: Sequence[Path], evaluator: CaseEvaluator) -> None:
        self.folder, self.epochs, self.rivals, self.evaluator = folder, epochs, rivals, evaluator
        self.status: dict[str, Any] = {"round": int(folder.name), "epoch": 0, "total_epochs": epochs}

    def attach(self, trainer: BudgetTrainer) -> None:
        if rank() == 0:
            trainer.add_event_handler(Events.STARTED, self._started)
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._validated)

    def decide(self, own_dice: float | None) -> Verdict:
        new = self._tables(self.folder / WEIGHTS)
        return verdict(self.earlier, new, self.evaluator.predictor.space.names, own_dice)

    def conclude(self, outcome: Verdict, decision: str) -> None:
        self._note(
            total_time=str(timedelta(seconds=round(time.monotonic() - self.began))),
            best_metric=outcome.after if outcome.is_served else outcome.before,
            dice_before=outcome.before,
            dice_after=outcome.after,
            served=outcome.is_served,
            decision=decision,
        )

    def _started(self) -> None:
        self.began, self.earlier = time.monotonic(), np.stack([*map(self._tables, self.rivals)])
        before = float(case_dice(self.earlier).mean(axis=1).max()) if self.earlier.size else None
        self._note(best_metric=before, dice_before=before)

    def _validated(self, trainer: BudgetTrainer) -> None:
        validation = self.evaluator.state
        dice = validation.metrics.get(validation.key_metric_name, math.nan)
        self._note(epoch=round(trainer.progress * self.epochs), best_metric=None if math.isnan(dice) else dice)

    def _note(self, **news: Any) -> None:
        self.status |= news
        write_json(self.folder / STATUS, self.status)

    def _tables(self, weights: Path) -> np.ndarray:
        predictor = copy.copy(self.evaluator.predictor)
        predictor.network = copy.deepcopy(predictor.network)
        load_weights(predictor.network, weights)
        cases: Any = self.evaluator.data_loader.dataset  # type: ignore[union-attr]
        tables = []
        for case in map(cases.__getitem__, range(len(cases))):
            mask = predictor.finish(*predictor.with_logits([case]))["mask"]
            tables.append(confusion(case["label"].numpy()[0], mask, len(predictor.space)))
        return np.array(tables)
