"""The facts about each case that planning needs, gathered in one reading and cached."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from monai_convformer.data.channels import channel_ending
from monai_convformer.data.files import Labels, Scan, content_digest, is_hounsfield, read_labels, read_scan
from monai_convformer.data.grid import Axes
from monai_convformer.data.layouts import Case
from monai_convformer.data.parallel import map_cases
from monai_convformer.data.task import MOST_CLASSES
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import atomic_write, digest

VERSION = "1"  # part of the cache key: raise it when the facts or the readers change
SAMPLES = 200_000  # enough voxels for a percentile or a centre


class Structure(BaseModel):
    """The voxels of one label value in one case. Axes are in working order."""

    name: str | None
    centre: list[float]  # from 0 to 1 across the image
    thickness: list[float]  # the mean length of its runs along each axis, in voxels


class Facts(BaseModel):
    shape: list[int]
    spacing: list[float]
    channels: int
    picture: bool
    oriented: bool
    hounsfield: bool
    pixels: str  # a digest that is the same for a renamed or re-saved copy
    masks: str  # a digest of the label files
    blank: bool  # whether the image has one value throughout
    frame: int  # the label value that covers nearly all of the image's edge, or 0
    foreground_range: tuple[float, float] | None
    structures: dict[int, Structure]  # by stored value, without the background

    def labels(self, source: Path) -> Labels:
        """A stand-in for the case's labels with one voxel of each value."""
        names = {value: part.name for value, part in self.structures.items() if part.name}
        values = np.array([0, *self.structures])
        return Labels(values, names, dict.fromkeys(values.tolist(), 1), source)


def survey(cases: Sequence[Case], cache_dir: Path) -> tuple[dict[str, Facts], list[str]]:
    """The facts by case name, and the problem with each case that could not be read."""

    def cached_facts(case: Case) -> tuple[str, Facts]:
        # In one order, so that an image is known again however its channels are listed.
        images, masks = sorted(case.images, key=channel_ending), content_digest(case.labels)
        path = cache_dir / f"{digest(VERSION, content_digest(images), masks)}.json"
        with suppress(FileNotFoundError, ValidationError):  # a damaged entry is made again
            return case.name, Facts.model_validate_json(path.read_bytes())
        scan = read_scan(images)
        facts = _facts(scan, read_labels(case.labels, scan), masks)
        with atomic_write(path) as partial:
            partial.write_text(facts.model_dump_json(), encoding="utf-8")
        return case.name, facts

    found, problems = map_cases(cached_facts, cases, "Reading")
    return dict(found), problems


def _facts(scan: Scan, labels: Labels, masks: str) -> Facts:
    if len(labels.counts) > MOST_CLASSES:
        raise UserError(
            f"{labels.source}: holds {len(labels.counts)} values, over the limit of {MOST_CLASSES}. Is it an image?"
        )
    axes = Axes.of(scan)
    image, values = axes.apply(scan.array), axes.apply(labels.values[None])[0]
    where = _some_foreground(values)
    found = values[tuple(where.T)]
    foreground = image[0][tuple(where.T)].astype(float)
    runs = [_count_runs(values, axis) for axis in range(values.ndim)]
    structures = {
        value: Structure(
            name=labels.names.get(value),
            centre=((members.mean(axis=0) + 0.5) / values.shape).tolist(),
            thickness=[count / along[value] for along in runs],
        )
        for value, count in labels.counts.items()
        if value
        for members in [where[found == value] if value in found else np.argwhere(values == value)]
    }
    return Facts(
        shape=list(values.shape),
        spacing=axes.arrange(scan.spacing),
        channels=len(image),
        picture=scan.is_picture,
        oriented=scan.oriented,
        hounsfield=is_hounsfield(scan),
        pixels=_pixel_digest(image),
        masks=masks,
        blank=bool(image.min() == image.max()),
        frame=_frame(values) if 0 in labels.counts else 0,
        foreground_range=tuple(np.percentile(foreground, [0.5, 99.5])) if len(foreground) else None,
        structures=structures,
    )


def _pixel_digest(image: np.ndarray) -> str:
    """Volumes go a transposed plane at a time, which is how most of them lie in memory."""
    planes = (plane for channel in image for plane in (channel.T if channel.ndim == 3 else [channel]))
    return digest(str(image.shape), *(digest(plane.astype("<f4").tobytes()) for plane in planes))


def _frame(values: np.ndarray) -> int:
    faces = [np.moveaxis(values, axis, 0)[end].ravel() for axis in range(values.ndim) for end in (0, -1)]
    found, counts = np.unique(np.concatenate(faces), return_counts=True)
    return int(found[counts.argmax()]) if counts.max() > 0.9 * counts.sum() else 0


def _some_foreground(values: np.ndarray) -> np.ndarray:
    step = max(1, round((np.count_nonzero(values) / SAMPLES) ** (1 / values.ndim)))
    return np.argwhere(values[(slice(None, None, step),) * values.ndim]) * step


def _count_runs(values: np.ndarray, axis: int) -> dict[int, int]:
    lines = np.moveaxis(values, axis, 0)
    starts = np.concatenate([lines[0].ravel(), lines[1:][lines[1:] != lines[:-1]]])
    return dict(zip(*(column.tolist() for column in np.unique(starts, return_counts=True)), strict=True))
