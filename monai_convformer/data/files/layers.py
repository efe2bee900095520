"""What one label file holds: layers, in each of which a voxel has one value."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from monai_convformer.data.files.annotations.coco import coco_structures
from monai_convformer.data.files.annotations.drawn import IGNORE, Structures, is_background, is_void
from monai_convformer.data.files.annotations.labelme import labelme_structures
from monai_convformer.data.files.grids import on_grid
from monai_convformer.data.files.guards import reading
from monai_convformer.data.files.names import NRRD, dicom_object, suffix_of
from monai_convformer.data.files.read import read_file
from monai_convformer.data.files.scan import Scan
from monai_convformer.data.files.soft_masks import crisp
from monai_convformer.data.files.sources import Annotation, Source, as_annotation
from monai_convformer.data.files.text_headers import slicer_segments
from monai_convformer.data.files.values import (
    COLOUR,
    compact,
    count_values,
    from_colours,
    spell,
    translate,
    whole_numbers,
)
from monai_convformer.utils.errors import UserError

MAX_STRUCTURES = 255  # in one file


@dataclass(frozen=True)
class Layer:
    values: np.ndarray = field(repr=False)  # the stored values, in the image's spatial shape; 0 is nothing
    names: dict[int, str]  # by stored value, for every structure that the file names, also one that is empty
    counts: dict[int, int]  # voxels by stored value, for the values that occur
    source: Path
    partial: bool = False  # whether a structure that none of a case's layers names is unknown, rather than absent


def read_layers(source: Source, image: Scan) -> Iterator[Layer]:
    """At least one layer, and as many as it takes to keep the structures that overlap."""
    annotation = as_annotation(source)
    path, kind = annotation.path, dicom_object(annotation.path)
    if kind in ("RTSTRUCT", "SEG") or path.suffix.lower() == ".json":
        with reading(path):
            layers = _packed(_structures(annotation, kind, image), image, path)
        yield from (replace(layer, partial=bool(kind)) for layer in layers)
    elif annotation.names:
        yield _by_legend(path, dict(annotation.names), image)
    else:
        for layer in _stored_layers(path, image):
            yield _as_structure(layer, annotation.structure) if annotation.structure else layer


def _structures(annotation: Annotation, kind: str | None, image: Scan) -> Structures:
    if kind:
        from monai_convformer.data.files.annotations import rtstruct, segmentation  # pydicom loads on first use

        read = segmentation.seg_structures if kind == "SEG" else rtstruct.rtstruct_structures
        return read(annotation.path, image)
    if annotation.item:
        return coco_structures(annotation.path, annotation.item, image)
    return labelme_structures(annotation.path, image)


def _packed(structures: Structures, image: Scan, source: Path) -> list[Layer]:
    """Each structure goes into the first layer that has room for it. The first layer names them all."""
    order: Literal["C", "F"] = "C" if image.is_picture else "F"  # as the readers lay them out
    maps, values = [np.zeros(math.prod(image.shape), np.uint8)], dict[str, int]()
    for name, mask in structures:
        value = values.setdefault(IGNORE if is_void(name) else name, len(values) + 1)
        if value > MAX_STRUCTURES:
            raise UserError(f"{source}: names more than {MAX_STRUCTURES} structures, which is the limit.")
        inside = np.flatnonzero(() if mask is None else mask.ravel(order))
        room = next((one for one in maps if not ((there := one[inside]) * (there != value)).any()), None)
        if room is None:
            maps.append(room := np.zeros(maps[0].size, np.uint8))
        room[inside] = value
    layers: list[Layer] = []
    for one in maps:
        counts = count_values(one)
        names = {value: name for name, value in values.items() if not layers or value in counts}
        layers.append(Layer(one.reshape(image.shape, order=order), names, counts, source))
    return layers


def _by_legend(path: Path, legend: dict[int, str], image: Scan) -> Layer:
    """A picture whose values or colours are listed beside it, with its structures numbered in the list's order."""
    scan = read_file(path, as_mask=max(legend) < COLOUR)
    stored = from_colours(scan.array)[None] if len(scan.array) == 3 else whole_numbers(scan.array, path)
    values = on_grid(replace(scan, array=stored), image, allow_crop=False)[0]
    found, legend = count_values(values), {0: "background"} | legend
    if unknown := found.keys() - legend.keys():
        raise UserError(f"{path}: holds the values {spell(sorted(unknown))}, which its list of labels does not name.")
    legend = {value: IGNORE if is_void(name) else name for value, name in legend.items() if not is_background(name)}
    names = dict.fromkeys(name for value, name in legend.items() if name != IGNORE or value in found)
    number = {name: index for index, name in enumerate(names, 1)}
    values = translate(values, {value: number[legend[value]] if value in legend else 0 for value in found})
    return Layer(values, dict(enumerate(names, 1)), count_values(values), path)


def _as_structure(layer: Layer, name: str) -> Layer:
    if len(inside := sorted(layer.counts.keys() - {0})) > 1:
        raise UserError(
            f"{layer.source}: is taken for the mask of {name!r} alone, but holds the values {spell(inside)}. "
            "If it is a label map, list it in the 'label' column of a CSV file."
        )
    counts = {int(value != 0): count for value, count in sorted(layer.counts.items(), key=lambda item: item[0] != 0)}
    return Layer((layer.values != 0).view(np.uint8), {1: name}, counts, layer.source, partial=True)


def _stored_layers(path: Path, image: Scan) -> Iterator[Layer]:
    scan = read_file(path, as_mask=True)
    with reading(path):
        segments = slicer_segments(path) if suffix_of(path) in NRRD else {}
    array = whole_numbers(scan.array, path)
    if scan.is_picture:
        array = compact(crisp(from_colours(array) if len(array) == 3 else array[0], path))[None]
    elif len(array) > 1 and not segments:
        raise UserError(f"{path}: holds {len(array)} volumes. Save the labels as one, with a value for each class.")
    for index, values in enumerate(on_grid(replace(scan, array=array), image, allow_crop=True)):
        yield Layer(values, segments.get(index, {}), count_values(values), path)
