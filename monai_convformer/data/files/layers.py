"""What one label file holds: layers, in each of which a voxel has one value."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from monai_convformer.data.files.grids import on_grid
from monai_convformer.data.files.guards import reading
from monai_convformer.data.files.names import NRRD, suffix_of
from monai_convformer.data.files.read import read_file
from monai_convformer.data.files.scan import Scan
from monai_convformer.data.files.soft_masks import crisp
from monai_convformer.data.files.sources import Source, as_annotation
from monai_convformer.data.files.text_headers import slicer_segments
from monai_convformer.data.files.values import compact, count_values, from_colours, spell, whole_numbers
from monai_convformer.utils.errors import UserError


@dataclass(frozen=True)
class Layer:
    values: np.ndarray = field(repr=False)  # the stored values, in the image's spatial shape; 0 is nothing
    names: dict[int, str]  # by stored value, for every structure that the file names, also one that is empty
    counts: dict[int, int]  # voxels by stored value, for the values that occur
    source: Path
    partial: bool = False  # whether a structure that none of a case's layers names is unknown, rather than absent


def read_layers(source: Source, image: Scan) -> Iterator[Layer]:
    annotation = as_annotation(source)
    for layer in _stored_layers(annotation.path, image):
        yield _as_structure(layer, annotation.structure) if annotation.structure else layer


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
