"""What a path says about its file: image or mask, which split, which case, which channel."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from monai_convformer.data.layouts.records import Side
from monai_convformer.data.layouts.walk import stem_of
from monai_convformer.data.layouts.words import IMAGE, MASK, MODALITY, SEPARATORS, SIDES, folded, spaced, whole

Key = tuple[str, ...]

_IMAGE, _MASK, _ROLE, _SIDE = map(whole, (IMAGE, MASK, f"{IMAGE}|{MASK}", "|".join(SIDES)))
# Beside a role or a split these say nothing: ISIC-2017_Training_Data goes with ISIC-2017_Training_Part1_GroundTruth.
_STRUCTURE = whole(rf"{IMAGE}|{MASK}|{'|'.join(SIDES)}|data|dataset|set|inputs?|part\d|task\d(?:-\d)?")
_DECATHLON = re.compile(r"(images|labels)(tr|va|val|ts)", re.IGNORECASE)
_DECATHLON_SIDES = {"tr": "train", "va": "val", "val": "val", "ts": "test"}
_CHANNEL = re.compile(rf"(?:^|[ _-])({MODALITY})$|_(00\d\d)$", re.IGNORECASE)
_ENDS_AS_MASK = re.compile(rf"(?:{MASK})$|[ _-](?:{MASK})[ _-]?\d$", re.IGNORECASE)
_NUMBERED_MASK = re.compile(rf"(.+[ _.-](?:{MASK}))[ _-]?\d{{1,2}}", re.IGNORECASE)
_IMAGE_ENDING = re.compile(rf"(?:^|[ _-])(?:{IMAGE})$", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    """A file or series, with what its path says. An image and its mask have equal keys."""

    path: Path
    stem: str
    is_mask: bool
    in_mask_folder: bool
    in_image_folder: bool
    split: Side | None
    folders: tuple[str, ...]  # as spelled, without those that only give a role or a split
    place: Key  # the split and the folders, without the words that differ between an image and its mask

    @property
    def key(self) -> Key:
        return self.key_of(self.stem)

    def key_of(self, stem: str) -> Key:
        return joined(self.place, pieces(stem))

    @property
    def channel(self) -> tuple[str, str]:
        """The stem without its channel ending (`_0001`, `_flair`), and that ending, which may be empty."""
        match = _CHANNEL.search(self.stem)
        return (self.stem[: match.start()], folded(match[1] or match[2])) if match else (self.stem, "")

    @property
    def unnumbered(self) -> str:
        """The stem without the number that marks a further mask of one image: `a_mask` for `a_mask_1`."""
        match = _NUMBERED_MASK.fullmatch(self.stem)
        return match[1] if match else self.stem

    def case_name(self, without_channel: bool) -> str:
        stem = _IMAGE_ENDING.sub("", self.channel[0] if without_channel else self.stem)
        return "/".join(joined(self.folders, (stem,))) or self.stem


@dataclass(frozen=True)
class Match:
    """The image files that a mask's name points to, and the structure that it is named for."""

    images: tuple[Entry, ...]
    as_channels: bool = False
    structure: str = field(default="", compare=False)


def describe(paths: Sequence[Path], root: Path) -> list[Entry]:
    """Read each path below the folders that all of them share, whose names (`Dataset_BUSI_with_GT`) would mislead."""
    parents = [
        path.parent.relative_to(root).parts if path != root and path.is_relative_to(root) else () for path in paths
    ]
    wrapping = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*parents, strict=False))]
    sides = [folder.split for folder in map(_folder, wrapping) if folder.split == "train" or not folder.rest]
    split = next(filter(None, reversed(sides)), None)
    entries = [_entry(path, parent[len(wrapping) :], split) for path, parent in zip(paths, parents, strict=True)]
    # Where the masks have a folder of their own, what is in the images' folder is an image, whatever it is called.
    apart = {entry.split for entry in entries if entry.in_mask_folder and not entry.in_image_folder}
    return [
        replace(entry, is_mask=False, in_mask_folder=False) if entry.in_image_folder and entry.split in apart else entry
        for entry in entries
    ]


def side_of(name: str) -> Side | None:
    """The split that a name gives, if it gives just one."""
    sides = {SIDES[word.lower()] for word in _SIDE.findall(spaced(name))}
    return sides.pop() if len(sides) == 1 else None


def pieces(stem: str) -> Key:
    """What is left of a stem around its role words."""
    return tuple(filter(None, (piece.strip(SEPARATORS) for piece in _ROLE.split(folded(stem)))))


def joined(folders: Key, names: Key) -> Key:
    """One path of both, in which `patient1/patient1` is `patient1`."""
    names = tuple(filter(None, names))
    return folders + (names[1:] if folders and names[:1] == folders[-1:] and not names[0].isdigit() else names)


@dataclass(frozen=True)
class _Folder:
    name: str
    is_mask: bool | None
    split: Side | None
    rest: str


@lru_cache(maxsize=256)
def _folder(name: str) -> _Folder:
    decathlon = _DECATHLON.fullmatch(name)
    text = f"{decathlon[1]} {_DECATHLON_SIDES[decathlon[2].lower()]}" if decathlon else spaced(name)
    is_mask = True if _MASK.search(text) else False if _IMAGE.search(text) else None
    rest = name
    if _SIDE.search(text) or is_mask is not None:
        rest = "_".join(filter(None, (piece.strip(SEPARATORS) for piece in _STRUCTURE.split(text))))
    return _Folder(name, is_mask, side_of(text), folded(rest))


def _entry(path: Path, parents: Sequence[str], split: Side | None) -> Entry:
    # Unzipping often repeats a folder inside itself.
    folders = [_folder(name) for name in dict.fromkeys(parents)]
    # The innermost split counts, but test/BraTS20_Training_001 is a test case.
    for folder in sorted(folders, key=lambda folder: not folder.name[-1].isdigit()):
        split = folder.split or split
    role = next((folder.is_mask for folder in reversed(folders) if folder.is_mask is not None), None)
    stem = path.name[: -len(".nrrd")] if path.name.lower().endswith(".seg.nrrd") else stem_of(path)
    # In a folder of images, seg_001 is just a name; 001_seg is still a mask.
    is_mask = bool(role or (_MASK.search(stem) and (role is None or _ENDS_AS_MASK.search(stem))))
    named = [f for f in folders if f.rest and (f.name[-1].isdigit() or (f.is_mask is None and f.split is None))]
    place = tuple(filter(None, (split, *(folder.rest for folder in folders))))
    among_images = any(f.is_mask is False and not f.rest for f in folders) or (role is False and not named)
    return Entry(path, stem, is_mask, bool(role), among_images, split, tuple(folder.name for folder in named), place)
