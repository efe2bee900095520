"""The bundle that a run writes: configs, metadata, licence and model card."""

import shutil
from pathlib import Path
from typing import Any

from monai_convformer.data.task import Task, read_task
from monai_convformer.trained.card import model_card
from monai_convformer.trained.locations import CARD, DATA_TERMS, METADATA, OWN_BUNDLE, TASK, WEIGHTS
from monai_convformer.trained.record import HOLDS_MODEL, Record, read_record
from monai_convformer.utils.storage import atomic_write, read_json, write_json, write_text

COPIED = ("LICENSE", "configs/logging.conf", "configs/multi_gpu_train.json")
WORKFLOWS = ("configs/train.json", "configs/evaluate.json", "configs/inference.json")


def write_bundle(folder: Path, task: Task, record: Record) -> None:
    """Everything but the weights. The record comes last: where it exists, the rest does."""
    for name in COPIED:
        write_text(folder / name, (OWN_BUNDLE / name).read_text(encoding="utf-8"))
    for name in WORKFLOWS:
        write_json(folder / name, read_json(OWN_BUNDLE / name) | record.entries | {HOLDS_MODEL: True})
    write_json(folder / METADATA, metadata(task, record))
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
    channels = task.channel_names or ["image"] * task.channels
    classes = dict(enumerate(["background", *task.class_names[1:]]))  # MONAI Label knows class 0 by that name
    structures = ", ".join(task.class_names[1:])
    return read_json(OWN_BUNDLE / METADATA) | {
        "monai_version": versions["monai"],
        "pytorch_version": versions["torch"],
        "numpy_version": versions["numpy"],
        "required_packages_version": {name: versions[name] for name in ("monai-convformer", "pytorch-ignite", "numba")},
        "name": f"ConvFormer ({task.name})",
        "task": f"Segmentation of {structures}",
        "description": f"ConvFormer ({task.preset}) that segments {structures} in {task.image_dims}D images",
        "data_type": "nibabel" if task.image_dims == 3 else "picture",
        "image_classes": f"{task.channels}-channel {task.intensity} data",
        "label_classes": ", ".join(f"{value} is {name}" for name, value in task.labels.items()),
        "pred_classes": f"{task.num_classes} channels of logits: {', '.join(classes.values())}",
        "network_data_format": {
            "inputs": {"image": image | tensor | {"channel_def": dict(enumerate(channels))}},
            "outputs": {"pred": pred | tensor | {"channel_def": classes}},
        },
    }
