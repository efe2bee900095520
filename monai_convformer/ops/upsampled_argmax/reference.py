"""Upsampling and argmax in plain PyTorch, with one class in memory at a time."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def reference(scores: Tensor, shape: Sequence[int]) -> Tensor:
    return running_argmax(F.interpolate(one[None, None], tuple(shape), mode="trilinear")[0, 0] for one in scores)


def running_argmax(scores: Iterable[Tensor]) -> Tensor:
    remaining = iter(scores)
    best = next(remaining).clone()
    classes = torch.zeros_like(best, dtype=torch.uint8)
    for index, score in enumerate(remaining, start=1):
        classes.masked_fill_(score > best, index)
        torch.maximum(best, score, out=best)
    return classes
