"""How each channel's intensities are brought to one scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_convformer.data.layouts import Listing
from monai_convformer.data.planning.content import most
from monai_convformer.data.survey import Channel, Facts

# By a channel's name in dataset.json or its files' ending. nnU-Net's names mean what they do there. A PET's hottest
# voxels are what is looked for, so they are not clipped.
RULES = {
    "nonorm": "none",
    "rescale_to_0_1": "rescale_to_0_1",
    "rescale_0_1": "rescale_to_0_1",
    "rgb_to_0_1": "rgb_to_0_1",
    **dict.fromkeys(("zscore", "pet", "pt", "suv"), "zscore"),
}
MOST_LEAST_CONTRAST = 0.1  # on a dark ground, the brightness says little of the contrast to expect
WIDE_WINDOW = 2000  # Hounsfield units: it takes in bone, and leaves soft tissue hardly any contrast


def plan_intensity(task: dict[str, Any], facts: Sequence[Facts], listing: Listing) -> None:
    """Set `intensity`, `channel_intensity` and the keys of CT. An `intensity` given alone holds for all channels."""
    facts = [case for case in facts if case.channels == task["channels"]] or facts
    usual = "photo" if most([case.picture for case in facts]) else "mri"
    rules = task.get("channel_intensity")
    if not rules and "intensity" not in task:
        rules = [_rule(task, index, facts, listing.modalities, usual) for index in range(task["channels"])]
        if task.get("window") and "ct" not in rules:
            rules = ["ct"] * task["channels"]
    task.setdefault("intensity", "ct" if "ct" in (rules or ()) else usual)
    task.setdefault("channel_intensity", rules if rules and set(rules) != {task["intensity"]} else ())
    ct = [index for index in range(task["channels"]) if not rules or rules[index : index + 1] in (["ct"], ("ct",))]
    given = task.get("window")
    window = task["window"] = (given or _ct_window(facts, ct)) if task["intensity"] == "ct" else None
    task.setdefault("soft_tissue", bool(window and not given and window[1] - window[0] >= WIDE_WINDOW))


def least_contrast(facts: Sequence[Facts]) -> float:
    """Half of the lowest that a labelled picture has, as its spread over its brightness. It changes none of those."""
    pictures = [np.array([(own.mean, own.spread) for own in case.intensities]) for case in facts if case.structures]
    contrasts = [one[:, 1].mean() / one[:, 0].mean() for one in pictures if one[:, 0].mean() > 0]
    return round(min(min(contrasts, default=0) / 2, MOST_LEAST_CONTRAST), 3)


def _rule(task: dict[str, Any], index: int, facts: Sequence[Facts], modalities: Sequence[str], usual: str) -> str:
    declared = modalities if len(modalities) == task["channels"] else ()
    names = declared or task["channel_names"]
    name = names[index].strip(" .").casefold() if index < len(names) else ""
    if name in RULES or usual == "photo":
        return RULES.get(name, usual)
    channels = _channels(facts, index)
    if not channels or not most([channel.hounsfield for channel in channels]):
        return usual
    if declared and name:
        return "ct" if name == "ct" else usual
    if name and not name.isdigit():
        return "ct" if name in ("ct", "cta") else usual
    # Subtraction and phase images have negative values too.
    return "ct" if task["channels"] == 1 or most([channel.has_air for channel in channels]) else usual


def _channels(facts: Sequence[Facts], index: int) -> list[Channel]:
    return [case.intensities[index] for case in facts if index < case.channels]


def _ct_window(facts: Sequence[Facts], indices: Sequence[int]) -> tuple[float, float]:
    """The foreground's range in nearly all cases, widened so that its surroundings keep their contrast."""
    ranges = [[own.foreground for own in _channels(facts, index) if own.foreground] for index in indices]
    ends = [np.array(cases).T for cases in ranges if cases] or [np.array([[-1000], [1000]])]
    low, high = -max(_nearly_highest(-lows) for lows, _ in ends), max(_nearly_highest(highs) for _, highs in ends)
    margin = max(0.25 * (high - low), 50)
    return round(low - margin), round(high + margin)


def _nearly_highest(values: np.ndarray) -> float:
    """Never swayed by a single case, such as one with an implant, if there are three."""
    return float(min(np.percentile(values, 90), np.sort(values)[-2 if len(values) > 2 else -1]))
