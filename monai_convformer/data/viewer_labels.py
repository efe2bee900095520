"""Labels as MONAI Label's clients save them: numbered by position, named apart from the file, and on ITK's grid."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import ExifTags, Image

from monai_convformer.data.files import Labels, Scan, content_digest, mask_suffix, names, read_labels, read_scan
from monai_convformer.data.files.itk_view import from_itk, itk_grid
from monai_convformer.data.files.nifti import geometry_header
from monai_convformer.data.files.read import read_file
from monai_convformer.data.files.scan import turned, volume_scan
from monai_convformer.data.files.values import spell, translate
from monai_convformer.data.files.write import save_mask
from monai_convformer.data.label_space import UNLABELLED, LabelSpace, is_void_name
from monai_convformer.data.task import Task
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import atomic_write, digest, read_json

INDEX = "datastore_v2.json"  # in a folder of studies, whose labels are in labels/TAG/
VERSION = "1"  # part of the cache key: raise it when a label is read differently

Segments = Sequence[Mapping[str, Any]]  # a request's `label_info`


def viewer_classes(label: Path, scan: Scan, task: Task, segments: Segments | None) -> np.ndarray:
    """The class map of a label."""
    labels = _on_scan(label, scan)
    classes = (
        _by_name(labels, labels.names or _names_by_value(labels, segments), task)
        if segments
        else _by_value(labels, task)
    )
    if not task.ignore and classes.max() >= task.num_classes:
        raise UserError(f"{label}: has voxels of two classes, or unlabelled ones. Give each voxel one class or none.")
    return classes


def renumbering(label: Path, task: Task, segments: Segments) -> dict[int, tuple[int, str]]:
    """For each value, the one that it has in a draft, and its name. Segments that were added come after the classes."""
    stated, spare = _stated_names(label, segments), itertools.count(task.num_classes)
    indices = {value: index for value, index in _known_classes(stated, task).items() if index < task.num_classes}
    return {value: (indices[value] if value in indices else next(spare), name) for value, name in stated.items()}


def saved_segments(labels: Sequence[Path]) -> dict[Path, Segments | None]:
    """The `label_info` that came with each label, which MONAI Label keeps in its index."""
    found = {}
    for index in {label.parent.parent.parent / INDEX for label in labels}:
        if index.is_file():
            with FileLock(index.with_name(".lock")):  # the server rewrites it in place
                images = read_json(index)["objects"]
            for image, entry in images.items():
                for tag, label in entry["labels"].items():
                    found[index.parent / "labels" / tag / (image + label["ext"])] = label["info"].get("label_info")
    return {label: found.get(label) for label in labels}


def as_dataset_mask(image: Path, label: Path, task: Task, segments: Segments | None, cache: Path) -> Path:
    """A copy of the label in `cache` as the task's own dataset would have it, for the ordinary readers."""
    key = digest(VERSION, content_digest(image), content_digest(label), task.model_dump_json(), repr(segments))
    for path in cache.glob(f"{key}.*"):
        return path
    scan = read_scan(image)
    classes = viewer_classes(label, scan, task, segments)
    values = translate(classes, {UNLABELLED: max(task.ignore, default=0)} | dict(enumerate(task.labels.values())))
    with atomic_write(path := cache / f"{key}{mask_suffix(scan)}") as partial:
        if (orientation := scan.exif_orientation) == 1:
            save_mask(partial, values, scan)
        else:  # with the picture's own tag, since without it the way up can be ambiguous
            stored = turned(values, orientation, back=True).copy()
            save_mask(partial, stored, replace(scan, array=stored[None]))
            (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
            with Image.open(partial) as picture:
                picture.copy().save(partial, exif=exif)
    return path


def _on_scan(label: Path, scan: Scan) -> Labels:
    if scan.is_picture:
        return read_labels(label, scan) if names.suffix_of(label) in names.PICTURE else _through_itk(label, scan)
    # Only a cropped label could fit both grids, and those are Slicer's segmentations.
    first, second = (_through_itk, read_labels) if names.suffix_of(label) in names.NRRD else (read_labels, _through_itk)
    with suppress(UserError):
        return first(label, scan)
    return second(label, scan)


def _through_itk(label: Path, scan: Scan) -> Labels:
    sides, affine = itk_grid(scan)
    grid = volume_scan(np.empty((0, *sides)), affine, scan.source, geometry_header(affine, sides), oriented=True)
    if scan.is_picture and (own := read_file(label, as_mask=True)).shape == grid.shape:
        grid = own  # programs differ in the spacing that they give a picture
    labels = read_labels(label, grid)
    return replace(labels, values=from_itk(labels.values, scan))


def _by_value(labels: Labels, task: Task) -> np.ndarray:
    """Nameless values are the classes' numbers, as in a draft, or else the dataset's own."""
    if labels.names or not labels.counts.keys() <= {*range(task.num_classes)}:
        return LabelSpace(task).truth(labels, every_slice=True).classes
    numbers = {value: number for number, value in enumerate(task.labels.values())}
    numbers |= {alias: numbers[value] for alias, value in task.label_aliases.items()}
    if labels.counts.keys() <= numbers.keys() and (unclear := [v for v in labels.counts if numbers[v] != v]):
        value, classes = unclear[0], task.class_names
        raise UserError(
            f"{labels.source}: its value {value} is {classes[value]!r} in a draft and {classes[numbers[value]]!r} in "
            f'the dataset. Submit it with a label_info such as [{{"name": "{classes[value]}", "value": {value}}}].'
        )
    return labels.values


def _stated_names(label: Path, segments: Segments) -> dict[int, str]:
    """Slicer's values count the segments that it sends, while its `idx` also counts those that it leaves out."""
    try:
        listed = sorted((part for part in segments if part.get("idx") != 0), key=lambda part: part.get("idx", 0))
        return {int(part.get("value", place)): str(part["name"]) for place, part in enumerate(listed, 1)}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f'{label}: label_info must be a list of {{"name": ...}}, one for each value.') from error


def _names_by_value(labels: Labels, segments: Segments) -> dict[int, str]:
    found = _stated_names(labels.source, segments)
    if unnamed := sorted(labels.counts.keys() - {0, *found}):
        raise UserError(f"{labels.source}: holds the values {spell(unnamed)}, which its label_info does not name.")
    return found


def _by_name(labels: Labels, segments: Mapping[int, str], task: Task) -> np.ndarray:
    """A segment that was added is background to the model, and one that was deleted is absent."""
    classes, indices = task.class_names, _known_classes(segments, task)
    drawn = [value for value in labels.drawn_values if value]
    if added := [repr(segments.get(value, value)) for value in drawn if value not in indices]:
        named = indices.values() if any(map(indices.get, drawn)) else ()  # or it may be a class under another name
        if missing := [repr(name) for index, name in enumerate(classes) if index and index not in named]:
            raise UserError(
                f"{labels.source}: has {', '.join(added)}, which the model does not know, and nothing of its "
                f"{', '.join(missing)}. Give each segment its class's name, or keep the classes beside a new segment."
            )

    def class_of(value: int) -> int:
        found = {indices.get(part, 0) for part in labels.overlaps.get(value, [value])} - {0}
        return UNLABELLED if len(found) > 1 else max(found, default=0)

    return translate(labels.values, {value: class_of(value) for value in labels.counts})


def _known_classes(segments: Mapping[int, str], task: Task) -> dict[int, int]:
    classes, known = task.class_names, {"background": 0}
    known |= {name.strip().casefold(): index for index, name in enumerate(classes)}
    void = {value: UNLABELLED for value, name in segments.items() if task.ignore and is_void_name(name)}
    return void | {
        value: classes.index(name) if name in classes else known[key]
        for value, name in segments.items()
        if (key := name.strip().casefold()) in known
    }
