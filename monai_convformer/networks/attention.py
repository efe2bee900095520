"""Multi-scale multi-head deformable self-attention (the paper's MS-MHSA)."""

import itertools

import torch
from torch import Tensor, nn

from monai_convformer.networks.tokens import voxel_indices
from monai_convformer.ops import deformable_attention, softmax
from monai_convformer.ops.runtime.dispatch import is_eager_cpu_work, remembered


def level_sides(shapes: list[list[int]], device: torch.device) -> Tensor:
    """`shapes` as a (levels, dims) tensor, filled on the device because a copy from the host would stall it."""
    return torch.stack([torch.stack([torch.full([], float(side), device=device) for side in s]) for s in shapes])


def reference_points(shapes: list[list[int]], sides: Tensor) -> Tensor:
    """The centre of each token's own voxel, from 0 to 1 across its level: (tokens, dims)."""
    return torch.cat([(voxel_indices(shape, sides.device) + 0.5) / sides[i] for i, shape in enumerate(shapes)])


def frame(shapes: list[list[int]], grid: list[int], step: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where offsets start, and their unit: `step` of the map or, if that is 0, a voxel.

    Both are flat like a token's offsets, so that the innermost loop is long.
    """
    sides = level_sides(shapes, device)
    centres = reference_points(shapes, sides).repeat(1, grid[0] * grid[1] * grid[2])
    unit = torch.full_like(sides, step) if step > 0 else sides.reciprocal()
    return centres, unit[:, None].expand(grid).flatten()


def initial_offsets(dims: int, heads: int, points: int) -> Tensor:
    """(heads, points, dims): point p lies p + 1 steps away, and each pair of heads looks opposite ways."""
    forwards = [step for step in itertools.product((1, 0, -1), repeat=dims) if step > (0,) * dims]
    steps = torch.tensor(sorted(forwards, key=lambda step: sum(map(abs, step))), dtype=torch.float32)
    head, point = torch.arange(heads)[:, None], torch.arange(points)
    chosen = (head // 2 + point * ((heads + 1) // 2)) % len(steps)
    return steps[chosen] * ((1 - 2 * (head % 2)) * (point + 1))[..., None]


class DeformableSelfAttention(nn.Module):
    """Each token reads a weighted sum of a few points that it chooses on every level.

    With `far`, offsets count in shares of the map and not in voxels, so that the points start spread over half of it.
    The query is then standardised, or its mean would shift all points alike, and a point beyond an edge is mirrored
    back, since nothing outside could lead it in again.
    """

    def __init__(
        self, dims: int, width: int, heads: int, levels: int, points: int, backend: str, far: bool = False
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"The width {width} must be a multiple of the number of heads, {heads}.")
        self.heads, self.points, self.backend = heads, points, backend
        self.step = 0.5 / points if far else 0.0
        self.standardise = nn.BatchNorm1d(width) if far else None  # ONNX cannot export one without weights
        self.value = nn.Linear(width, width)
        self.offsets = nn.Linear(width, heads * levels * points * dims)
        self.weights = nn.Linear(width, heads * levels * points)
        self.output = nn.Linear(width, width)
        for parameter in (self.offsets.weight, self.weights.weight, self.weights.bias):
            nn.init.zeros_(parameter)
        with torch.no_grad():
            self.offsets.bias.copy_(initial_offsets(dims, heads, points)[:, None].repeat(1, levels, 1, 1).flatten())

    def sampling(self, query: Tensor, shapes: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Where each query samples and with what weight, as `deformable_attention` takes them."""
        grid = [self.heads, len(shapes), self.points, len(shapes[0])]
        centres, unit = self._frame(query, shapes, grid)  # float32, so the locations are too under autocast
        if self.standardise is not None:
            query = self.standardise(query.flatten(0, 1)).view_as(query)
        locations = torch.addcmul(centres, self.offsets(query), unit)
        if self.standardise is not None:
            locations = 1 - (1 - locations.abs()).abs()
        weights = softmax(self.weights(query).unflatten(-1, [self.heads, -1]), self.backend)
        return locations.unflatten(-1, grid), weights.unflatten(-1, grid[1:3])

    def forward(self, tokens: Tensor, position: Tensor, shapes: list[list[int]]) -> Tensor:
        locations, weights = self.sampling(tokens + position, shapes)
        value = self.value(tokens).unflatten(-1, [self.heads, -1])
        return self.output(deformable_attention(value, shapes, locations, weights, self.backend))

    def _frame(self, query: Tensor, shapes: list[list[int]], grid: list[int]) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips the block only if this test stands alone)
            if is_eager_cpu_work(self.backend, query):
                return remembered(frame, shapes, grid, self.step, query.device)
        return frame(shapes, grid, self.step, query.device)
