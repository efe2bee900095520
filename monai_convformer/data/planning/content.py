"""What the images show: the kind of intensity, the classes, and which mirror images are plausible."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from monai_convformer.data.files.values import spell
from monai_convformer.data.layouts import Listing
from monai_convformer.data.survey import Facts
from monai_convformer.data.task import MOST_CLASSES
from monai_convformer.utils.errors import UserError

Value = TypeVar("Value")


def intensity_rule(facts: Sequence[Facts], modalities: Sequence[str]) -> str:
    if most([case.picture for case in facts]):
        return "photo"
    declared_ct = all("ct" in modality.lower() for modality in modalities)
    return "ct" if declared_ct and most([case.hounsfield and case.channels == 1 for case in facts]) else "mri"


def most(values: Sequence[Value]) -> Value:
    return Counter(values).most_common(1)[0][0]


def ct_window(facts: Sequence[Facts]) -> tuple[float, float]:
    """The foreground's range in nearly all cases, widened so that its surroundings keep their contrast."""
    lows, highs = np.array([case.foreground_range for case in facts if case.foreground_range] or [(-1000, 1000)]).T
    low, high = np.percentile(lows, 10), np.percentile(highs, 90)
    margin = max(0.25 * (high - low), 50)
    return round(low - margin), round(high + margin)


def label_values(facts: Sequence[Facts], declared: Mapping[int, str]) -> dict[str, int]:
    """Class names and their stored values: the dataset's own, or else those that its masks hold."""
    if declared:
        names = {0: "background"} | dict(sorted(declared.items()))
        repeated = {name for name, count in Counter(names.values()).items() if count > 1}
        return {f"{name}_{value}" if name in repeated else name: value for value, name in names.items()}
    if frame := most([case.frame for case in facts]):
        raise UserError(
            f"Most masks have {spell([frame])} all round their edge and 0 within, so 0 may not be the background. "
            f'Say which is, in a file for --task: {{"labels": {{"background": {frame}, "structure": 0}}}}.'
        )
    found = [(value, part.name) for case in facts for value, part in case.structures.items()]
    values = sorted({value for value, name in found if value > 0 and not name})  # the rest are refused by file
    if len(values) >= MOST_CLASSES:
        raise UserError(f"The masks hold {len(values)} values, over the limit of {MOST_CLASSES - 1}. Are they images?")
    if spelled_two_ways(facts):
        values = [255]
    labels = {"background": 0} | {"foreground" if len(values) == 1 else f"label_{spell([v])}": v for v in values}
    for value, name in found:  # 3D Slicer's segments go by name, and their values differ between files
        if name and name.casefold() not in map(str.casefold, labels):
            labels[name] = next(free for free in itertools.count(value) if free not in labels.values())
    return labels


def spelled_two_ways(facts: Sequence[Facts]) -> bool:
    """Whether some masks mark the one structure with 1 and the others with 255."""
    return {tuple(case.structures) for case in facts} - {()} == {(1,), (255,)}


def label_conflicts(labels: Mapping[str, int], listing: Listing) -> list[str]:
    """Classes that the dataset's own description stores under another value than the task does."""
    ours = {name.casefold(): value for name, value in labels.items()}
    names = Counter(name.casefold() for name in listing.label_names.values())
    return [
        f"{listing.root}: its dataset.json stores {name} as {value}, but the task stores it as {ours[name.casefold()]}."
        for value, name in listing.label_names.items()
        if names[name.casefold()] == 1 and ours.get(name.casefold(), value) != value
    ]


def mirror_axes(facts: Sequence[Facts], names: Sequence[str]) -> list[int]:
    """The axes along which no structure keeps to one side, of the image or of another structure."""
    dims = len(facts[0].shape)
    gaps = defaultdict(list)
    for case in facts:
        centres = {part.name or str(value): part.centre for value, part in case.structures.items()} | {"": [0.5] * dims}
        for one, other in itertools.combinations(sorted(centres), 2):
            gaps[one, other].append(np.subtract(centres[one], centres[other]))
    sided = np.zeros(dims, dtype=bool)
    for pair in gaps.values():
        sided |= np.abs(np.mean(pair, axis=0)) > np.maximum(np.std(pair, axis=0), 0.03)
    sideways = 1 if most([case.picture for case in facts]) else 0  # a picture's rows come first
    if any(side in name.lower() for name in names for side in ("left", "right")):
        sided[sideways] = True
    if dims == 2 and most([case.channels for case in facts]) == 1:
        sided[1 - sideways] = True  # ultrasound and radiographs have an up and a down
    return np.flatnonzero(~sided).tolist()
