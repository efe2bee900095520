"""Augmentation that mixes transforms of a whole batch with MONAI's own, which take one sample."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from monai.transforms import CenterSpatialCrop, Compose, Randomizable, Transform, apply_transform
from torch import Tensor

Batch = dict[str, Tensor]

KEYS = ("image", "label")
LONE = "is_one_sample"


class BatchTransform(Transform):
    """A transform of `image` and `label` with a batch axis. Its randomness is torch's, which the trainer seeds."""

    @abstractmethod
    def transform(self, batch: Mapping[str, Tensor]) -> Batch: ...

    def __call__(self, data: Mapping[str, Any]) -> Batch:
        if LONE not in data:
            return self.transform(data)
        batch = self.transform({key: data[key][None] for key in KEYS})  # as within a stock `OneOf`
        return {**data, **{key: batch[key][0] for key in KEYS}}


class Augmentation:
    """Applies `transform` to a batch of `canvas`-sized cut-outs, and cuts the `patch` from them if it does not."""

    def __init__(self, transform: Callable | None, patch: Sequence[int], canvas: Sequence[int]) -> None:
        self.steps = Compose(transform or ()).flatten().transforms
        self.centre, self.canvas = (..., *CenterSpatialCrop([*patch]).compute_slices([*canvas])), tuple(canvas)

    def __call__(self, batch: Batch) -> Batch:
        for step in self.steps:
            batch = batch | {"image": batch["image"].float()}
            batch = batch | step(batch) if isinstance(step, BatchTransform) else _by_samples(step, batch)
        part = self.centre if batch["image"].shape[2:] == self.canvas else ...
        return batch | {"image": batch["image"][part].float(), "label": batch["label"][part]}


def _by_samples(step: Callable, batch: Batch) -> Batch:
    if isinstance(step, Randomizable):
        step.set_random_state(int(torch.randint(2**31, ())))
    samples: list[Any] = []
    origins: list[int] = []
    for index, (image, label) in enumerate(zip(batch["image"], batch["label"], strict=True)):
        made = apply_transform(step, {"image": image, "label": label, LONE: True})
        samples += made if isinstance(made, list) else [made]  # a crop may give several
        origins += [index] * (len(samples) - len(origins))
    image, label = (torch.stack([torch.as_tensor(one[key]).as_subclass(Tensor) for one in samples]) for key in KEYS)
    label = label.round() if label.is_floating_point() else label
    others = {key: batch[key][origins] for key in batch.keys() - {*KEYS}}
    return {"image": image.to(batch["image"]), "label": label.to(batch["label"]), **others}
