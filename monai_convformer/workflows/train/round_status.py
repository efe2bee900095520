"""Where a bundle keeps its rounds, and how the latest one stands, in the form that MONAI Label's clients read."""

from pathlib import Path
from typing import Any

from monai_convformer.trained.locations import LOGS, SCORES
from monai_convformer.trained.record import read_record
from monai_convformer.utils.storage import read_json

ROUNDS = Path("rounds")  # in the bundle; round 0 is the model as it came
STATUS = LOGS / "status.json"  # in a round


def round_numbers(bundle: Path) -> list[int]:
    return sorted(int(folder.name) for folder in (bundle / ROUNDS).glob("*") if folder.name.isdecimal())


def own_dice(bundle: Path) -> float | None:
    """What the bundle's model scored in validation or, without one, in an evaluation."""
    dice = read_record(bundle).progress.validation_dice
    return read_json(bundle / SCORES)["mean"]["dice"] if dice is None and (bundle / SCORES).is_file() else dice


def train_stats(bundle: Path, is_running: bool) -> dict[str, Any]:
    """`best_metric` is the Dice of the round that is running, or else of the served model."""
    path = bundle / ROUNDS / str(max(round_numbers(bundle), default=0)) / STATUS
    status = read_json(path) if path.is_file() else {}
    is_current = "total_time" in status or is_running
    dice = status.get("best_metric" if is_current else "dice_before")
    return status | {"best_metric": (own_dice(bundle) or 0) if dice is None else dice}
