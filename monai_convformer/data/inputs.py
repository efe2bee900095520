"""The scans to predict, each with an output name of its own."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from monai_convformer.data.layouts.entries import Entry, describe
from monai_convformer.data.layouts.pairing import channel_sets, grouped, match_masks
from monai_convformer.data.layouts.walk import stem_of, walk
from monai_convformer.data.layouts.words import SEPARATORS, folded
from monai_convformer.utils.errors import UserError


@dataclass(frozen=True)
class Input:
    """One scan, as a file or DICOM series per channel. `name` is its output's relative path, without a suffix."""

    images: tuple[Path, ...]
    name: str


def find_inputs(
    input: str | Path | Iterable[str | Path], *, channels: int = 1, exclude: Path | None = None
) -> list[Input]:
    """List the scans in a file, a DICOM series' folder, a folder of either, or a list of those.

    Args:
        input: a missing entry of a longer list is returned, so that it fails alone when it is read.
        channels: above 1, files that differ only in a channel ending (`_0001`, `_flair`) make one scan.
        exclude: a subfolder that is not searched: the one that the outputs go to.
    """
    texts = [input] if isinstance(input, str | Path) else list(input)
    if not texts or "" in texts:
        raise UserError("The input is empty. Give an image, a DICOM series' folder, or a folder of either.")
    given = list(dict.fromkeys(Path(os.path.abspath(Path(text).expanduser())) for text in texts))  # noqa: PTH100
    if len(given) == 1 and not given[0].exists():
        raise UserError(f"The input {given[0]} does not exist.")
    homes: dict[Path, Path] = {}  # each scan, and the folder from which its name starts
    for path in given:
        for scan in _images_in(path, exclude) if path.is_dir() else [path]:
            homes.setdefault(scan, path.parent if scan == path else path)
    if not homes:
        raise UserError(f"Found no image file or DICOM series in {', '.join(map(str, given))}.")
    scans = _scans(list(homes), channels)
    names = _names([(images[0], stem) for images, stem in scans], homes)
    return [Input(images, name) for (images, _), name in zip(scans, names, strict=True)]


def _images_in(folder: Path, exclude: Path | None) -> list[Path]:
    entries = describe(walk(folder, exclude), folder)
    masks = {mask for mask, match in match_masks(entries).items() if match}
    return [entry.path for entry in entries if entry not in masks and not entry.path.name.lower().endswith(".seg.nrrd")]


def _scans(paths: Sequence[Path], channels: int) -> list[tuple[tuple[Path, ...], str]]:
    """Each scan's files and stem. One that lacks a channel is returned too, to be refused when it is read."""
    entries = describe(paths, Path(os.path.commonpath([path.parent for path in paths])))
    sets: dict[Entry, list[Entry]] = {}
    for files in channel_sets(entries).values() if channels > 1 else ():
        # frame_0001.jpg, frame_0002.jpg, ... are a colour model's separate pictures.
        endings = [file.channel[1] for file in files]
        numbered = endings == [f"{number:04}" for number in range(channels)]
        if len(set(endings)) == len(files) > 1 and (numbered or not endings[0].isdigit()):
            sets |= dict.fromkeys(files, files)
    return [
        (tuple(file.path for file in sets[entry]), entry.channel[0].rstrip(SEPARATORS))
        if entry in sets
        else ((entry.path,), stem_of(entry.path))
        for entry in entries
        if entry not in sets or sets[entry][0] == entry
    ]


def _names(scans: Sequence[tuple[Path, str]], homes: dict[Path, Path]) -> list[str]:
    """Each scan's path from its home. Namesakes gain the folders, then the suffix, then a number, that part them."""

    def name(path: Path, stem: str, home: Path) -> str:
        parts = (*path.parent.relative_to(home).parts, stem if stem.strip(".") else "")
        return "/".join(filter(None, parts)) or path.parent.name or "scan"

    names = [name(path, stem, homes[path]) for path, stem in scans]
    for clash in _clashes(names):
        top = Path(os.path.commonpath([homes[scans[index][0]] for index in clash]))
        for index in clash:
            names[index] = name(*scans[index], top)
    for clash in _clashes(names):
        for index in clash:
            path = scans[index][0]
            names[index] += path.name[len(stem_of(path)) :].replace(".", "_")
    taken = set(map(folded, names))
    for clash in _clashes(names):
        for index in clash[1:]:
            names[index] = next(new for number in count(2) if folded(new := f"{names[index]}_{number}") not in taken)
            taken.add(folded(names[index]))
    return names


def _clashes(names: Sequence[str]) -> list[list[int]]:
    return [same for same in grouped(range(len(names)), lambda index: folded(names[index])).values() if len(same) > 1]
