"""Deep supervision for any loss, and Dice plus cross-entropy."""

from collections.abc import Callable, Sequence

import torch
from monai.losses import DeepSupervisionLoss
from torch import Tensor, nn
from torch.nn import functional as F

from monai_convformer.ops import dice_sums
from monai_convformer.utils.distributed import sum_over_ranks


def scales(logits: Tensor | Sequence[Tensor], label: Tensor) -> Sequence[Tensor]:
    """A network's outputs, finest first. MONAI's DynUNet stacks them."""
    if isinstance(logits, Tensor):
        return logits.unbind(1) if logits.dim() > label.dim() else [logits]
    return logits


def over_scales(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor | Sequence[Tensor], label: Tensor) -> Tensor:
    """The mean of `loss` over the outputs, where each counts half as much as the finer one before it."""
    losses, weights = [], []
    for level, scale in enumerate(scales(logits, label)):
        target = label if scale.shape[2:] == label.shape[2:] else F.interpolate(label.float(), scale.shape[2:])
        weights.append(0.5**level)
        losses.append(weights[-1] * loss(scale, target))
    return torch.stack(losses).sum() / sum(weights)


def for_deep_supervision(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Any loss, as one that takes all of a network's outputs."""
    if isinstance(loss, DeepDiceCELoss):
        return loss
    if isinstance(loss, DeepSupervisionLoss):
        return lambda logits, label: loss([scale.float() for scale in scales(logits, label)], label.float())
    return lambda logits, label: over_scales(lambda scale, target: loss(scale.float(), target), logits, label.float())


class DeepDiceCELoss(nn.Module):
    """Soft Dice of the foreground classes plus cross-entropy, over all of a network's outputs.

    Args:
        batch: Dice pools the samples of all ranks, which steadies it where most patches lack most classes.
        smooth: is added above and below in Dice. By default it is 1, which rewards an empty answer to an empty patch.
            With `batch` or `regions` it is next to nothing: that reward can silence a structure that few patches hold.
        regions: the classes that make up each structure, where structures overlap or labels are partial. Dice is then
            that of the structures, and a label beyond the classes marks a voxel that does not count.
    """

    members: Tensor

    def __init__(
        self, batch: bool = False, smooth: float | None = None, regions: Sequence[Sequence[int]] | None = None
    ) -> None:
        super().__init__()
        self.batch, self.regions = batch, regions
        self.smooth = (1e-5 if batch or regions else 1.0) if smooth is None else smooth
        classes = range(max(map(max, regions or [[0]])) + 1)
        self.register_buffer("members", torch.tensor([[float(c in one) for c in classes] for one in regions or ()]))

    def forward(self, logits: Tensor | Sequence[Tensor], label: Tensor, known: Tensor | None = None) -> Tensor:
        """`known` is (batch, structures): which of them each sample has drawn. By default all."""
        return over_scales(lambda scale, target: self._one_scale(scale, target, known), logits, label)

    def _one_scale(self, logits: Tensor, label: Tensor, known: Tensor | None) -> Tensor:
        drawn = None
        if self.regions:
            members = F.pad(self.members, (0, logits.shape[1] - self.members.shape[1]))
            drawn = members.expand(len(label), -1, -1) if known is None else members * known[:, :, None]
        cross_entropy, sums = dice_sums(logits, label, drawn)
        overlap, total = sum_over_ranks(sums.sum(dim=1)) if self.batch else sums
        return cross_entropy + 1 - ((2 * overlap + self.smooth) / (total + self.smooth)).mean()
