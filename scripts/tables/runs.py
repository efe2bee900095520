"""The runs behind a table: each is trained and scored once, through the bundle."""

import gc
from functools import partial
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser, run

from monai_convformer.data.task import read_task
from monai_convformer.reports.evaluation import METRICS
from monai_convformer.trained.locations import OWN_BUNDLE, RECORD, TASK, WEIGHTS
from monai_convformer.trained.record import is_finished, read_record
from monai_convformer.trained.upgrade import RECIPE
from monai_convformer.training import DeepDiceCELoss, TrainingStep, make_optimizer
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.process import keep_freed_memory
from monai_convformer.utils.storage import files_digest, read_json
from monai_convformer.workflows import build_network, train_options
from monai_convformer.workflows.dataset import study, typed_choices
from monai_convformer.workflows.train.run import _data_fields
from scripts.timing import measure

TRAIN, EVALUATE = (OWN_BUNDLE / "configs" / name for name in ("train.json", "evaluate.json"))


class Trial:
    """One variant and seed. `settings` are options of training. Making one writes nothing under `root`."""

    def __init__(self, root: Path, variant: str, seed: int, settings: dict[str, Any]) -> None:
        self.folder, self.scores_folder = root / variant / f"seed{seed}", root / variant / f"seed{seed}-scores"
        self.typed: dict[str, Any] = settings | {"variant": variant, "seed": seed}
        self.options = train_options(**self.typed)
        self.plan = study(self.options, seed, typed_choices(self.options))
        self.iterations = self.options.iterations or self.plan.task.iterations
        if self._started and (changed := self._differences()):
            raise UserError(
                f"{self.folder} was made with other settings ({', '.join(changed)}). "
                "Repeat its options, or use a new --output_dir."
            )

    def scores(self) -> dict[str, Any]:
        """The run's metrics.json, after whatever training and scoring is still to do."""
        if not is_finished(self.folder):
            run(config_file=str(TRAIN), output_dir=self.folder, resume=True, **self.typed)
            torch.compiler.reset()  # or its limit on recompiling would be reached after a few runs
            gc.collect()
        metrics = self.scores_folder / METRICS
        if not (metrics.is_file() and read_json(metrics).get("weights") == [files_digest([self.folder / WEIGHTS])]):
            shared = {name: self.typed[name] for name in ("dataset_dir", "device", "cache_dir")}
            # The paper does not filter components.
            run(
                config_file=str(EVALUATE),
                model=self.folder,
                output_dir=self.scores_folder,
                keep_largest=False,
                **shared,
            )
        return read_json(metrics)

    def cost(self) -> tuple[int, float]:
        """Parameters, and seconds per step. Timed anew: the run's own clock counts validation and other jobs."""
        task, device = self.plan.task, self.options.device
        keep_freed_memory()
        network = build_network(read_record(self.folder).network_def).to(device)
        optimizer = make_optimizer(network, task.optimizer, task.learning_rate, task.weight_decay)
        step = TrainingStep(network, DeepDiceCELoss(task.batch_dice), optimizer)
        image = torch.randn(task.batch_size, task.channels, *task.patch, device=device)
        label = torch.randint(task.num_classes, image[:, :1].shape, device=device)
        seconds = measure(partial(step, image, label), str(device), seconds=0, runs=7).seconds
        return sum(parameter.numel() for parameter in network.parameters()), seconds

    @property
    def _started(self) -> bool:
        return (self.folder / RECORD).is_file()

    def _differences(self) -> list[str]:
        """Between the run that is there and the one that would be started now."""
        record = read_record(self.folder)
        plain: dict[str, Any] = {"fold": None, "ranks": 1, "learned_before": []}
        wanted = {"seed": self.options.seed, "iterations": self.iterations, **plain, **_data_fields(self.plan)}
        task, then, now = read_task(self.folder / TASK), ConfigParser(record.config), ConfigParser(read_json(TRAIN))
        return [
            *(name for name, value in wanted.items() if getattr(record, name) != value),
            *(f"the task's {key}" for key, value in self.plan.task if getattr(task, key) != value),
            *(name for name in RECIPE if then.get(name) != now.get(name)),
        ]
