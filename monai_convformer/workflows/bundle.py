"""The bundle that a run writes: configs, metadata, licence and model card."""

import shutil
from pathlib import Path
from typing import Any

from ..data.planning import describe
from ..data.task import Task, read_task
from ..storage import atomic_write, read_json, write_json, write_text
from .locations import CARD, DATA_TERMS, OWN_BUNDLE, TASK, WEIGHTS
from .record import Record, read_record

COPIED = ("LICENSE", "configs/logging.conf", "configs/multi_gpu_train.json")
WORKFLOWS = ("configs/train.json", "configs/evaluate.json", "configs/inference.json")


def write_bundle(folder: Path, task: Task, record: Record) -> None:
    """Everything but the weights. The record comes last: where it exists, the rest does."""
    for name in COPIED:
        write_text(folder / name, (OWN_BUNDLE / name).read_text(encoding="utf-8"))
    own = {"preprocessing": record.preprocessing} if record.preprocessing else {}
    for name in WORKFLOWS:
        write_json(folder / name, read_json(OWN_BUNDLE / name) | own)
    write_json(folder / "configs/metadata.json", metadata(task, record))
    write_json(folder / TASK, task.model_dump(mode="json"))
    write_progress(folder, task, record)


def copy_bundle(model: Path, destination: Path) -> None:
    """A complete bundle, with this release's configs, of a run's or a shipped model's folder. No logs or checkpoint."""
    write_bundle(destination, read_task(model / TASK), read_record(model))
    for name in (WEIGHTS, *(name for name in (CARD, DATA_TERMS) if (model / name).is_file())):
        with atomic_write(destination / name) as partial:
            shutil.copyfile(model / name, partial)


def write_progress(folder: Path, task: Task, record: Record) -> None:
    write_text(folder / CARD, model_card(task, record))
    record.save(folder)


def metadata(task: Task, record: Record) -> dict[str, Any]:
    versions = {name: number.partition("+")[0] for name, number in record.versions.items()}
    tensor = {"spatial_shape": [*task.patch], "dtype": "float32", "value_range": [], "is_patch_data": True}
    image = {"type": "image", "format": "magnitude", "modality": task.intensity, "num_channels": task.channels}
    pred = {"type": "image", "format": "segmentation", "num_channels": task.num_classes}
    structures = ", ".join(task.class_names[1:])
    return read_json(OWN_BUNDLE / "configs/metadata.json") | {
        "monai_version": versions["monai"],
        "pytorch_version": versions["torch"],
        "numpy_version": versions["numpy"],
        "required_packages_version": {name: versions[name] for name in ("monai-convformer", "pytorch-ignite", "numba")},
        "name": f"ConvFormer ({task.name})",
        "task": f"Segmentation of {structures}",
        "description": f"ConvFormer ({task.preset}) that segments {structures} in {task.image_dims}D images",
        "data_type": "nibabel" if task.image_dims == 3 else "picture",
        "image_classes": f"{task.channels}-channel {task.intensity} data",
        "network_data_format": {
            "inputs": {"image": image | tensor | {"channel_def": {str(i): "image" for i in range(task.channels)}}},
            "outputs": {"pred": pred | tensor | {"channel_def": dict(enumerate(task.class_names))}},
        },
    }


def model_card(task: Task, record: Record) -> str:
    progress = record.progress
    cases = ", ".join(f"{len(cases)} {side}" for side, cases in record.split.items())
    score = "none" if progress.validation_dice is None else f"{progress.validation_dice:.4f}"
    device = record.device if record.ranks == 1 else f"{record.ranks} processes, each with {record.device}"
    facts = [
        *describe(task).splitlines(),
        f"  cases    {cases}{' (generated phantoms)' if record.phantom else ''}; seed {record.seed}",
        f"  trained  {progress.iterations} steps in {progress.minutes:.1f} minutes on {device}"
        + ("" if progress.finished else "; not finished"),
        f"  weights  {task.keep}, from step {progress.saved_iteration}; validation Dice on the working grid: {score}",
    ]
    indented = "\n".join(f"  {line}" for line in facts)  # a code block, so that users' names stay text
    return f"""# ConvFormer model

For research, not for clinical use. The weights carry the terms of the data that they were trained on.

{indented}

A validation score that chose the weights is optimistic. With `monai-convformer` installed, from this folder:

    python -m monai.bundle run --config_file configs/inference.json --input IMAGES --output_dir MASKS
    python -m monai.bundle run --config_file configs/evaluate.json --dataset_dir DATASET --output_dir SCORES

`configs/task.json` holds the task, and `configs/run.json` the versions, seed, split and configuration.
"""
