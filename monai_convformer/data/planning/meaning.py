"""What labels mean beyond one class a voxel: unlabelled voxels, undrawn structures, numbered objects and overlaps."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_convformer.data.label_space import UNLABELLED, is_void_name
from monai_convformer.data.layouts import Listing
from monai_convformer.data.survey import Facts, Structure
from monai_convformer.data.task import MOST_CLASSES

MOST_BESIDE_VOID = 99  # 255 beside classes that count up from 1 is void; beside 128, it is paint
LEAST_OBJECTS, MANY_OBJECTS = 6, 20  # in some case, for values to count objects; with the second, in every case
SCATTER = 0.1  # the deviation of one value's place between cases, as a share of the image, which an organ's is under
LEAST_OVERLAP = 0.01  # of the smaller structure, for an overlap to be a class. Less is where contours touch


def label_meaning(choices: Mapping[str, Any], listing: Listing, facts: Sequence[Facts]) -> dict[str, Any]:
    """`choices` with the task's keys `ignore`, `numbered` and `sparse_slices`."""
    declared = {*choices.get("labels", {}).values(), *listing.label_names, *choices.get("label_aliases", ())}
    keys = {"ignore": listing.ignore or _void_values(facts, declared), **choices}
    unnamed = [{v: part for v, part in case.structures.items() if v not in keys["ignore"]} for case in facts]
    is_open = (
        len(declared - {0}) <= 1
        and len(listing.value_names.keys() - {0}) <= 1
        and not any(case.names for case in facts)
    )
    keys.setdefault("numbered", is_open and (any(case.numbered for case in facts) or _count_objects(unnamed)))
    keys.setdefault("sparse_slices", 2 * sum(case.has_gaps for case in facts) > sum(map(bool, unnamed)))
    return keys


def as_structures(facts: Facts, keys: Mapping[str, Any]) -> Facts:
    """A case's facts without what is unlabelled, and with numbered objects as one structure."""
    parts = {v: part for v, part in facts.structures.items() if v not in keys["ignore"] and not is_void_name(part.name)}
    is_void = facts.rim is not None and facts.rim.value not in parts
    if keys["numbered"] and parts:
        parts = {[*keys.get("labels", {"": 1}).values()][-1]: _merged([*parts.values()])}
    if keys["sparse_slices"] and facts.has_gaps:  # one slice thick only as drawn
        parts = {value: _thickened(part) for value, part in parts.items()}
    return facts.model_copy(update={"structures": parts} | ({"rim": None, "frame": 0} if is_void else {}))


def plan_overlaps(task: dict[str, Any], facts: Sequence[Facts], listing: Listing, may_add: bool) -> None:
    """Set `regions` and `partial`. Each overlap of some size is a class, which `may_add` lets `labels` gain."""
    by_key: dict[str | int, str] = {name.casefold(): name for name in task["labels"]}
    by_key |= {value: name for name, value in task["labels"].items()}
    totals, shared = Counter[str](), Counter[frozenset[str]]()
    for case in facts:
        names = {v: by_key[key] for v, part in case.structures.items() if (key := _key(v, part.name)) in by_key}
        totals.update({names[value]: case.structures[value].voxels for value in names})
        for values, voxels in case.overlaps:
            shared[frozenset(names[value] for value in values if value in names)] += voxels
    shared = Counter({members: voxels for members, voxels in shared.items() if len(members) > 1})
    classes = {} if "regions" in task or listing.regions else _overlap_classes(task["labels"], totals, shared, may_add)
    structures = [*task["labels"]][1:]
    if classes:
        task["labels"] = dict([*task["labels"].items()][:1]) | dict(classes.values())
        regions = {s: [value for members, (_, value) in classes.items() if s in members] for s in structures}
    task.setdefault("regions", regions if classes else listing.regions)

    wanted = {name.casefold() for name in task["regions"] or structures}
    undrawn = any(case.partial and not wanted <= {name.casefold() for name in case.names.values()} for case in facts)
    void = (
        task["ignore"] or task["sparse_slices"] or any(is_void_name(n) for case in facts for n in case.names.values())
    )
    loose = any(members not in classes for members in shared) or (
        classes and any(frozenset([s]) not in classes for s in structures)
    )
    task.setdefault("partial", bool(undrawn or void or loose))


def _overlap_classes(
    labels: Mapping[str, int], totals: Mapping[str, int], shared: Counter[frozenset[str]], may_add: bool
) -> dict[frozenset[str], tuple[str, int]]:
    """The name and value of each set of structures that is a class, or nothing if no overlap is one."""
    common = [m for m, voxels in shared.most_common() if voxels >= LEAST_OVERLAP * min(totals[name] for name in m)]
    classes: dict[frozenset[str], tuple[str, int]] = {}
    for name, value in [*labels.items()][1:]:
        alone = totals[name] - sum(voxels for members, voxels in shared.items() if name in members)
        nested = [members for members in common if name in members and members not in classes]
        # A structure that lies within others lends its name and value to that overlap, as a label map would.
        classes[nested[0] if nested and alone < LEAST_OVERLAP * totals[name] else frozenset([name])] = name, value
    free = (value for value in itertools.count(1) if value not in labels.values())
    for members in common:
        if may_add and members not in classes and len(classes) + 1 < UNLABELLED:
            classes[members] = "+".join(name for name in labels if name in members), next(free)
    return classes if any(len(members) > 1 for members in classes) else {}


def _key(value: int, name: str | None) -> str | int:
    return name.casefold() if name else value


def _void_values(facts: Sequence[Facts], declared: set[int]) -> tuple[int, ...]:
    masks = [{value for value, part in case.structures.items() if not part.name} for case in facts]
    found = {value for mask in masks for value in mask}
    beside = [mask for mask in masks if 255 in mask and len(mask) > 1]
    is_void = beside and 1 in found and max(found - {255}) <= MOST_BESIDE_VOID
    return tuple(value for value, holds in ((-1, -1 in found), (255, is_void)) if holds and value not in declared)


def _count_objects(masks: Sequence[Mapping[int, Structure]]) -> bool:
    """Whether values count objects: they run from 1 without a gap and have no place of their own, or never recur."""
    masks, places = [mask for mask in masks if mask], defaultdict(list)
    for mask in masks:
        for value, part in mask.items():
            places[value].append(part.centre)
    if len(places) >= MOST_CLASSES or sum(len(centres) == 1 for centres in places.values()) >= max(30, len(places) / 2):
        return len(masks) > 2 or len(places) >= MOST_CLASSES
    counts = [len(mask) for mask in masks]
    scatter = [np.std(centres, axis=0) for centres in places.values() if len({*map(len, centres)}) == 1 < len(centres)]
    if not scatter or max(counts) < LEAST_OBJECTS or np.mean([max(mask) == len(mask) for mask in masks]) < 0.9:
        return False
    # Objects that were numbered in the order of a scan keep their places along one axis.
    is_scattered = np.sort(np.mean(scatter, axis=0))[1] > SCATTER
    return bool(is_scattered and (max(counts) >= 2 * min(counts) or min(counts) >= MANY_OBJECTS))


def _merged(parts: Sequence[Structure]) -> Structure:
    sizes = np.array([part.voxels for part in parts])
    return Structure(
        name=None,
        centre=np.average([part.centre for part in parts], 0, sizes).tolist(),
        thickness=(1 / np.average(np.reciprocal([part.thickness for part in parts]), 0, sizes)).tolist(),
        small_side=float(np.quantile(sizes, 0.25) ** (1 / len(parts[0].centre)))
        if len(parts) > 1
        else parts[0].small_side,
        voxels=int(sizes.sum()),
        piece=max(part.piece for part in parts),
        enclosed=sum(part.enclosed for part in parts),
    )


def _thickened(part: Structure) -> Structure:
    thickness = np.maximum(part.thickness, np.median(part.thickness)).tolist()
    return part.model_copy(update={"thickness": thickness, "small_side": None})
