"""A dataset's scans over time whose labels have the same frames: each frame that was drawn is a case."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from monai_convformer.data.files import Scan, content_digest
from monai_convformer.data.files.frame_links import is_frame_link, link_frames, linked_file, linked_frame
from monai_convformer.data.files.frames import frame_of, may_have_frames
from monai_convformer.data.files.read import read_file
from monai_convformer.data.files.sources import Annotation, Source
from monai_convformer.data.layouts import Case, Listing
from monai_convformer.data.layouts.other_masks import masks_by_case
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.records import Fold
from monai_convformer.data.parallel import map_cases
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import digest, write_json

VERSION = "frames 1"  # part of the cache key


def with_frames_as_cases(listing: Listing, cache: Path) -> Listing:
    """A case that cannot be read, or whose label has other frames than its image, stays, to be refused later."""

    def expand(case: Case) -> tuple[str, int, list[Case]]:
        count, drawn = _cached_frames(case, cache)
        are_channels = len(case.images) == 1 and count == len(listing.modalities)
        return case.name, count, [] if are_channels else _frame_cases(case, drawn, cache)

    candidates = [
        case for case in listing.cases if case.labels and all(may_have_frames(Path(one)) for one in case.labels)
    ]
    found = [one for one in map_cases(expand, candidates, "Finding frames")[0] if one[2]] if candidates else []
    if not found:
        return listing
    frames = {name: own for name, _, own in found}
    cases = tuple(frame for case in listing.cases for frame in frames.get(case.name, [case]))
    kept, total = sum(map(len, frames.values())), sum(count for _, count, _ in found)
    notes = [f"{len(frames)} scans, such as {found[0][0]}, have frames in time. {kept} frames are cases of their own."]
    if kept < total:
        notes.append(f"Left out {total - kept} frames: their labels are empty while others of their scans are drawn.")
    twice = [name for name, count in Counter(case.name for case in cases).items() if count > 1]

    def renamed(names: frozenset[str]) -> frozenset[str]:
        return names.difference(frames).union(case.name for name in names for case in frames.get(name, ()))

    folds = {number: Fold(renamed(fold.train), renamed(fold.val)) for number, fold in listing.folds.by_number.items()}
    return replace(
        listing,
        cases=cases,
        notes=(*listing.notes, *notes),
        problems=(
            *listing.problems,
            *(f"{name}: is both a case and a frame of another. Rename one." for name in twice),
        ),
        folds=replace(listing.folds, by_number=folds),
    )


def masks_by_frame(
    files: Sequence[Path], folder: Path, cases: Sequence[Case], listing: Listing, cache: Path
) -> dict[str, Path]:
    """`masks_by_case`, where one file may hold the masks of all of a scan's frames."""
    scans = grouped((case for case in cases if is_frame_link(case.images[0])), lambda case: _scan_of(case).name)
    if not scans or not any(map(may_have_frames, files)):
        return masks_by_case(files, folder, cases, listing)
    wanted, known = (tuple(dict.fromkeys(map(_scan_of, some))) for some in (cases, listing.cases))
    masks = masks_by_case(files, folder, wanted, replace(listing, cases=known))
    for name, frames in scans.items():
        mask, count = masks.pop(name), _cached_frames(_scan_of(frames[0]), cache)[0]
        if (found := read_file(mask, as_mask=True).frames) != count:
            raise UserError(f"{mask}: has {found} frame(s), but the scan {name} has {count}.")
        links = link_frames(mask, content_digest(mask), [linked_frame(case.images[0]) for case in frames], cache)
        masks |= {case.name: link for case, link in zip(frames, links, strict=True)}
    return masks


def _scan_of(case: Case) -> Case:
    if not is_frame_link(case.images[0]):
        return case
    images, labels = (tuple(linked_file(Path(one)) for one in links) for links in (case.images, case.labels))
    return Case(case.name.rpartition("_frame")[0], images, labels)


def _frame_cases(case: Case, drawn: Sequence[int], cache: Path) -> list[Case]:
    if not drawn:
        return []

    def links(source: Source) -> list[Any]:
        paths = link_frames(Path(source), content_digest(source), drawn, cache)
        return [replace(source, path=path) if isinstance(source, Annotation) else path for path in paths]

    images, labels = (zip(*map(links, sources), strict=True) for sources in (case.images, case.labels))
    whole = replace(case, group=case.group or case.name, patient=case.patient or case.name)
    return [
        replace(whole, name=f"{case.name}_frame{index:02}", images=own_images, labels=own_labels)
        for index, own_images, own_labels in zip(drawn, images, labels, strict=True)
    ]


def _cached_frames(case: Case, cache: Path) -> tuple[int, list[int]]:
    path = cache / f"{digest(VERSION, content_digest(case.images), content_digest(case.labels))}.json"
    with suppress(OSError, ValueError):
        count, drawn = json.loads(path.read_bytes())
        return count, drawn
    write_json(path, found := _frames(case))
    return found


def _frames(case: Case) -> tuple[int, list[int]]:
    """How many frames the case has and which are drawn. Where none is, the structures are absent from them all."""
    counts, drawn = set(), set()
    for label in (read_file(Path(source), as_mask=True) for source in case.labels):
        counts.add(1 if _is_one_hot(label) else label.frames)
        drawn |= {index for index in range(label.frames) if _is_drawn(frame_of(label, index).array)}
    count = min(counts)
    if count == 1 or len(counts) > 1 or any(read_file(path).frames != count for path in case.images):
        return 1, []
    return count, sorted(drawn or range(count))


def _is_drawn(values: np.ndarray) -> bool:
    """Whether it has more than a background, which need not be 0 or grey."""
    return any(bool(np.ptp(np.nan_to_num(channel))) for channel in values)


def _is_one_hot(label: Scan) -> bool:
    """A volume for each class, beside an image of as many contrasts. Over time, a structure overlaps itself."""
    if label.is_picture or np.count_nonzero([(volume > 0).any() for volume in label.array]) < 2:
        return False
    return bool(label.array.sum(axis=0, dtype=np.float32).max() <= 1)
