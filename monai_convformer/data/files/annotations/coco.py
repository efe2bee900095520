"""COCO's JSON, in which one file holds the polygons and run-length masks of many pictures."""

import re
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from monai_convformer.data.files.annotations.drawn import (
    IGNORE,
    Name,
    Structures,
    check_picture,
    check_points,
    is_background,
    read_json,
)
from monai_convformer.data.files.grids import on_grid
from monai_convformer.data.files.guards import MAX_PIXELS, check_size
from monai_convformer.data.files.scan import Scan, picture_scan
from monai_convformer.utils.errors import UserError

_PACKED_RUN = re.compile(r"[P-o]{0,6}[0-O]")  # five bits a character; the sixth says that more follow
_PARSING = threading.Lock()


class _Part(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class Picture(_Part):
    id: str
    file_name: str
    height: int | None = None
    width: int | None = None


class Category(_Part):
    id: str
    name: Name
    supercategory: str | None = None


class Runs(_Part):
    size: tuple[int, int]
    counts: list[NonNegativeInt] | str


class Outline(_Part):
    image_id: str
    category_id: str
    segmentation: list[list[float]] | list[float] | Runs | None = None
    bbox: list[float] | None = None
    iscrowd: bool | None = False
    attributes: Any = None


class _File(_Part):
    images: list[Picture]
    categories: list[Category]
    annotations: list[Outline]


@dataclass(frozen=True)
class Coco:
    names: tuple[str, ...]
    pictures: dict[str, Picture]  # by file name
    by_name: dict[str, list[str]]  # the file names, by their last part in lower case
    outlines: dict[str, list[tuple[str, Outline]]]  # by the picture's id, each with its structure


def read_coco(path: Path) -> Coco:
    """Parsed once for all of its pictures, for as long as the file stays as it is."""
    stat = path.stat()
    with _PARSING:
        return _parsed(path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=8)
def _parsed(path: Path, state: tuple[int, ...]) -> Coco:
    file = read_json(path, _File, "COCO's")
    names = {category.id: category.name for category in file.categories}
    pictures = {picture.file_name: picture for picture in file.images}
    if not len(pictures) == len({picture.id for picture in file.images}) == len(file.images):
        raise UserError(f"{path}: two of its images have the same id or file name.")
    if unknown := {outline.category_id for outline in file.annotations} - names.keys():
        raise UserError(f"{path}: an annotation has the category {min(unknown)}, which is not in its 'categories'.")
    if not any(outline.segmentation for outline in file.annotations):
        raise UserError(f"{path}: holds no polygons or masks. Boxes alone cannot train a segmentation.")
    # CVAT, which adds attributes, marks every painted mask as a crowd. So do some converters.
    single = {outline.category_id for outline in file.annotations if not outline.iscrowd}
    outlines = defaultdict(list)
    for outline in file.annotations:
        is_crowd = outline.iscrowd and outline.attributes is None and outline.category_id in single
        name = IGNORE if is_crowd or not outline.segmentation else names[outline.category_id]
        outlines[outline.image_id].append((name, outline))
    # Roboflow lists the parent of all categories as one of them.
    used, parents = {one.category_id for one in file.annotations}, {one.supercategory for one in file.categories}
    declared = [one.name for one in file.categories if one.id in used or one.name not in parents]
    by_name = defaultdict(list)
    for name in pictures:
        by_name[PureWindowsPath(name).name.casefold()].append(name)
    structures = tuple(name for name in dict.fromkeys(declared) if not is_background(name))
    return Coco(structures, pictures, dict(by_name), dict(outlines))


def coco_structures(path: Path, file_name: str, image: Scan) -> Structures:
    """A crowd is a region to ignore, and so is the box of an object that has no outline."""
    file = read_coco(path)
    check_picture(image, path)
    picture = file.pictures[file_name]
    shape = (picture.height or image.shape[0], picture.width or image.shape[1])
    check_size(shape, MAX_PIXELS, path)
    outlines = file.outlines.get(picture.id, [])
    for name in dict.fromkeys([*file.names, *(name for name, _ in outlines if name == IGNORE)]):
        mask = np.zeros(shape, bool)
        for outline in (outline for own, outline in outlines if own == name):
            mask |= _decoded(outline, shape, path)
        yield name, on_grid(picture_scan(mask, path), image, allow_crop=False)[0]


def _decoded(outline: Outline, shape: tuple[int, int], source: Path) -> np.ndarray:
    if isinstance(outline.segmentation, Runs):
        runs = outline.segmentation.counts
        lengths = unpacked_runs(runs) if isinstance(runs, str) else runs
        if outline.segmentation.size != shape or sum(lengths) != shape[0] * shape[1] or min(lengths) < 0:
            raise UserError(f"{source}: a run-length mask of its image {outline.image_id} is not of that image's size.")
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(shape, order="F")
    from pycocotools import mask as coco_mask  # for its rule of which pixels a polygon covers

    parts: list[Any] = outline.segmentation or []
    if not parts and outline.bbox:
        x, y, width, height = outline.bbox
        parts = [x, y, x + width, y, x + width, y + height, x, y + height]
    polygons = [part for part in (parts if parts and isinstance(parts[0], list) else [parts]) if len(part) >= 6]
    if not polygons:
        return np.zeros(shape, bool)
    check_points(np.concatenate(polygons), shape, source)
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *shape))).astype(bool)


def unpacked_runs(text: str) -> list[int]:
    """COCO's packed run lengths, or none if the text is damaged, on which pycocotools reads past its end."""
    words, lengths = _PACKED_RUN.findall(text), list[int]()
    for word in words if sum(map(len, words)) == len(text) else ():
        number = sum((ord(letter) - 48 & 31) << 5 * place for place, letter in enumerate(word))
        number -= (ord(word[-1]) - 48 & 16) << 5 * len(word) - 4
        lengths.append(number + (lengths[-2] if len(lengths) > 2 else 0))
    return lengths
