"""The facts about each case that planning needs, gathered in one reading and cached."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError
from scipy import ndimage

from monai_convformer.data.channels import channel_ending
from monai_convformer.data.files import Labels, Scan, content_digest, is_hounsfield, read_labels, read_scan
from monai_convformer.data.files.outlines import enclosed, filled
from monai_convformer.data.files.sources import Source
from monai_convformer.data.files.values import count_values
from monai_convformer.data.grid import Axes
from monai_convformer.data.layouts import Case
from monai_convformer.data.layouts.causes import each_cause_once
from monai_convformer.data.likeness import sketch
from monai_convformer.data.margins import flat_margins, within
from monai_convformer.data.parallel import map_cases
from monai_convformer.data.scatter import small_piece_side
from monai_convformer.data.scope import Scope
from monai_convformer.data.sparse import shows_gaps
from monai_convformer.data.task import MOST_CLASSES
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import atomic_write, digest

VERSION = "7"  # part of the cache key: raise it when the facts or the readers change
SAMPLES = 200_000  # enough voxels for a percentile or a centre
THIN = {2: 6, 3: 2.5}  # only a structure with runs as short as this can be specks or an outline


class Structure(BaseModel):
    """The voxels of one label value in one case. Axes are in working order."""

    name: str | None
    centre: list[float]  # from 0 to 1 across the image
    thickness: list[float]  # the mean length of its runs along each axis, in voxels
    small_side: float | None  # of its smaller pieces in voxels, if it comes in many
    voxels: int
    piece: int  # voxels in the largest connected piece of a thin structure; of others, all
    enclosed: int  # voxels once filled, if it is thin and each piece a loop at most; of others, its own


class Channel(BaseModel):
    hounsfield: bool
    has_air: bool  # whether it goes down to about -1000
    foreground: tuple[float, float] | None  # nearly all of the labelled voxels' range
    mean: float
    spread: float


class Rim(BaseModel):
    """The value other than 0 that covers the most of the image's edge, in a mask of several values."""

    value: int
    edge: float  # the shares of the edge and of the image that it covers
    area: float
    brighter: bool  # whether the image is brighter there than elsewhere


class Facts(BaseModel):
    shape: list[int]
    trimmed: list[int] | None = None  # the shape without flat margins, unless something is drawn in those
    spacing: list[float]
    intensities: list[Channel]
    picture: bool
    oriented: bool
    pixels: str  # a digest that is the same for a renamed or re-saved copy
    sketch: str  # in hexadecimal; nearly the same for a nearly identical image
    masks: str  # a digest of the label files
    blank: bool  # whether the image has one value throughout
    frame: int  # the label value that covers nearly all of the image's edge, or 0
    rim: Rim | None
    scope: Scope = Scope()
    structures: dict[int, Structure]  # by stored value, without the background
    names: dict[int, str] = {}  # also of structures that are empty
    overlaps: list[tuple[list[int], int]] = []  # the values of each, and its voxels
    partial: bool = False  # whether a structure without a name here was not drawn
    numbered: bool = False  # whether it held too many objects to list, which then count as the value 1
    has_gaps: bool = False  # whether only some slices seem drawn

    @property
    def channels(self) -> int:
        return len(self.intensities)

    def labels(self, source: Path) -> Labels:
        """A stand-in for the case's labels with one voxel of each value."""
        values = np.array([0, *self.structures])
        return Labels(values, self.names, dict.fromkeys(values.tolist(), 1), source, self.partial)


def survey(cases: Sequence[Case], cache_dir: Path, fill: bool = False) -> tuple[dict[str, Facts], list[str]]:
    """The facts by case name, and the problem with each case that could not be read. `fill` fills outlines first."""

    def cached_facts(images: Sequence[Path], labels: Sequence[Source]) -> Facts:
        masks = content_digest(labels)
        path = cache_dir / f"{digest(VERSION, content_digest(images), masks, str(fill))}.json"
        with suppress(OSError, ValidationError):  # a damaged entry is made again
            facts = Facts.model_validate_json(path.read_bytes())
            os.utime(path)  # in use, so the cache keeps it
            return facts
        scan = read_scan(images)
        facts = _facts(scan, read_labels(labels, scan), masks, fill)
        with atomic_write(path) as partial:
            partial.write_text(facts.model_dump_json(), encoding="utf-8")
        return facts

    def named_facts(case: Case) -> tuple[str, Facts]:
        # Read in one order, so that an image is known again however its channels are listed.
        images = sorted(case.images, key=channel_ending)
        facts = cached_facts(images, case.labels)
        if facts.channels == len(images):
            order = [*map(images.index, case.images)]
            facts.intensities = [facts.intensities[index] for index in order]
            levels = tuple(facts.scope.brightness[index] for index in order if index < len(facts.scope.brightness))
            facts.scope = facts.scope.model_copy(update={"brightness": levels})
        return case.name, facts

    found, problems = map_cases(named_facts, cases, "Reading")
    return dict(found), each_cause_once(problems)


def _facts(scan: Scan, labels: Labels, masks: str, fill: bool) -> Facts:
    numbered = len(labels.drawn_values) > MOST_CLASSES
    if numbered:
        objects = labels.values > 0
        runs = sum(count for value, count in _count_runs(labels.values, 0).items() if value > 0)
        if labels.names or objects.all() or objects.sum() < 2 * runs:
            raise UserError(
                f"{labels.source}: holds {len(labels.counts)} values, over the limit of {MOST_CLASSES}. Is it an image?"
            )
        labels = Labels(objects.view(np.uint8), {}, count_values(objects.view(np.uint8)), labels.source)
    if fill:
        values = filled(labels.values)
        labels = replace(labels, values=values, counts=count_values(values))
    axes = Axes.of(scan)
    image, values = axes.apply(scan.array), axes.apply(labels.values[None])[0]
    where = _some_foreground(values)
    overlapping = {part for parts in labels.overlaps.values() for part in parts}
    alone = {value: count for value, count in labels.counts.items() if value not in {*labels.overlaps, *overlapping}}
    structures = _structures(values, alone, labels.names, where)
    for part in sorted(overlapping):
        own = np.isin(values, [part, *(value for value, parts in labels.overlaps.items() if part in parts)])
        whole = _structures(own.view(np.uint8), {1: int(own.sum())}, {}, _some_foreground(own))[1]
        structures[part] = whole.model_copy(update={"name": labels.names.get(part)})
    rim = _rim(image[0], values, labels.counts) if len(labels.counts) > 1 else None
    inner = within(values, flat_margins(image))
    return Facts(
        shape=list(values.shape),
        trimmed=list(inner.shape) if np.count_nonzero(inner) == np.count_nonzero(values) else None,
        spacing=axes.arrange(scan.spacing),
        intensities=[_channel(scan, index, channel[tuple(where.T)]) for index, channel in enumerate(image)],
        picture=scan.is_picture,
        oriented=scan.oriented,
        pixels=_pixel_digest(image),
        sketch=sketch(image).hex(),
        masks=masks,
        blank=bool(image.min() == image.max()),
        frame=rim.value if rim and rim.edge > 0.9 and 0 in labels.counts else 0,
        rim=rim,
        scope=Scope.of(scan),
        structures=structures,
        names=labels.names,
        overlaps=[(sorted(parts), labels.counts[value]) for value, parts in labels.overlaps.items()],
        partial=labels.partial,
        numbered=numbered,
        has_gaps=values.ndim == 3 and shows_gaps(values > 0),
    )


def _structures(
    values: np.ndarray, counts: dict[int, int], names: dict[int, str], where: np.ndarray
) -> dict[int, Structure]:
    """Of the values in `counts`. `where` holds the indices of some of the foreground."""
    found = values[tuple(where.T)]
    runs = [_count_runs(values, axis) for axis in range(values.ndim)]
    structures = {}
    for value, count in counts.items():
        if value:
            members = where[found == value] if value in found else np.argwhere(values == value)
            thickness = [count / along[value] for along in runs]
            is_thin = np.mean(sorted(thickness)[:2]) <= THIN[values.ndim]
            piece, inside = _pieces(values == value) if is_thin else (count, count)
            structures[value] = Structure(
                name=names.get(value),
                centre=((members.mean(axis=0) + 0.5) / values.shape).tolist(),
                thickness=thickness,
                small_side=small_piece_side(values == value),
                voxels=count,
                piece=piece,
                enclosed=inside,
            )
    return structures


def _channel(scan: Scan, index: int, foreground: np.ndarray) -> Channel:
    own = replace(scan, array=scan.array[index : index + 1])
    some = own.array[0][_every(own.array.size, len(own.shape))]
    return Channel(
        hounsfield=is_hounsfield(own),
        has_air=bool(np.mean((some > -1100) & (some < -900)) > max(0.005, 5 * np.mean((some > 900) & (some < 1100)))),
        foreground=tuple(np.percentile(foreground.astype(float), [0.5, 99.5])) if len(foreground) else None,
        mean=some.mean(dtype=float),
        spread=some.std(dtype=float),
    )


def _pieces(mask: np.ndarray) -> tuple[int, int]:
    """The voxels of its largest piece, and its voxels once filled, unless it is a mesh such as vessels or membranes."""
    part = mask[ndimage.find_objects(mask.astype(np.uint8))[0]]
    pieces, count = ndimage.label(part, np.ones((3,) * part.ndim))
    line = mask if mask.ndim == 2 else part  # a picture's edge can close an outline
    area = enclosed(line)
    is_mesh = mask.ndim == 2 and ndimage.label(area & ~line)[1] > 2 * count + 2
    return int(np.bincount(pieces[part]).max()), int(np.count_nonzero(line if is_mesh else area))


def _rim(image: np.ndarray, values: np.ndarray, counts: dict[int, int]) -> Rim:
    faces = np.concatenate(
        [np.moveaxis(values, axis, 0)[end].ravel() for axis in range(values.ndim) for end in (0, -1)]
    )
    on_edge = count_values(faces)
    value = max(counts.keys() - {0}, key=lambda value: (on_edge.get(value, 0), counts[value]))
    some = _every(values.size, values.ndim)
    pixels, inside = image[some].astype(float), values[some] == value
    return Rim(
        value=value,
        edge=on_edge.get(value, 0) / faces.size,
        area=counts[value] / values.size,
        brighter=bool(pixels[inside].sum() > inside.mean() * pixels.sum()),
    )


def _every(voxels: int, dims: int) -> tuple[slice, ...]:
    """An index that thins out so many voxels to about SAMPLES."""
    return (slice(None, None, max(1, round((voxels / SAMPLES) ** (1 / dims)))),) * dims


def _pixel_digest(image: np.ndarray) -> str:
    """Volumes go a transposed plane at a time, which is how most of them lie in memory."""
    planes = (plane for channel in image for plane in (channel.T if channel.ndim == 3 else [channel]))
    return digest(str(image.shape), *(digest(plane.astype("<f4").tobytes()) for plane in planes))


def _some_foreground(values: np.ndarray) -> np.ndarray:
    some = _every(int(np.count_nonzero(values)), values.ndim)
    return np.argwhere(values[some]) * some[0].step


def _count_runs(values: np.ndarray, axis: int) -> dict[int, int]:
    lines = np.moveaxis(values, axis, 0)
    starts = np.concatenate([lines[0].ravel(), lines[1:][lines[1:] != lines[:-1]]])
    return dict(zip(*(column.tolist() for column in np.unique(starts, return_counts=True)), strict=True))
