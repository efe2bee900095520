"""nnU-Net's side of the comparison. This runs in nnU-Net's own environment, so it imports nothing of ours."""

import argparse
import json
import math
import os
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

DATASET = 1
MEMORY_TARGETS = (0.25, 0.5, 1, 2, 4, 8)  # in GB, up to nnU-Net's own
EPOCH = 100  # steps; the rate falls once an epoch, so a short schedule needs short ones
TRIAL_STEPS = 3, 12  # to warm up, and to time


def train(root: Path, device: torch.device, minutes: float, least_steps: int, memory: float | None) -> None:
    """The largest plan that takes `least_steps` in the `minutes`, for a whole schedule that fills them."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning

    configuration, processes = _configuration(root), torch.get_num_threads()
    planning.extract_fingerprint_dataset(DATASET, num_processes=processes, check_dataset_integrity=True)
    planning.plan_experiment_dataset(DATASET)
    planning.preprocess_dataset(DATASET, configurations=[configuration], num_processes=[processes])

    if device.type == "cpu":  # workers for augmentation would only take cores from the network
        os.environ.setdefault("nnUNet_n_proc_DA", "0")

    def trainer_for(target: float, epochs: int = 1) -> Any:
        with patch.dict(os.environ, nnUNet_n_proc_DA="1"):  # the planner takes this for a number of threads
            planning.plan_experiment_dataset(DATASET, gpu_memory_target_in_gb=target)  # the spacing stays as it is
        return _trainer(configuration, device, epochs)

    steps: dict[float, float] = {}
    for target in [memory] if memory else MEMORY_TARGETS:
        affordable = 60 * minutes / _seconds_a_step(trainer_for(target))
        if steps and affordable < least_steps:
            break
        steps[target] = max(affordable, least_steps)

    epoch = min(EPOCH, least_steps)
    trainer = trainer_for(max(steps), math.ceil(steps[max(steps)] / epoch))
    trainer.num_iterations_per_epoch = epoch
    trainer.num_val_iterations_per_epoch = 1  # all cases are learned, so its validation only feeds the log
    start = time.perf_counter()
    trainer.run_training()
    facts = {
        "version": version("nnunetv2"),
        "configuration": configuration,
        "memory_gb": max(steps),
        "patch": trainer.configuration_manager.patch_size,
        "batch": trainer.batch_size,
        "steps": trainer.num_epochs * trainer.num_iterations_per_epoch,
        "last_rate": trainer.optimizer.param_groups[0]["lr"] / trainer.initial_lr,
        "minutes": (time.perf_counter() - start) / 60,
    }
    (root / "training.json").write_text(json.dumps(facts))


def predict(root: Path, device: torch.device, output_dir: str, mirror: bool) -> None:
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(use_mirroring=mirror, device=device, allow_tqdm=False)
    (model,) = root.glob("results/*/*")
    predictor.initialize_from_trained_model_folder(str(model), ["all"])
    _speed_up(predictor.network, device)
    (images,) = root.glob("raw/*/imagesTs")
    Path(output_dir).mkdir()
    predictor.predict_from_files_sequential(str(images), output_dir)


def _configuration(root: Path) -> str:
    (description,) = root.glob("raw/*/dataset.json")
    return "2d" if json.loads(description.read_text())["file_ending"] == ".tif" else "3d_fullres"


def _trainer(configuration: str, device: torch.device, epochs: int) -> Any:
    from nnunetv2.run.run_training import get_trainer_from_args

    trainer = get_trainer_from_args(str(DATASET), configuration, "all", device=device)
    trainer.num_epochs = epochs  # before the schedule is made, or its rate would fall as if over 1,000
    trainer.initialize()
    _speed_up(trainer.network, device)
    return trainer


def _seconds_a_step(trainer: Any) -> float:
    trainer.on_train_start()
    for count in TRIAL_STEPS:
        start = time.perf_counter()
        for _ in range(count):
            trainer.train_step(next(trainer.dataloader_train))
    seconds = (time.perf_counter() - start) / count
    trainer.on_train_end()  # stops its workers
    return seconds


def _speed_up(network: nn.Module, device: torch.device) -> None:
    """nnU-Net mixes precisions only on a GPU. Where a CPU has bfloat16, that makes it far quicker there too."""
    if device.type != "cpu" or not torch.cpu._is_avx512_bf16_supported():
        return
    forward = torch.autocast("cpu")(network.forward)

    def in_bfloat16(image: torch.Tensor) -> Any:
        logits = forward(image)
        return [scale.float() for scale in logits] if isinstance(logits, list) else logits.float()

    network.forward = in_bfloat16  # type: ignore[method-assign]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["train", "predict"])
    parser.add_argument("root", type=Path)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("settings", type=json.loads, help="the function's other arguments")
    given = parser.parse_args()
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(given.root / name)
    globals()[given.work](given.root, given.device, **given.settings)


if __name__ == "__main__":
    main()
