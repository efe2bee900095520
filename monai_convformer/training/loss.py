"""Dice plus cross-entropy, with deep supervision."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from monai_convformer.utils.distributed import sum_over_ranks


class DeepDiceCELoss(nn.Module):
    """Soft Dice of the foreground classes plus cross-entropy, in float32 whatever the logits' type.

    Given a list of logits, finest first, each counts half as much as the one before. With `batch`, Dice pools the
    samples of all ranks, which steadies it where most patches lack most classes.
    """

    def __init__(self, batch: bool = False, smooth: float = 1.0) -> None:
        super().__init__()
        self.batch, self.smooth = batch, smooth

    def forward(self, logits: Tensor | Sequence[Tensor], label: Tensor) -> Tensor:
        if isinstance(logits, Tensor):  # MONAI's DynUNet stacks its outputs
            logits = logits.unbind(1) if logits.dim() > label.dim() else [logits]
        weights = [0.5**level for level in range(len(logits))]
        losses = [weight * self._one_scale(scale, label) for weight, scale in zip(weights, logits, strict=True)]
        return torch.stack(losses).sum() / sum(weights)

    def _one_scale(self, logits: Tensor, label: Tensor) -> Tensor:
        if logits.shape[2:] != label.shape[2:]:
            label = F.interpolate(label.float(), logits.shape[2:])
        # Classes go outermost: a softmax over a short innermost axis does not vectorise.
        log_p = logits.flatten(2).float().contiguous().log_softmax(dim=1)
        target = (label.flatten(2) == torch.arange(log_p.shape[1], device=label.device)[:, None]).float()
        cross_entropy = -(log_p * target).sum() / label.numel()
        p, target = log_p[:, 1:].exp(), target[:, 1:]
        sums = torch.stack([(p * target).sum(dim=2), p.sum(dim=2) + target.sum(dim=2)])
        overlap, total = sum_over_ranks(sums.sum(dim=1)) if self.batch else sums
        return cross_entropy + 1 - ((2 * overlap + self.smooth) / (total + self.smooth)).mean()
