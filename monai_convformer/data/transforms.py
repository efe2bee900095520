"""MONAI dictionary transforms from files to the network's input, and from its logits back to the scan.

Each keeps only the part of the task that it uses, so that a cache keyed on the transforms survives other changes.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, InvertibleTransform, Transform
from monai.utils import ensure_tuple
from torch import Tensor

from monai_convformer.data.channels import in_order
from monai_convformer.data.files import Scan, conform, read_labels, read_scan, split_frames
from monai_convformer.data.files.conform import thin_volume
from monai_convformer.data.files.pixel_spacing import with_spacing
from monai_convformer.data.grid import Axes, Grid
from monai_convformer.data.label_space import LabelSpace
from monai_convformer.data.steps import has_moved, listed, refuse_unrepeatable, undo_steps
from monai_convformer.data.task import Task
from monai_convformer.data.window_logits import Logits
from monai_convformer.utils.errors import UserError

Sample = dict[str, Any]


SOFT_TISSUE, SOFT_TISSUE_SPREAD = 30, 60  # Hounsfield units
RESTORED = "on_scan_grid"  # marks a prediction that is back on its scan's voxels


def with_meta_of(source: Any, values: Any) -> Any:
    """`values` with what `source` knows of its place, if it is a MetaTensor."""
    return MetaTensor(values).copy_meta_from(source) if isinstance(source, MetaTensor) else values


class LoadScand(Transform):
    """Read `image`, refusing what the task cannot serve, and any `label` or `reference` as a class map on its grid.

    A scan over time is refused unless `by_frames` is set. It then stays as `loop`, and its middle frame stands for it.
    """

    def __init__(self, task: Task) -> None:
        self.needs: dict[str, Any] = {
            "spatial_dims": task.image_dims,
            "channels": task.channels,
            "oriented": task.oriented,
            "by_slices": task.slice_axis is not None,
        }
        self.space, self.channel_names = LabelSpace(task), task.channel_names
        self.pixel_spacing = task.pixel_spacing
        self.ct_channels = [index for index, rule in enumerate(task.channel_rules) if rule == "ct"]

    def __call__(self, data: Mapping[str, Any]) -> Sample:
        scan = read_scan(in_order(ensure_tuple(data["image"]), self.channel_names))
        scan = with_spacing(scan, data.get("pixel_spacing"), self.pixel_spacing)
        if data.get("by_frames") and len(frames := split_frames(scan, self.needs["channels"])) > 1:
            data = {**data, "loop": thin_volume(scan) if self.needs["by_slices"] else scan}
            scan = frames[len(frames) // 2]
        scan = conform(scan, hounsfield=False, **self.needs)
        for index in self.ct_channels:
            channel = replace(scan, array=scan.array[index : index + 1])
            conform(channel, spatial_dims=len(scan.shape), channels=1, hounsfield=True, oriented=False)
        masks = data.keys() & {"label", "reference"}
        classes: Sample = {}
        for key in masks:
            truth = self.space.truth(read_labels(data[key], scan), data.get("ignore", ()))
            classes |= {key: truth.classes[None], "truth": truth}
        return {**data, **classes, "image": scan.array, "scan": scan, "label_space": self.space}


class ToWorkingGridd(InvertibleTransform):
    """Orient and resample `image` and any `label`, as MetaTensors for stock steps, and keep the way back as `grid`."""

    def __init__(self, task: Task) -> None:
        self.spacing, self.size, self.slice_axis, self.scale = task.spacing, task.size, task.slice_axis, task.scale
        self.trim, self.keep_shape = task.trim, task.keep_shape

    def grid(self, scan: Scan) -> Grid:
        return Grid.of(scan, self.spacing, self.size, self.slice_axis, self.scale, self.trim, self.keep_shape)

    def __call__(self, data: Mapping[str, Any]) -> Sample:
        scan = data["scan"]
        grid = self.grid(scan)
        meta = {"grid": json.dumps(astuple(grid)), "scan_affine": scan.affine, "filename_or_obj": str(scan.source)}
        arrays = {"image": grid.image_to_working(np.asarray(data["image"]))}
        if "label" in data:
            arrays["label"] = grid.classes_to_working(np.asarray(data["label"], np.uint8))
        affine = torch.from_numpy(grid.affine(scan.affine))
        placed = {key: MetaTensor(array, meta=meta | {"affine": affine}) for key, array in arrays.items()}
        return {**data, **placed, "grid": grid}

    def inverse(self, data: Mapping[str, Any]) -> Sample:
        """For MONAI's `Invertd`, which holds every class at the scan's size. `ToScanGridd` does not."""
        meta = data["image"].meta
        axes, *shapes = json.loads(meta["grid"])  # text, which MONAI can collate
        return {**data, "image": _restored(Grid(Axes(*axes), *shapes).image_to_scan(data["image"].as_tensor()), meta)}


class NormalizeByRuled(Transform):
    """Bring `image` to about zero mean and unit spread, by the task's intensity rules."""

    def __init__(self, task: Task) -> None:
        self.rules, self.window = task.channel_intensity or (task.intensity,), task.window
        self.soft_tissue, self.least_contrast = task.soft_tissue, task.least_contrast

    def __call__(self, data: Mapping[str, Any]) -> Sample:
        image = torch.as_tensor(data["image"]).as_subclass(Tensor)
        parts = image.split(1) if len({*self.rules}) > 1 else [image]
        scaled = [self._normalised(part, rule) for part, rule in zip(parts, self.rules, strict=False)]
        return {**data, "image": with_meta_of(data["image"], torch.cat(scaled) if len(scaled) > 1 else scaled[0])}

    def _normalised(self, image: Tensor, rule: str) -> Tensor:
        if rule == "ct" and self.window:  # Hounsfield units mean the same in every scan
            low, high = self.window
            if self.soft_tissue:  # linear about soft tissue, and logarithmic towards air and bone
                return 0.6 * torch.asinh((image.clamp(low, high) - SOFT_TISSUE) / SOFT_TISSUE_SPREAD)
            return (image.clamp(low, high) - (low + high) / 2) / ((high - low) / 4)
        if rule == "photo":
            return _standardised(image, self.least_contrast)
        return torch.cat([_BY_CHANNEL[rule](channel) for channel in image.split(1)])


def _standardised(image: Tensor, least_contrast: float = 0) -> Tensor:
    """Each channel about its own mean, and all by one spread, which keeps the contrast between colours."""
    values = image.numpy()  # numpy's sums do not depend on the number of threads
    means = values.mean(axis=tuple(range(1, values.ndim)), keepdims=True, dtype=np.float64)
    centred = values - means.astype("f")
    spread = max(centred.std(dtype=np.float64), least_contrast * means.mean())  # or a blank field's noise would fill it
    return torch.from_numpy(centred / np.float32(spread or 1))


def _without_outliers(channel: Tensor) -> Tensor:
    low, high = np.percentile(channel.numpy(), [0.1, 99.9])
    return channel.clamp(low, high) if low < high else channel


_BY_CHANNEL: dict[str, Callable[[Tensor], Tensor]] = {
    "mri": lambda channel: _standardised(_without_outliers(channel)),  # a few bright voxels must not set the scale
    "zscore": _standardised,
    "rescale_to_0_1": lambda channel: (channel - channel.min()) / (float(channel.max() - channel.min()) or 1),
    "rgb_to_0_1": lambda channel: channel / 255,
    "none": lambda channel: channel,
}


class ToScanGridd(Transform):
    """Turn the scores in `pred` into a class map on the scan's own grid, undoing what `preprocessing` moved."""

    def __init__(self, preprocessing: Any = None) -> None:
        self.preprocessing = preprocessing

    def __call__(self, data: Mapping[str, Any]) -> Sample:
        if RESTORED in data or RESTORED in getattr(data["pred"], "meta", ()):
            return dict(data)
        space, scan = data["label_space"], data["scan"]
        scores = space.as_scores(data["pred"])
        classes = data["grid"].logits_to_scan(on_working_grid(scores, data, self.preprocessing), space)
        meta = {"scan_affine": scan.affine, "filename_or_obj": str(scan.source)}
        return {**data, "pred": _restored(torch.from_numpy(classes), meta), RESTORED: True}


def _restored(values: Tensor, meta: Mapping[str, Any]) -> MetaTensor:
    place = {"affine": torch.as_tensor(meta["scan_affine"]).clone(), "filename_or_obj": meta["filename_or_obj"]}
    return MetaTensor(values, meta=place | {RESTORED: True})


def on_working_grid(scores: Logits, case: Mapping[str, Any], preprocessing: Any) -> Logits:
    """`scores`, which lie on the case's preprocessed image, as they would without users' own steps."""
    if not has_moved(case["image"]) or "is_undone" in case:
        return scores
    return case["label_space"].background_at(*undo_steps(scores.float(), case["image"], listed(preprocessing)))


def refuse_unrepeatable_steps(preprocessing: Any, images: Sequence[Path]) -> None:
    """Refuse, by a trial on one case's `images`, a step that predictions could not repeat and undo."""
    steps = listed(preprocessing)
    kinds = [*map(type, steps)]
    if kinds[:1] != [LoadScand] or kinds.count(ToWorkingGridd) != 1:
        raise UserError("preprocessing must start with LoadScand and hold ToWorkingGridd, which masks go back by.")
    if {*kinds} <= {LoadScand, ToWorkingGridd, NormalizeByRuled}:
        return
    grid = kinds.index(ToWorkingGridd)
    refuse_unrepeatable(steps[1:grid], steps[0]({"image": images}), on_grid=False)
    refuse_unrepeatable(steps[grid + 1 :], Compose(steps[: grid + 1])({"image": images}), on_grid=True)
