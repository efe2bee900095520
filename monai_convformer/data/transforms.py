"""MONAI dictionary transforms from files to the network's input, and from its logits back to the scan.

Each keeps only the part of the task that it uses, so that a cache keyed on the transforms survives other changes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from monai.utils import ensure_tuple
from torch import Tensor

from monai_convformer.data.channels import in_order
from monai_convformer.data.files import Labels, conform, read_labels, read_scan, to_classes
from monai_convformer.data.grid import Grid
from monai_convformer.data.task import Task

Sample = dict[str, Any]


def class_map(labels: Labels, task: Task) -> np.ndarray:
    return to_classes(labels, **_label_coding(task))


def _label_coding(task: Task) -> dict[str, Any]:
    binary = task.image_dims == 2 and task.num_classes == 2
    return {"stored": [*task.labels.values()], "names": [*task.labels], "aliases": task.label_aliases, "binary": binary}


class LoadScand(Transform):
    """Read `image`, refusing what the task cannot serve, and any `label` or `reference` as a class map on its grid."""

    def __init__(self, task: Task) -> None:
        self.needs: dict[str, Any] = {
            "spatial_dims": task.image_dims,
            "channels": task.channels,
            "hounsfield": task.intensity == "ct",
            "oriented": task.oriented,
        }
        self.coding, self.channel_names = _label_coding(task), task.channel_names

    def __call__(self, data: Mapping[str, Any]) -> Sample:
        scan = conform(read_scan(in_order(ensure_tuple(data["image"]), self.channel_names)), **self.needs)
        masks = data.keys() & {"label", "reference"}
        classes = {key: to_classes(read_labels(data[key], scan), **self.coding)[None] for key in masks}
        return {**data, **classes, "image": scan.array, "scan": scan}


class ToWorkingGridd(Transform):
    """Orient and resample `image` and any `label`, and keep the way back as `grid`."""

    def __init__(self, task: Task) -> None:
        self.spacing, self.size, self.slice_axis = task.spacing, task.size, task.slice_axis

    def __call__(self, data: Mapping[str, Any]) -> Sample:
        grid = Grid.of(data["scan"], self.spacing, self.size, self.slice_axis)
        sample = {**data, "grid": grid, "image": grid.image_to_working(data["image"])}
        if "label" in data:
            sample["label"] = grid.classes_to_working(data["label"])
        return sample


class NormalizeByRuled(Transform):
    """Bring `image` to about zero mean and unit spread, by the task's intensity rule."""

    def __init__(self, task: Task) -> None:
        self.rule, self.window = task.intensity, task.window

    def __call__(self, data: Mapping[str, Any]) -> Sample:
        image = data["image"]
        if self.rule == "ct" and self.window:  # Hounsfield units mean the same in every scan
            low, high = self.window
            image = (image.clamp(low, high) - (low + high) / 2) / ((high - low) / 4)
        elif self.rule == "mri":  # each channel has its own scale, and a few bright voxels must not set it
            image = torch.cat([_standardised(_without_outliers(channel)[None]) for channel in image])
        else:
            image = _standardised(image)
        return {**data, "image": image}


def _standardised(image: Tensor) -> Tensor:
    """Each channel about its own mean, and all by one spread, which keeps the contrast between colours."""
    values = image.numpy()  # numpy's sums do not depend on the number of threads
    centred = values - values.mean(axis=tuple(range(1, values.ndim)), keepdims=True, dtype=np.float64).astype("f")
    return torch.from_numpy(centred / np.float32(centred.std(dtype=np.float64) or 1))


def _without_outliers(channel: Tensor) -> Tensor:
    low, high = np.percentile(channel.numpy(), [0.1, 99.9])
    return channel.clamp(low, high) if low < high else channel


class ToScanGridd(Transform):
    """Turn the logits in `pred` into a class map on the scan's own grid."""

    def __call__(self, data: Mapping[str, Any]) -> Sample:
        return {**data, "pred": data["grid"].logits_to_scan(data["pred"])}


def stored_values(classes: np.ndarray, task: Task) -> np.ndarray:
    """A class map in the dataset's own label values."""
    values = np.array([*task.labels.values()])
    return values.astype(np.min_scalar_type(values.max()))[classes]
