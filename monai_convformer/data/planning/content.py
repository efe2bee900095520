"""What the masks show: the classes, and which mirror images are plausible."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from monai_convformer.data.files.values import spell
from monai_convformer.data.layouts import Listing
from monai_convformer.data.survey import Facts
from monai_convformer.data.task import MOST_CLASSES
from monai_convformer.utils.errors import UserError

Value = TypeVar("Value")

FEW_CASES = 5  # fewer than this cannot show which of them is the odd one


def most(values: Sequence[Value]) -> Value:
    return Counter(values).most_common(1)[0][0]


def without_values(facts: Sequence[Facts], unwanted: Collection[int]) -> list[Facts]:
    return [_keeping(case, case.structures.keys() - unwanted) for case in facts]


def without_lone_classes(facts: Sequence[Facts]) -> Sequence[Facts]:
    """The classes that shape the plan: of five cases or more, not those that a single one has."""
    cases = Counter(part.name or value for case in facts for value, part in case.structures.items())
    if len(facts) < FEW_CASES or max(cases.values()) == 1:
        return facts
    return [_keeping(case, {v for v, part in case.structures.items() if cases[part.name or v] > 1}) for case in facts]


def _keeping(case: Facts, values: Collection[int]) -> Facts:
    return case.model_copy(update={"structures": {v: part for v, part in case.structures.items() if v in values}})


def nearly_all(holds: Sequence[bool]) -> bool:
    """All but one in ten, or but one of five."""
    return len(holds) - sum(holds) <= max(len(holds) // 10, len(holds) >= FEW_CASES)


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
    if any(case.partial for case in facts):  # each file's value means nothing
        found = [(1, name) for name in sorted({name for _, name in found if name}, key=str.casefold)]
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
        if len(pair) >= min(FEW_CASES, max(map(len, gaps.values())) / 2):
            usual = np.sort(pair, axis=0)
            if len(pair) >= 2 * FEW_CASES:  # the farthest case each way counts as the next
                usual = usual.clip(usual[1], usual[-2])
            sided |= np.abs(usual.mean(axis=0)) > np.maximum(usual.std(axis=0), 0.03)
    sideways = 1 if most([case.picture for case in facts]) else 0  # a picture's rows come first
    if any(side in name.lower() for name in names for side in ("left", "right")):
        sided[sideways] = True
    if dims == 2 and most([case.channels for case in facts]) == 1:
        sided[1 - sideways] = True  # ultrasound and radiographs have an up and a down
    return np.flatnonzero(~sided).tolist()
