"""A case's label files as one map of stored values, in which overlaps have values of their own."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from monai_convformer.data.files.layers import Layer, read_layers
from monai_convformer.data.files.scan import Scan
from monai_convformer.data.files.sources import Sources, as_sources
from monai_convformer.data.files.values import count_values, spell, translate
from monai_convformer.utils.errors import UserError

MOST_OVERLAPS = 2**16


@dataclass(frozen=True)
class Labels(Layer):
    """All of a case's layers in one."""

    overlaps: dict[int, frozenset[int]] = field(default_factory=dict)  # each value that stands for several others
    layered: bool = False  # whether structures were drawn apart, so that each could have overlapped another

    @property
    def drawn_values(self) -> list[int]:
        """The values that occur, alone or in an overlap."""
        return sorted({part for value in self.counts for part in self.overlaps.get(value, [value])})


def read_labels(paths: Sources, image: Scan) -> Labels:
    """Read the masks of an image onto its grid and join them. Segments that share a name share a value."""
    layers = _renumbered((layer for path in as_sources(paths) for layer in read_layers(path, image)), image.is_picture)
    first, second = next(layers), next(layers, None)
    return Labels(**vars(first)) if second is None else _joined(itertools.chain([first, second], layers))


def to_classes(
    labels: Labels, stored: Sequence[int], names: Sequence[str], aliases: Mapping[int, int], binary: bool
) -> np.ndarray:
    """The uint8 class map, where class `i` is stored as `stored[i]` or is the segment called `names[i]`.

    `aliases` maps further values to stored ones. With `binary`, any single value other than 0 is class 1.
    """
    for parts in labels.overlaps.values():
        one, other, *_ = (labels.names.get(part, spell([part])) for part in sorted(parts))
        raise UserError(f"{labels.source}: the labels {one!r} and {other!r} overlap, which no class map can hold.")
    return translate(labels.values, classes_of(labels, labels.drawn_values, stored, names, aliases, binary))


def classes_of(
    labels: Labels,
    values: Sequence[int],
    stored: Sequence[int],
    names: Sequence[str],
    aliases: Mapping[int, int],
    binary: bool,
) -> dict[int, int]:
    """For each of the `values` of `labels`, its index in `names` or else in `stored`."""
    by_value = {value: index for index, value in enumerate(stored)}
    by_value |= {alias: by_value[value] for alias, value in aliases.items() if value in by_value}
    by_name = {name.casefold(): index for index, name in enumerate(names)}

    def class_of(value: int) -> int | None:
        name = labels.names.get(value, "")
        if name.casefold() in by_name:
            return by_name[name.casefold()]
        # Slicer numbers segments as they are drawn, so a value stands in only for a name that was never given.
        return by_value.get(value) if re.fullmatch(r"(Segment_\d+)?", name) else None

    classes = {value: index for value in values if (index := class_of(value)) is not None}
    unknown = [value for value in values if value not in classes]
    if binary and unknown and stored[0] == 0 and len({*values} - {0}) == 1:
        classes[unknown.pop()] = 1
    if segments := [repr(labels.names[value]) for value in unknown if value in labels.names]:
        raise UserError(
            f"{labels.source}: has the segments {', '.join(segments)}, but the task's are "
            f"{', '.join(dict.fromkeys(names[1:]))}. Rename them where they were drawn, or in the task."
        )
    if unknown:
        expected = "a binary mask has one value besides 0" if binary else f"the task's are {spell(stored)}"
        raise UserError(f"{labels.source}: holds the unknown label values {spell(unknown)}; {expected}.")
    return classes


def _renumbered(layers: Iterable[Layer], is_picture: bool) -> Iterator[Layer]:
    """Each layer with the values that the earlier ones use for the same things."""
    known: dict[int, str] = {}
    in_use: set[int] = set()
    for layer in layers:
        ours, unnamed = layer.counts.keys() - {0}, not (layer.names or known)
        if is_picture and unnamed and len(ours) == len(in_use) == 1 and ours | in_use == {1, 255}:
            layer = _translated(layer, {ours.pop(): next(iter(in_use))})  # two spellings of "inside"
        else:
            layer = _translated(layer, _values_by_name(layer, known, in_use))
        known |= layer.names
        in_use |= layer.counts.keys() - {0}
        yield layer


def _values_by_name(layer: Layer, known: dict[int, str], in_use: set[int]) -> dict[int, int]:
    """For each segment, the value that its name has already, or else its own, or else a free one."""
    by_name = {name: value for value, name in known.items()}
    taken = in_use | known.keys()
    free = (value for value in itertools.count(1) if value not in {*taken, *layer.names, *layer.counts})
    for value, name in layer.names.items():
        if name not in by_name:
            by_name[name] = next(free) if value in taken else value
    return {value: by_name[name] for value, name in layer.names.items()}


def _translated(layer: Layer, changes: dict[int, int]) -> Layer:
    if all(old == new for old, new in changes.items()):
        return layer
    values = translate(layer.values, {value: changes.get(value, value) for value in layer.counts})
    names = {changes[old]: name for old, name in layer.names.items()}
    return replace(layer, values=values, names=names, counts=count_values(values))


def _joined(layers: Iterator[Layer]) -> Labels:
    """While the layers come in, each voxel has a code for the set of values that it has had."""
    first = next(layers)
    codes, sets, names, partial = np.zeros_like(first.values, np.uint16), [frozenset[int]()], first.names, False
    code_of, order = {sets[0]: 0}, np.argsort(codes.strides)[::-1]  # masking is quickest in the order of memory
    for layer in itertools.chain([first], layers):
        names, partial = names | layer.names, partial or layer.partial
        values = layer.values.transpose(order)
        inside = values != 0
        pairs = values[inside].astype(np.int64) * MOST_OVERLAPS + codes.transpose(order)[inside]
        found, places = np.unique(pairs, return_inverse=True)
        grown = [sets[code] | {value} for value, code in (divmod(pair, MOST_OVERLAPS) for pair in found.tolist())]
        new = [code_of.setdefault(members, len(code_of)) for members in grown]
        if len(sets := list(code_of)) > MOST_OVERLAPS:
            raise UserError(f"{layer.source}: its masks overlap in over {MOST_OVERLAPS:,} ways. Are they images?")
        codes.transpose(order)[inside] = np.array(new, np.uint16)[places]
    used = {*names, *(value for members in sets for value in members)}
    free = (value for value in itertools.count(1) if value not in used)
    value_of = {code: next(free) if len(sets[code]) > 1 else max(sets[code], default=0) for code in count_values(codes)}
    overlaps = {value: sets[code] for code, value in value_of.items() if len(sets[code]) > 1}
    values = translate(codes, value_of)
    return Labels(values, names, count_values(values), first.source, partial, overlaps=overlaps, layered=True)
