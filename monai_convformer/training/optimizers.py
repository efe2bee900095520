"""AdamW, as in the paper, and Muon, which gets further in a short run."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from monai_convformer.networks import VisionTransformer
from monai_convformer.training.replay import Replay

LEAST_MATRIX_SIDE = 16  # thinner weights are first layers, heads and depth-wise kernels, which do better on AdamW
LEAST_HALF_SIDE = 128  # on a CPU, the further products that bfloat16 needs cost smaller matrices more than it saves


def make_optimizer(
    network: nn.Module, name: str, learning_rate: float, weight_decay: float, pretrained_rate: float = 0.0
) -> torch.optim.Optimizer:
    """A pretrained backbone takes AdamW at its own rate, and no decay, which would make it forget."""
    backbones = nn.ModuleList(module for module in network.modules() if isinstance(module, VisionTransformer))
    pretrained = {*backbones.parameters()}
    parameters = [p for p in network.parameters() if p not in pretrained]
    tuned = [p for p in backbones.parameters() if p.requires_grad]
    own_rate = [{"params": tuned, "lr": pretrained_rate, "weight_decay": 0.0, "orthogonal": False}] if tuned else []

    if name == "adamw":
        groups: list[dict[str, Any]] = [{"params": parameters}]
        return torch.optim.AdamW(groups + own_rate, learning_rate, weight_decay=weight_decay, fused=True)
    groups = [
        {"params": [p for p in parameters if _is_matrix(p)], "weight_decay": weight_decay, "orthogonal": True},
        {"params": [p for p in parameters if not _is_matrix(p)], "weight_decay": 0.0, "orthogonal": False},
    ]
    return Muon(groups + own_rate, learning_rate, betas=(0.9, 0.99), fused=True)


def _is_matrix(weight: Tensor) -> bool:
    return weight.dim() > 1 and min(weight.shape[:2]) >= LEAST_MATRIX_SIDE


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for the groups marked `orthogonal`, and AdamW for the others.

    torch's own Muon takes no convolution kernels, and always computes in bfloat16, which many CPUs only emulate.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dtype = torch.float32  # of the orthogonalisation; a training step in bfloat16 sets its own
        self._replays: dict[tuple[int, ...], Replay] = {}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["orthogonal"] and (weights := [w for w in group["params"] if w.grad is not None]):
                self._update(weights, group["lr"], group["betas"][0], group["weight_decay"])
        super().step()

    def _update(self, weights: list[Any], rate: float, momentum: float, weight_decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:  # AdamW expects a step count in every state that it loads
                self.state[weight] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
        gradients, averages = [w.grad for w in weights], [self.state[w]["momentum"] for w in weights]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, averages, momentum)  # Nesterov's look ahead
        key, directions = tuple(map(id, weights)), partial(_directions, self.dtype)
        if weights[0].is_cuda and key not in self._replays:
            self._replays[key] = Replay(directions)
        torch._foreach_mul_(weights, 1 - rate * weight_decay)
        torch._foreach_add_(weights, self._replays.get(key, directions)(*gradients), alpha=-rate)
        for weight in weights:
            weight.grad = None  # so that AdamW passes over it


def _directions(dtype: torch.dtype, *gradients: Tensor) -> list[Tensor]:
    """Each gradient orthogonalised, at the typical size of AdamW's updates so that one learning rate serves both."""
    directions = [torch.empty_like(gradient) for gradient in gradients]
    by_rows = defaultdict(list)
    for index, gradient in enumerate(gradients):
        matrix = gradient.movedim(1, -1).flatten(1)  # as channels-last weights lie in memory
        matrix = matrix.to(dtype) if matrix.is_cuda or min(matrix.shape) >= LEAST_HALF_SIDE else matrix
        is_tall = matrix.shape[0] > matrix.shape[1]
        by_rows[min(matrix.shape)].append((directions[index].movedim(1, -1), matrix.T if is_tall else matrix, is_tall))
    for alike in by_rows.values():
        for (direction, _, is_tall), done in zip(alike, orthogonalise([entry[1] for entry in alike]), strict=True):
            done *= 0.2 * done.shape[1] ** 0.5
            direction.copy_((done.T if is_tall else done).reshape_as(direction))
    return directions


def orthogonalise(matrices: list[Tensor]) -> list[Tensor]:
    """Push the singular values of wide matrices, all with as many rows, towards 1 by five of Muon's quintic steps.

    The steps are taken on the small Gram matrices, all at once. In bfloat16, three in a row can diverge.
    """
    for turn, steps in enumerate((2, 2, 1) if matrices[0].dtype == torch.bfloat16 else (5,)):
        gram = torch.stack([x @ x.T for x in matrices])
        square = 1 if turn else gram.diagonal(dim1=1, dim2=2).sum(dim=1).clamp_min(1e-24)[:, None, None]
        gram /= square
        factor = _factor(gram)
        product = factor / square**0.5
        for _ in range(steps - 1):
            gram = factor @ gram @ factor
            factor = _factor(gram)
            product = factor @ product
        matrices = [left @ x for left, x in zip(product, matrices, strict=True)]
    return matrices


def _factor(gram: Tensor) -> Tensor:
    """What one step multiplies the matrices by."""
    factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal(dim1=1, dim2=2).add_(3.4445)
    return factor
