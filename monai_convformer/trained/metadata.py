"""A bundle's `metadata.json`. MONAI parses it as part of every config, so no text in it may look like its syntax."""

import json
import re
from pathlib import Path
from typing import Any

from monai_convformer.data.task import Task
from monai_convformer.trained.locations import METADATA, OWN_BUNDLE
from monai_convformer.trained.record import Record
from monai_convformer.utils.storage import read_json, to_json, write_text

# An expression, a macro or a reference starts a text. A relative reference counts anywhere in it.
SYNTAX = re.compile(r"^[$%@]|[%@](?=#|::)")
FULL_WIDTH = 0xFEE0  # from an ASCII sign to its wide twin, which reads the same and means nothing to MONAI
EDITABLE = ("authors", "copyright", "description", "intended_use", "references", "data_source")


def metadata(task: Task, record: Record) -> dict[str, Any]:
    versions = {name: number.partition("+")[0] for name, number in record.versions.items()}
    tensor = {"spatial_shape": [*task.patch], "dtype": "float32", "value_range": [], "is_patch_data": True}
    image = {"type": "image", "format": "magnitude", "modality": task.intensity, "num_channels": task.channels}
    pred = {"type": "image", "format": "segmentation", "num_channels": task.num_classes}
    channels = task.channel_names or ["image"] * task.channels
    classes = dict(enumerate(["background", *task.class_names[1:]]))  # MONAI Label knows class 0 by that name
    structures = ", ".join(task.class_names[1:])
    return read_json(OWN_BUNDLE / METADATA) | {
        **credit(None),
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


def credit(authors: str | None) -> dict[str, str]:
    return {"authors": authors or "Not stated", "copyright": f"Copyright (c) {authors or 'the authors'}"}


def edits(folder: Path, task: Task, record: Record) -> dict[str, Any]:
    """What a user wrote into the metadata in `folder`, of the fields that do not follow from the model."""
    stored = read_json(folder / METADATA) if (folder / METADATA).is_file() else {}
    as_trained = task.model_copy(update={"labels": record.task["labels"]})  # classes may have been renamed since
    written = [metadata(as_trained, record), metadata(task, record), read_json(OWN_BUNDLE / METADATA)]
    return {
        key: stored[key]
        for key in EDITABLE
        if key in stored and all(as_text(stored[key]) != as_text(ours.get(key)) for ours in written)
    }


def as_text(value: Any) -> Any:
    """`value`, with nothing in it that MONAI would evaluate. Unicode's NFKC form of a text is the original."""
    if isinstance(value, dict):
        return {key: as_text(item) for key, item in value.items() if key != "_target_"}
    if isinstance(value, list):
        return [*map(as_text, value)]
    return SYNTAX.sub(lambda sign: chr(ord(sign[0]) + FULL_WIDTH), value) if isinstance(value, str) else value


def write_metadata(folder: Path, content: dict[str, Any]) -> None:
    """In ASCII, since MONAI reads the file in the locale's encoding."""
    text = re.sub(r"[^\0-\x7f]+", lambda letters: json.dumps(letters[0])[1:-1], to_json(as_text(content)))
    write_text(folder / METADATA, text)
