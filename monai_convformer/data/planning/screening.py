"""Cases that can be read, and yet would spoil a run: stray values, inverted masks, outlines and odd geometry."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_convformer.data.files.values import spell
from monai_convformer.data.layouts import Case
from monai_convformer.data.survey import Facts, Structure
from monai_convformer.data.task import Task

SPECK = 8  # touching voxels, below which a value that few cases have is no structure
LINE_WIDTH = {2: 3.5, 3: 1.5}  # voxels. Walls and skulls are thin in volumes too, but not as thin as a contour
HOLLOW = 3  # an outline encloses this many times its own voxels
OTHER_UNIT = 8  # a factor between spacings that no protocol explains

Surveyed = Sequence[tuple[Case, Facts]]


def stray_values(facts: Sequence[Facts]) -> set[int]:
    """The values that are accidents: specks in a few masks, or slips beside a far commoner value (254 for 255)."""
    found = defaultdict(list)
    for case in facts:
        for value, part in case.structures.items():
            if not part.name:
                found[value].append(part)
    voxels = {value: sum(part.voxels for part in parts) for value, parts in found.items()}
    labelled = sum(bool(case.structures) for case in facts)

    def is_stray(value: int) -> bool:
        few, specks = len(found[value]) <= labelled / 2, all(part.piece < SPECK for part in found[value])
        beside = max((voxels.get(value + step, 0) for step in range(-5, 6) if value + step >= 100), default=0)
        if 250 <= value < 255 and voxels.get(255, 0) > 4 * voxels[value] and len(found) < 10:
            return True
        slip = voxels[value] < 0.01 * beside
        return (few and specks and voxels[value] < max(voxels.values())) or (slip and (few or specks))

    return set(filter(is_stray, found))


def odd_cases(surveyed: Surveyed, task: Task) -> dict[str, str]:
    """By case name, what planning passed over in making `task` for the others."""
    return _odd_geometry(surveyed, task) | _stray_masks(surveyed, task)


def _stray_masks(surveyed: Surveyed, task: Task) -> dict[str, str]:
    strays = stray_values([facts for _, facts in surveyed]) - {*task.labels.values(), *task.label_aliases}
    problems = {}
    for case, facts in surveyed:
        parts = {value: part for value, part in sorted(facts.structures.items()) if value in strays}
        # A binary picture may mark its structure with any one value.
        is_binary = task.image_dims == task.num_classes == 2 and len(facts.structures) == 1
        if parts and not (is_binary and all(part.piece >= SPECK for part in parts.values())):
            first, voxels = min(parts), sum(part.voxels for part in parts.values())
            nearest = min(task.labels.values(), key=lambda value: abs(value - first))
            problems[case.name] = (
                f"{case.labels[0]}: holds the stray value {spell(parts)} in {voxels:,} voxel(s). Correct the mask, or "
                f'give a file for --task with {{"label_aliases": {{"{first}": {nearest}}}}}. If it is a class, name it '
                'in "labels".'
            )
    return problems


def inverted_masks(surveyed: Surveyed, choices: Mapping[str, Any]) -> list[str]:
    """Masks whose background is painted, among others whose structure is."""
    marked = [(case, facts.rim) for case, facts in surveyed if facts.rim]
    upright = [(case, rim) for case, rim in marked if rim.edge < 0.35]
    if not upright:
        return []
    # A structure may fill most of a picture too. But it is then as bright or dark as in the others, and seldom lines
    # the edge more fully than it fills the middle.
    brighter = np.mean([rim.brighter for _, rim in upright])
    binary = all(len(facts.structures) <= 1 for _, facts in surveyed)
    inside = np.mean([rim.edge < 0.1 for _, rim in marked if rim.edge <= 0.9]) > 0.9
    inverted = [
        (case, rim)
        for case, rim in marked
        if (inside and rim.edge > max(0.9, rim.area))
        or (binary and rim.edge > max(0.6, rim.area - 0.05) and abs(brighter - rim.brighter) >= 0.8)
    ]
    if not inverted:
        return []
    painted = next(iter(choices.get("labels", {"": 0}).values())) != 0
    wrong, right = (upright, inverted) if painted else (inverted, upright)
    return [
        f"{case.labels[0]}: seems inverted. Its edge is mostly {0 if painted else spell([rim.value])}, unlike that of "
        f"{len(right)} other mask(s), such as {right[0][0].labels[0].name}. Give all masks the same background."
        for case, rim in wrong
    ]


def outline_masks(surveyed: Surveyed, choices: Mapping[str, Any]) -> list[str]:
    """Outlines, unless the task says what to do with them; and those that it could not fill."""
    parts = defaultdict(list)
    for case, facts in surveyed:
        for value, part in facts.structures.items():
            parts[part.name or value].append((case, part))
    problems = []
    for found in parts.values():
        solid = np.median([_width(part) for _, part in found]) > 2 * LINE_WIDTH[2]
        if choices.get("outlines") == "fill" and solid:
            problems += [
                f"{case.labels[0]}: its outline has a gap, so it cannot be filled. Close it."
                for case, part in found
                if _is_line(part) and part.piece > 50
            ]
        elif "outlines" not in choices:
            hollow = [case for case, part in found if _is_line(part) and part.enclosed >= HOLLOW * part.voxels]
            if hollow and (solid or 2 * len(hollow) > len(found)):
                problems.append(
                    f"{hollow[0].labels[0]}: is an outline with nothing inside, as {len(hollow)} of {len(found)} masks "
                    'are. To fill them, give a file for --task: {"outlines": "fill"}. If the thin line itself is the '
                    'structure, say "keep".'
                )
    return problems


def _odd_geometry(surveyed: Surveyed, task: Task) -> dict[str, str]:
    volumes = [(case, facts) for case, facts in surveyed if len(facts.shape) == task.image_dims == 3]
    typical = np.median([min(facts.spacing) for _, facts in volumes] or [1])
    problems = {}
    for case, facts in volumes:
        if task.oriented and not facts.oriented:
            problems[case.name] = (
                f"{case.images[0]}: the header has no orientation (in NIfTI, no qform or sform), so left may be right. "
                'Export the scan again with its geometry, or give a file for --task: {"oriented": false}.'
            )
        elif len(volumes) > 2 and not 1 / OTHER_UNIT < min(facts.spacing) / typical < OTHER_UNIT:
            problems[case.name] = (
                f"{case.images[0]}: its voxels measure {min(facts.spacing):.3g} mm, and most cases' {typical:.3g} mm. "
                "Correct the spacing in its header, which may be in another unit, or leave the case out."
            )
    return problems


def _width(part: Structure) -> float:
    """Of a curve, whose runs along an axis are pi / 2 times as long on average."""
    return float(np.mean(sorted(part.thickness)[:2])) * 2 / np.pi


def _is_line(part: Structure) -> bool:
    return _width(part) <= LINE_WIDTH[len(part.thickness)]
