"""Augmentation of a whole batch on the training device."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from monai_convformer.ops import sample_patches
from monai_convformer.training.samples import BatchTransform

THICK = 2.0  # an axis whose spacing is this many times the others' is the one that slices were taken along
WARP_KNOTS = 4  # along each axis


def _uniform(*shape: int) -> Tensor:
    return torch.rand(shape) * 2 - 1


def _sometimes(count: int, probability: float) -> Tensor:
    return (torch.rand(count) < probability).float()


def _curves(side: int, mode: str) -> Tensor:
    """(knots, side): each knot's share of each voxel."""
    return F.interpolate(torch.eye(WARP_KNOTS)[None, :, None], (1, side), mode=mode, align_corners=True)[0, :, 0]


class RandBatchAffined(BatchTransform):
    """Cut `patch` from the middle of `image` and `label`, each sample mirrored, rotated and zoomed in its own way."""

    def __init__(
        self,
        patch: Sequence[int],
        spacing: Sequence[float] | None,
        mirror_axes: Sequence[int],
        rotation: float,
        zoom: float,
        warp: float = 0.0,
        prob: float = 0.7,
    ) -> None:
        self.patch, self.mirror_axes, self.prob = tuple(patch), list(mirror_axes), prob
        self.rotation, self.zoom, self.warp = math.radians(rotation), zoom, warp
        self.spacing = torch.tensor(spacing or [1.0] * len(patch))
        self.fine = self.spacing < THICK * self.spacing.min()  # no rotation through thick slices
        self.planes = (self.fine[:, None] & self.fine).triu(1)
        self.curves = [_curves(side, "bicubic" if len(patch) == 2 else "bilinear") for side in patch]

    def matrices(self, count: int) -> Tensor:
        """(count, dims, dims): from an offset in the patch to one in the input, in voxels and tensor axis order."""
        dims = len(self.patch)
        angles = _uniform(count, dims, dims) * self.planes * self.rotation * _sometimes(count, self.prob)[:, None, None]
        scale = (1 + self.zoom) ** (_uniform(count) * _sometimes(count, self.prob))
        signs = torch.ones(count, dims)
        signs[:, self.mirror_axes] = torch.randint(2, (count, len(self.mirror_axes))) * 2.0 - 1
        in_millimetres = torch.matrix_exp(angles - angles.mT) * (scale[:, None] * signs)[:, None]
        return in_millimetres * self.spacing / self.spacing[:, None]

    def _displacements(self, count: int, device: torch.device) -> Tensor:
        """A smooth random field, (count, dims, *patch), in the grid's coordinates."""
        dims = len(self.patch)
        size = self.warp * _sometimes(count, self.prob)[:, None] * self.fine
        field = _uniform(count, dims, *[WARP_KNOTS] * dims).flip(1) * size.view(count, dims, *[1] * dims)
        field = field.to(device, non_blocking=True)
        for curves in self.curves:  # each spreads the first axis of knots, and leaves it last
            field = field.movedim(2, -1) @ curves.to(device, non_blocking=True)
        return field

    def transform(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        image, dims = batch["image"].float(), len(self.patch)
        matrices = self.matrices(len(image)) / (torch.tensor(image.shape[2:])[:, None] / 2)
        matrices = matrices.to(image.device, non_blocking=True)
        grid = image.new_zeros(())
        for axis, side in enumerate(self.patch):
            offsets = torch.arange(side, device=image.device) - (side - 1) / 2
            along_axis = [side if other == axis else 1 for other in range(dims)]
            grid = grid + (matrices[:, :, axis, None] * offsets).view(len(image), dims, *along_axis)
        if self.warp:
            grid = grid + self._displacements(len(image), image.device)
        image, label = sample_patches(image, batch["label"], grid)
        return {**batch, "image": image, "label": label}


class RandBatchIntensityd(BatchTransform):
    """Vary the contrast, brightness, tone curve and noise of a normalised `image`, and the balance of its channels."""

    def __init__(self, strength: float, prob: float = 0.7) -> None:
        self.strength, self.prob = strength, prob

    def transform(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        image = batch["image"]
        count, channels = image.shape[:2]
        amounts = (_uniform(4, count, 1) + 0.3 * _uniform(4, count, channels)) * self.strength
        amounts = (amounts * _sometimes(count, self.prob)[:, None]).to(image.device, non_blocking=True)
        gain, offset, bend, noise = amounts.view(4, count, channels, *[1] * (image.dim() - 2))
        image = image * (1 + gain) + offset + bend * image.abs()
        return {**batch, "image": image + torch.randn_like(image) * noise.relu() * 0.5}
