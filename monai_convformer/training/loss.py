"""Deep supervision for any loss, and Dice plus cross-entropy."""

from collections.abc import Callable, Sequence

import torch
from monai.losses import DeepSupervisionLoss
from torch import Tensor, nn
from torch.nn import functional as F

from monai_convformer.utils.distributed import sum_over_ranks


def scales(logits: Tensor | Sequence[Tensor], label: Tensor) -> Sequence[Tensor]:
    """A network's outputs, finest first. MONAI's DynUNet stacks them."""
    if isinstance(logits, Tensor):
        return logits.unbind(1) if logits.dim() > label.dim() else [logits]
    return logits


def over_scales(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor | Sequence[Tensor], label: Tensor) -> Tensor:
    """The mean of `loss` over the outputs, in float32, where each counts half as much as the finer one before it."""
    losses, weights = [], []
    for level, scale in enumerate(scales(logits, label)):
        target = label if scale.shape[2:] == label.shape[2:] else F.interpolate(label.float(), scale.shape[2:])
        weights.append(0.5**level)
        losses.append(weights[-1] * loss(scale.float(), target))
    return torch.stack(losses).sum() / sum(weights)


def for_deep_supervision(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Any loss, as one that takes all of a network's outputs."""
    if isinstance(loss, DeepDiceCELoss):
        return loss
    if isinstance(loss, DeepSupervisionLoss):
        return lambda logits, label: loss([*scales(logits, label)], label.float())
    return lambda logits, label: over_scales(loss, logits, label.float())


class DeepDiceCELoss(nn.Module):
    """Soft Dice of the foreground classes plus cross-entropy, over all of a network's outputs.

    Args:
        batch: Dice pools the samples of all ranks, which steadies it where most patches lack most classes.
        smooth: is added above and below in Dice. By default it is 1, which rewards an empty answer to an empty patch.
            With `regions` it is next to nothing, since that reward can silence a structure that few patches hold.
        regions: the classes that make up each structure, where structures overlap or labels are partial. Dice is then
            that of the structures, and a label beyond the classes marks a voxel that does not count.
    """

    members: Tensor

    def __init__(
        self, batch: bool = False, smooth: float | None = None, regions: Sequence[Sequence[int]] | None = None
    ) -> None:
        super().__init__()
        self.batch, self.regions = batch, regions
        self.smooth = (1e-5 if regions else 1.0) if smooth is None else smooth
        classes = range(max(map(max, regions or [[0]])) + 1)
        self.register_buffer("members", torch.tensor([[float(c in one) for c in classes] for one in regions or ()]))

    def forward(self, logits: Tensor | Sequence[Tensor], label: Tensor, known: Tensor | None = None) -> Tensor:
        """`known` is (batch, structures): which of them each sample has drawn. By default all."""
        return over_scales(lambda scale, target: self._one_scale(scale, target, known), logits, label)

    def _one_scale(self, logits: Tensor, label: Tensor, known: Tensor | None) -> Tensor:
        # Classes go outermost: a softmax over a short innermost axis does not vectorise.
        log_p = logits.flatten(2).contiguous().log_softmax(dim=1)
        target = (label.flatten(2) == torch.arange(log_p.shape[1], device=label.device)[:, None]).float()
        if self.regions:
            cross_entropy, p, target = self._of_structures(log_p, target, known)
        else:
            cross_entropy, p, target = -(log_p * target).sum() / label.numel(), log_p[:, 1:].exp(), target[:, 1:]
        sums = torch.stack([(p * target).sum(dim=2), p.sum(dim=2) + target.sum(dim=2)])
        overlap, total = sum_over_ranks(sums.sum(dim=1)) if self.batch else sums
        return cross_entropy + 1 - ((2 * overlap + self.smooth) / (total + self.smooth)).mean()

    def _of_structures(self, log_p: Tensor, target: Tensor, known: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The cross-entropy of all classes that agree with what was drawn, and the structures' shares and masks."""
        members = F.pad(self.members, (0, log_p.shape[1] - self.members.shape[1]))
        drawn = members.expand(len(target), -1, -1) if known is None else members * known[:, :, None]
        alike = (drawn[:, :, :, None] == drawn[:, :, None]).all(dim=1).float()
        p, counted = log_p.exp(), target.sum(dim=1, keepdim=True)
        likelihood = (alike @ target * p).sum(dim=1, keepdim=True) + (1 - counted)
        return -(likelihood + 1e-20).log().sum() / counted.sum().clamp(min=1), drawn @ p * counted, drawn @ target
