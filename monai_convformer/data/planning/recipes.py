"""How each preset trains."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """The limits are keyed by the network's number of spatial dimensions."""

    patch_voxels: dict[int, int]  # the largest patch
    stem_voxels: dict[int, int]  # above this the conv stem halves the patch
    batch_size: dict[int, int]
    iterations: dict[int, int]
    training: dict[str, Any]


_FAST = {
    "optimizer": "muon",
    "learning_rate": 4e-3,
    "weight_decay": 0.2,
    "warmup": 0.03,
    "decay_power": 1.0,
    "average": 0.99,
    "intensity_jitter": 0.3,
}
_PAPER = {
    "optimizer": "adamw",
    "learning_rate": 2e-4,
    "weight_decay": 0.005,
    "warmup": 0.0,
    "decay_power": 0.9,
    "average": 0.0,
    "intensity_jitter": 0.3,
}

RECIPES = {
    "tiny": Recipe({2: 128**2, 3: 64**3}, {2: 96**2, 3: 40**3}, {2: 8, 3: 2}, {2: 5_000, 3: 10_000}, _FAST),
    "small": Recipe({2: 256**2, 3: 96**3}, {2: 160**2, 3: 64**3}, {2: 16, 3: 2}, {2: 20_000, 3: 30_000}, _FAST),
    "paper": Recipe({2: 384**2, 3: 128**3}, {2: 192**2, 3: 64**3}, {2: 8, 3: 2}, {2: 100_000, 3: 240_000}, _PAPER),
}
