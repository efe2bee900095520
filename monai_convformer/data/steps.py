"""Users' own steps of preprocessing. One that moves voxels is undone on the way back, or refused before training."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import Compose, InvertibleTransform, MapTransform, ToTensord
from monai.transforms.utils import allow_missing_keys_mode, reset_ops_id
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.utils.errors import UserError, first_line, root_cause

PATTERN_BLOCKS = 6  # along each axis
LEAST_AGREEMENT = 0.8  # of the pattern with itself after the way there and back; resampling blurs its edges


def undo_steps(values: Tensor, image: Tensor, steps: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """`values`, which lie on the preprocessed `image`, as they would before `steps`, and where those cropped."""
    inside = torch.ones_like(values[:1], dtype=torch.float32)
    history = reset_ops_id(deepcopy(getattr(image, "applied_operations", [])))  # ids differ in a worker process
    traced = MetaTensor(torch.cat([values.float(), inside]).cpu(), meta=deepcopy(getattr(image, "meta", None)))
    traced.applied_operations = [step for step in history if step["class"] != ToTensord.__name__]
    for step in reversed(steps):
        if traced.applied_operations and _moves_image(step):
            with allow_missing_keys_mode(step):
                traced = step.inverse({"image": traced})["image"]
    if traced.applied_operations:
        name = traced.applied_operations[-1]["class"]
        raise UserError(f"The preprocessing step {name} cannot be undone without the preprocessing that holds it.")
    return traced.as_tensor()[:-1], traced.as_tensor()[-1] < 0.5


def has_moved(image: Any) -> bool:
    return bool(getattr(image, "applied_operations", None))


def listed(preprocessing: Any) -> list[Any]:
    return [*Compose(preprocessing or ()).flatten().transforms]


def _moves_image(step: Any) -> bool:
    """The inverse of `ToTensord` would drop the other steps' records."""
    is_invertible = isinstance(step, InvertibleTransform) and not isinstance(step, ToTensord)
    return is_invertible and isinstance(step, MapTransform) and "image" in step.keys


def refuse_unrepeatable(steps: Sequence[Any], sample: Mapping[str, Any], on_grid: bool) -> None:
    """Try `steps` on a `sample`'s image: alone, as in a prediction, and with a pattern for its label.

    Args:
        on_grid: whether the image is on the working grid, which is the only place that steps are undone to.
    """
    image = sample["image"]
    pattern = _pattern(image.shape[1:])
    label: Tensor = MetaTensor(pattern.clone(), affine=getattr(image, "affine", None))
    alone, paired = dict(sample), {**sample, "image": deepcopy(image), "label": label}
    for count, step in enumerate(steps, 1):
        subject = f"The preprocessing step {type(step).__name__}"
        try:
            paired, alone = step(paired), step(alone)
            moved, label = paired["image"], torch.as_tensor(paired["label"]).as_subclass(Tensor)
            fits = label.shape[1:] == moved.shape[1:]
            back, cropped = undo_steps(label, moved, steps[:count]) if fits else (label, label)
        except Exception as error:
            reason = first_line(root_cause(error))
            raise UserError(f"{subject} fails on an image without a label, or on the way back: {reason}") from error
        if not on_grid and (has_moved(moved) or moved.shape != image.shape):
            raise UserError(f"{subject} moves voxels, so it must come after ToWorkingGridd to be undone.")
        if label.is_floating_point() and not torch.equal(label, label.round()):
            raise UserError(f'{subject} blends the label\'s classes. Give it the mode "nearest" for the label.')
        if not fits or back.shape != pattern.shape or not _follows(back[0][~cropped], pattern[0][~cropped]):
            raise UserError(
                f"{subject} would leave masks in the wrong place. A step that moves voxels needs the keys "
                '["image", "label"] and an inverse, as MONAI\'s invertible transforms have.'
            )


def _pattern(shape: Sequence[int]) -> Tensor:
    """A label of two classes that has no symmetry."""
    blocks = torch.randint(2, [1, 1] + [PATTERN_BLOCKS] * len(shape), generator=torch.Generator().manual_seed(0))
    return F.interpolate(blocks.to(torch.uint8), tuple(shape))[0]


def _follows(values: Tensor, pattern: Tensor) -> bool:
    """Whether each of the pattern's classes has one value, which a step may have changed."""
    parts = [values[pattern == index].round() for index in pattern.unique()]
    return sum(int((part == part.median()).sum()) for part in parts) >= LEAST_AGREEMENT * len(pattern)
