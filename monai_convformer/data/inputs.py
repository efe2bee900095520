"""The scans to predict, each with an output name of its own."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

from monai_convformer.data.channels import channel_names, path_words
from monai_convformer.data.layouts.causes import each_cause_once
from monai_convformer.data.layouts.description import read_description
from monai_convformer.data.layouts.entries import Entry, describe
from monai_convformer.data.layouts.folders import images_of
from monai_convformer.data.layouts.lists import csv_rows, json_rows
from monai_convformer.data.layouts.pairing import channel_sets, grouped
from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.layouts.tools.bids import without_data_type
from monai_convformer.data.layouts.walk import list_tree, stem_of
from monai_convformer.data.layouts.words import folded
from monai_convformer.utils.errors import UserError, refuse


@dataclass(frozen=True)
class Input:
    """One scan, as a file or DICOM series per channel. `name` is its output's relative path, without a suffix."""

    images: tuple[Path, ...]
    name: str


def find_inputs(
    input: str | Path | Iterable[str | Path],
    *,
    channels: int = 1,
    words: Sequence[str] = (),
    exclude: Path | None = None,
) -> list[Input]:
    """List the scans in a file, a DICOM series, a folder of either, a CSV file or a datalist, or in several.

    Args:
        input: a missing entry of a longer list is returned, so that it fails alone when it is read.
        channels: above 1, files that differ only in a channel ending (`_0001`, `_flair`) make one scan.
        words: so do files whose paths differ only in these: a task's `channel_names`.
        exclude: a subfolder that is not searched: the one that the outputs go to.
    """
    texts = [input] if isinstance(input, str | Path) else list(input)
    if not texts or "" in texts:
        raise UserError("The input is empty. Give an image, a DICOM series' folder, or a folder of either.")
    given = list(dict.fromkeys(Path(os.path.abspath(Path(text).expanduser())) for text in texts))  # noqa: PTH100
    if len(given) == 1 and not given[0].exists():
        raise UserError(f"The input {given[0]} does not exist.")
    homes: dict[Path, Path] = {}  # each scan, and the folder from which its name starts
    listed: dict[tuple[Path, ...], Path] = {}
    for path in given:
        if path.suffix.lower() in (".csv", ".tsv", ".json") and path.is_file():
            listed |= _listed(path)
        else:
            for scan in _images_in(path, exclude) if path.is_dir() else [path]:
                homes.setdefault(scan, path.parent if scan == path else path)
    if not homes and not listed:
        raise UserError(f"Found no image file or DICOM series in {', '.join(map(str, given))}.")
    scans = [(images, _stem(images)) for images in dict.fromkeys([*listed, *_scans([*homes], channels, words)])]
    homes |= {images[0]: home for images, home in listed.items()}
    scans = _without_first_channel(scans)
    names = _names([(images[0], stem) for images, stem in scans], homes)
    return [Input(images, name) for (images, _), name in zip(scans, names, strict=True)]


def _listed(path: Path) -> dict[tuple[Path, ...], Path]:
    """The images of every row, whatever its split and labels, with the folder that they share."""
    findings = Findings(path.parent)
    is_json = path.suffix.lower() == ".json"
    rows = json_rows(read_description(path), path, findings) if is_json else csv_rows(path, findings, labelled=False)
    refuse(each_cause_once(findings.problems))
    top = Path(os.path.commonpath([row.images[0].parent for row in rows] or [path]))
    return dict.fromkeys((row.images for row in rows), top)


def _images_in(folder: Path, exclude: Path | None) -> list[Path]:
    return [path for path in images_of(list_tree(folder, exclude)) if not path.name.lower().endswith(".seg.nrrd")]


def _scans(paths: Sequence[Path], channels: int, names: Sequence[str]) -> list[tuple[Path, ...]]:
    """Each scan's files. One that lacks a channel is returned too, to be refused when it is read."""
    entries = describe(paths, Path(os.path.commonpath([path.parent for path in paths]))) if paths else []
    sets: dict[Entry, list[Entry]] = {}
    for files in channel_sets(entries).values() if channels > 1 else ():
        # frame_0001.jpg, frame_0002.jpg, ... are a colour model's separate pictures.
        endings = [file.channel[1] for file in files]
        numbered = endings == [f"{number:04}" for number in range(channels)]
        if len(set(endings)) == len(files) > 1 and (numbered or not endings[0].isdigit()):
            sets |= dict.fromkeys(files, files)
    for files in _named_sets(entries, names):
        # A modality that the model did not learn goes with them, and is not read.
        sets |= dict.fromkeys([other for file in files for other in sets.get(file, [file])], files)
    return [
        tuple(file.path for file in sets.get(entry, [entry]))
        for entry in entries
        if sets.get(entry, [entry])[0] == entry
    ]


def _named_sets(entries: Sequence[Entry], names: Sequence[str]) -> list[list[Entry]]:
    """Files whose paths differ only in the words `names`, in that order."""
    sets: dict[tuple[str, ...], list[tuple[str, Entry]]] = defaultdict(list)
    for entry in entries if not all(re.fullmatch(r"00\d\d", name) for name in names) else ():
        words = path_words(without_data_type(entry.path))
        if places := [index for index, word in enumerate(words) if word in names]:
            name = words[places[-1]]
            # A number may also be the case's own. A word may be in both the folder and the file.
            own = places[-1:] if name.isdigit() else places
            sets[tuple("" if index in own else word for index, word in enumerate(words))].append((name, entry))
    complete = (dict(files) for files in sets.values() if sorted(name for name, _ in files) == sorted(names))
    return [[files[name] for name in names] for files in complete]


def _stem(images: Sequence[Path]) -> str:
    """The first file's, without the word that tells it from the other channels."""
    stem, names = stem_of(images[0]), channel_names(images)
    return re.sub(rf"(?:^|[ _.-]+){re.escape(names[0])}$", "", stem, flags=re.IGNORECASE) if names else stem


def _without_first_channel(scans: Sequence[tuple[tuple[Path, ...], str]]) -> list[tuple[tuple[Path, ...], str]]:
    """nnU-Net's `a_0000` is `a`, unless it is the first of `a_0001`, `a_0002`, ... in its folder."""

    @cache
    def counted(folder: Path) -> set[str]:
        numbered = (re.fullmatch(r"(.*)_(?!0000)\d{4}", stem_of(path)) for path in folder.glob("*"))
        return {found[1] for found in numbered if found}

    def short(images: tuple[Path, ...], stem: str) -> str:
        case = stem.removesuffix("_0000")
        return case if len(images) == 1 and case and case != stem and case not in counted(images[0].parent) else stem

    return [(images, short(images, stem)) for images, stem in scans]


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
