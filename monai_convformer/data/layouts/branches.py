"""Two folders whose files have equal or evidently matching names, whatever the folders are called."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from monai_convformer.data.layouts.entries import Entry, Key, Match, pieces
from monai_convformer.data.layouts.looks import looks_like_mask, spread
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.structures import is_structure, without_mask_words
from monai_convformer.data.layouts.words import IMAGE, MASK, spaced, tokens, whole

_IMAGE = whole(IMAGE)
_MASK = whole(rf"{MASK}|manual|truths?|outlines?|contours?|delineations?|lbls?|msks?")
_MOST_BRANCHES = 12  # more folders side by side are patients


@dataclass
class _Branch:
    """The files below one folder, each with its path from there."""

    name: str
    files: dict[Entry, tuple[str, ...]]

    @cached_property
    def is_called_mask(self) -> bool | None:
        """What the folder's name says or, failing that, the names of all its files."""
        says_mask, says_image = (bool(words.search(spaced(self.name))) for words in (_MASK, _IMAGE))
        if says_mask != says_image:
            return says_mask
        return True if all(_MASK.search(spaced(entry.stem)) for entry in self.files) else None

    @cached_property
    def look_like_masks(self) -> bool:
        return all(looks_like_mask(entry.path) for entry in spread([*self.files]))

    @cached_property
    def by_name(self) -> dict[Key, list[Entry]]:
        return grouped(self.files, lambda entry: pieces("/".join((*self.files[entry], entry.stem))))

    @cached_property
    def by_difference(self) -> tuple[dict[Key, list[Entry]], Key]:
        """The files by what is left without the beginning and the end that all share, and the numbers in those."""
        words = {entry: tokens("/".join((*parts, entry.stem))) for entry, parts in self.files.items()}
        start = _shared_start([*words.values()])
        end = _shared_start([own[len(start) :][::-1] for own in words.values()])
        keys = grouped(words, lambda entry: words[entry][len(start) : len(words[entry]) - len(end)])
        return keys, tuple(filter(str.isdigit, start + end))


def match_branches(
    entries: Sequence[Entry], matches: Mapping[Entry, Match | None], root: Path
) -> tuple[list[Entry], dict[Entry, Match | None]]:
    """The entries and `matches` with the further pairs, of which the closest folders are found first."""
    taken = {entry for mask, match in matches.items() if match for entry in (mask, *match.images)}
    folders = {entry: entry.path.parent.relative_to(root).parts for entry in entries if entry.path != root}
    # Beside folders that pair by the usual rules, a further one is a stray.
    settled = {(e.split, parts[:n]) for e, parts in folders.items() if e in taken for n in range(len(parts) + 1)}
    free = {entry: parts for entry, parts in folders.items() if entry not in taken}
    roles, found = dict[Entry, Entry](), dict[Entry, Match | None]()
    for depth in range(max(map(len, free.values()), default=-1), -1, -1):
        tops = {entry: parts[:depth] for entry, parts in free.items() if len(parts) >= depth and entry not in roles}
        for files in grouped((e for e in tops if (e.split, tops[e]) not in settled), tops.__getitem__).values():
            for masks, images, pairs, structure in _pairs(_branches({entry: free[entry][depth:] for entry in files})):
                roles |= {entry: replace(entry, is_mask=False) for entry in images.files}
                roles |= {entry: replace(entry, is_mask=True, in_mask_folder=True) for entry in masks.files}
                found |= {roles[mask]: Match((roles[image],), structure=structure) for mask, image in pairs.items()}
    entries = [roles.get(entry, entry) for entry in entries]
    return entries, {entry: found.get(entry) or matches.get(entry) for entry in entries if entry.is_mask}


def _shared_start(names: Sequence[Key]) -> Key:
    return tuple(same[0] for same in itertools.takewhile(lambda same: len({*same}) == 1, zip(*names, strict=False)))


def _branches(files: Mapping[Entry, tuple[str, ...]]) -> list[_Branch]:
    """A branch for each subfolder, or for each folder of masks in it, and one each for the images and masks beside."""

    def start(entry: Entry) -> tuple[tuple[str, ...], bool]:
        of_masks = tuple(itertools.takewhile(lambda name: _MASK.search(spaced(name)), files[entry]))
        return of_masks or files[entry][:1], not files[entry] and entry.is_mask

    return [
        _Branch(top[-1] if top else "", {entry: files[entry][len(top) :] for entry in members})
        for (top, _), members in grouped(files, start).items()
    ]


def _pairs(branches: Sequence[_Branch]) -> Iterator[tuple[_Branch, _Branch, dict[Entry, Entry], str]]:
    """Each branch of masks that has one branch of images, with its structure if those images have several."""
    found = []
    for masks in branches if len(branches) <= _MOST_BRANCHES else ():
        others = (other for other in branches if other is not masks)
        least = 1 if _MASK.search(spaced(masks.name)) else 2
        alike = ((images, _named_alike(masks, images)) for images in others)
        fits = [(images, pairs) for images, pairs in alike if len(pairs) >= least and _are(masks, images)]
        if len(fits) == 1:
            found.append((masks, *fits[0]))
    for masks, images, pairs in found:
        names = [without_mask_words(spaced(other.name)) for other, shared, _ in found if shared is images]
        drawn = [image for _, shared, own in found if shared is images for image in own.values()]
        if len(names) > 1 and len(set(drawn)) == len(drawn):
            continue  # structures, or just classes of cases
        are_structures = len(names) > 1 and all(map(is_structure, names))
        yield masks, images, pairs, without_mask_words(spaced(masks.name)) if are_structures else ""


def _named_alike(masks: _Branch, images: _Branch) -> dict[Entry, Entry]:
    """Most of the names are equal or, but for a beginning and an end, all are."""
    numbers = [re.findall(r"\d+", branch.name) for branch in (masks, images)]
    if all(numbers) and numbers[0] != numbers[1]:  # p1 and p2
        return {}
    ours, theirs = masks.by_name, images.by_name
    if 2 * len(ours.keys() & theirs) <= min(len(ours), len(theirs)):
        (ours, own_numbers), (theirs, other_numbers) = masks.by_difference, images.by_difference
        differ = own_numbers and other_numbers and own_numbers != other_numbers
        if len(ours) < 2 or ours.keys() != theirs.keys() or differ:
            return {}
    pairs = {ours[key][0]: theirs[key][0] for key in ours if len(ours[key]) == 1 == len(theirs.get(key, ()))}
    return pairs if all(len({mask.split, image.split} - {None}) < 2 for mask, image in pairs.items()) else {}


def _are(masks: _Branch, images: _Branch) -> bool:
    """Whether those are the masks and these the images: by their names or, if neither is called masks, their looks."""
    if masks.is_called_mask is False or (images.is_called_mask and not masks.is_called_mask):
        return False
    if masks.is_called_mask and not images.is_called_mask:
        return images.is_called_mask is False or not images.look_like_masks
    return masks.look_like_masks and not images.look_like_masks
