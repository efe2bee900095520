"""The sums in plain PyTorch: the oracle for the kernel, and what runs wherever it does not."""

import torch
from torch import Tensor


def reference(logits: Tensor, label: Tensor, drawn: Tensor | None) -> tuple[Tensor, Tensor]:
    # Classes go outermost: a softmax over a short innermost axis does not vectorise.
    log_p = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(2).contiguous().log_softmax(dim=1)
    target = (label.flatten(2) == torch.arange(log_p.shape[1], device=label.device)[:, None]).to(log_p.dtype)
    if drawn is None:
        cross_entropy, p, target = -(log_p * target).sum() / label.numel(), log_p[:, 1:].exp(), target[:, 1:]
    else:
        p, counted = log_p.exp(), target.sum(dim=1, keepdim=True)
        likelihood = (alike(drawn) @ target * p).sum(dim=1, keepdim=True) + (1 - counted)
        cross_entropy = -(likelihood + 1e-20).log().sum() / counted.sum().clamp(min=1)
        p, target = drawn @ p * counted, drawn @ target
    return cross_entropy, torch.stack([(p * target).sum(dim=2), p.sum(dim=2) + target.sum(dim=2)])


def alike(drawn: Tensor) -> Tensor:
    """(B, classes, classes): 1 for two classes that the drawn structures do not tell apart."""
    apart = drawn.mT @ (1 - drawn)
    return (apart + apart.mT == 0).to(drawn.dtype)
