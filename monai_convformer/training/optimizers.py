"""AdamW, as in the paper, and Muon, which gets further in a short run."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from monai_convformer.training.precision import half_type
from monai_convformer.training.replay import Replay

LEAST_MATRIX_SIDE = 16  # thinner weights are first layers, heads and depth-wise kernels, which do better on AdamW


def make_optimizer(network: nn.Module, name: str, learning_rate: float, weight_decay: float) -> torch.optim.Optimizer:
    parameters = list(network.parameters())

    if name == "adamw":
        return torch.optim.AdamW(parameters, learning_rate, weight_decay=weight_decay, fused=True)
    groups = [
        {"params": [p for p in parameters if _is_matrix(p)], "weight_decay": weight_decay, "orthogonal": True},
        {"params": [p for p in parameters if not _is_matrix(p)], "weight_decay": 0.0, "orthogonal": False},
    ]
    return Muon(groups, learning_rate, betas=(0.9, 0.99), fused=True)


def _is_matrix(weight: Tensor) -> bool:
    return weight.dim() > 1 and min(weight.shape[:2]) >= LEAST_MATRIX_SIDE


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for the groups marked `orthogonal`, and AdamW for the others.

    torch's own Muon takes no convolution kernels, and computes in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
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
        key = tuple(map(id, weights))
        if weights[0].is_cuda and key not in self._replays:
            self._replays[key] = Replay(_directions)
        torch._foreach_mul_(weights, 1 - rate * weight_decay)
        torch._foreach_add_(weights, self._replays.get(key, _directions)(*gradients), alpha=-rate)
        for weight in weights:
            weight.grad = None  # so that AdamW passes over it


def _directions(*gradients: Tensor) -> list[Tensor]:
    """Each gradient orthogonalised, at the typical size of AdamW's updates so that one learning rate serves both."""
    by_shape = defaultdict(list)
    for gradient in gradients:
        by_shape[gradient.shape].append(gradient)
    found = {}
    for shape, alike in by_shape.items():
        stacked = torch.stack([gradient.movedim(1, -1) for gradient in alike])  # as channels-last weights lie in memory
        matrices = stacked.flatten(2)
        directions = orthogonalise(matrices) * (0.2 * max(matrices.shape[1:]) ** 0.5)
        found[shape] = iter(directions.reshape(stacked.shape).movedim(-1, 2))
    return [torch.empty_like(gradient).copy_(next(found[gradient.shape])) for gradient in gradients]


def orthogonalise(matrices: Tensor, steps: int = 5) -> Tensor:
    """Push every singular value of each matrix towards 1, by the quintic Newton-Schulz iteration of Muon."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, steps).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    if half_type(x.device) == torch.bfloat16:
        x = x.bfloat16()
    # Steps on the small Gram matrix alone spare most products with a wide one, but bfloat16 is too coarse for them.
    together = steps if x.dtype != torch.bfloat16 and x.shape[2] >= 2 * x.shape[1] else 1
    for _ in range(steps // together):
        gram = x @ x.mT
        product = factor = _factor(gram)
        for _ in range(together - 1):
            gram = factor @ gram @ factor
            factor = _factor(gram)
            product = factor @ product
        x = product @ x
    return x.to(matrices.dtype)


def _factor(gram: Tensor) -> Tensor:
    """What one step multiplies the matrices by."""
    factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal(dim1=1, dim2=2).add_(3.4445)
    return factor
