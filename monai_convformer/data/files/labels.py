"""Label files: from what is stored to a class map on the image's grid."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from monai_convformer.data.files.layers import Layer, read_layers
from monai_convformer.data.files.scan import Scan
from monai_convformer.data.files.sources import Sources, as_sources
from monai_convformer.data.files.values import count_values, spell, translate
from monai_convformer.utils.errors import UserError


@dataclass(frozen=True)
class Labels(Layer):
    """All of a case's layers in one."""


def read_labels(paths: Sources, image: Scan) -> Labels:
    """Read the masks of an image onto its grid and join them. Segments that share a name share a value."""
    found = (Labels(**vars(layer)) for path in as_sources(paths) for layer in read_layers(path, image))
    layers = (_translated(layer, _values_by_name(layer, {}, set())) for layer in found)
    labels = next(layers)
    for layer in layers:
        labels = _join(labels, _renumbered(layer, labels, image.is_picture))
    return labels


def to_classes(
    labels: Labels, stored: Sequence[int], names: Sequence[str], aliases: Mapping[int, int], binary: bool
) -> np.ndarray:
    """The uint8 class map, where class `i` is stored as `stored[i]` or is the segment called `names[i]`.

    `aliases` maps further values to stored ones. With `binary`, any single value other than 0 is class 1.
    """
    by_value = {value: index for index, value in enumerate(stored)}
    by_value |= {alias: by_value[value] for alias, value in aliases.items() if value in by_value}
    by_name = {name.casefold(): index for index, name in enumerate(names)}

    def class_of(value: int) -> int | None:
        name = labels.names.get(value, "")
        if name.casefold() in by_name:
            return by_name[name.casefold()]
        # Slicer numbers segments as they are drawn, so a value stands in only for a name that was never given.
        return by_value.get(value) if re.fullmatch(r"(Segment_\d+)?", name) else None

    classes = {value: index for value in labels.counts if (index := class_of(value)) is not None}
    unknown = [value for value in labels.counts if value not in classes]
    if binary and unknown and stored[0] == 0 and len(labels.counts.keys() - {0}) == 1:
        classes[unknown.pop()] = 1
    if segments := [repr(labels.names[value]) for value in unknown if value in labels.names]:
        raise UserError(
            f"{labels.source}: has the segments {', '.join(segments)}, but the task's are {', '.join(names[1:])}. "
            "Rename them in 3D Slicer or in the task."
        )
    if unknown:
        expected = "a binary mask has one value besides 0" if binary else f"the task's are {spell(stored)}"
        raise UserError(f"{labels.source}: holds the unknown label values {spell(unknown)}; {expected}.")
    return translate(labels.values, classes)


def _renumbered(layer: Labels, earlier: Labels, is_picture: bool) -> Labels:
    """`layer` with the values that `earlier` uses for the same things."""
    ours, theirs = layer.counts.keys() - {0}, earlier.counts.keys() - {0}
    if is_picture and len(ours) == len(theirs) == 1 and ours | theirs == {1, 255}:  # two spellings of "inside"
        return _translated(layer, {ours.pop(): theirs.pop()})
    return _translated(layer, _values_by_name(layer, earlier.names, theirs))


def _values_by_name(layer: Labels, known: dict[int, str], in_use: set[int]) -> dict[int, int]:
    """For each segment, the value that its name has already, or else its own, or else a free one."""
    by_name = {name: value for value, name in known.items()}
    taken = in_use | known.keys()
    free = (value for value in itertools.count(1) if value not in {*taken, *layer.names, *layer.counts})
    for value, name in layer.names.items():
        if name not in by_name:
            by_name[name] = next(free) if value in taken else value
    return {value: by_name[name] for value, name in layer.names.items()}


def _translated(layer: Labels, changes: dict[int, int]) -> Labels:
    if all(old == new for old, new in changes.items()):
        return layer
    values = translate(layer.values, {value: changes.get(value, value) for value in layer.counts})
    return Labels(values, {changes[old]: name for old, name in layer.names.items()}, count_values(values), layer.source)


def _join(first: Labels, second: Labels) -> Labels:
    names = first.names | second.names
    clash = (first.values != 0) & (second.values != 0) & (first.values != second.values)
    if clash.any():
        one, other = (int(labels.values[clash][0]) for labels in (first, second))
        files = " and ".join(dict.fromkeys([str(first.source), str(second.source)]))
        raise UserError(
            f"{files}: the labels {names.get(one, spell([one]))!r} and {names.get(other, spell([other]))!r} overlap. "
            f"A voxel can have one class, and {np.count_nonzero(clash):,} have two."
        )
    values = np.where(first.values != 0, first.values, second.values)
    return Labels(values, names, count_values(values), first.source)
