"""Masks that hold one structure each, and are named for it by their file or folder."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from monai_convformer.data.layouts.entries import Entry, Key, Match, joined, pieces
from monai_convformer.data.layouts.words import IMAGE, MASK, NOT_A_PERSON, SEPARATORS, SIDES, folded, spaced, whole

_MASK, _ROLE = whole(MASK), whole(f"{IMAGE}|{MASK}")
# Who drew a mask, or which version it is: two such masks show the same thing.
_VERSION = whole(
    r"(?:rat|read|observ|review|grad|label+|us)ers?|annotators?|experts?|doctors?|radiologists?|consensus|staple|"
    r"manual|auto(?:matic)?|pred(?:s|icted|ictions?)?|old|new|final|draft|corrected|edited|copy|backup|original|raw|"
    r"resized|resampled|binary|colou?r(?:ed)?|rgb|overlays?|combined|merged|1st|2nd|3rd|v\d+|version"
)


def is_structure(name: str) -> bool:
    """Whether a name may be a structure's, as opposed to a number, a rater, a version or a batch."""
    other = _VERSION.search(spaced(name)) or NOT_A_PERSON.fullmatch(name) or name.lower() in SIDES
    return not other and bool(re.search(r"[^\W\d_]", name))


def without_mask_words(name: str) -> str:
    return "_".join(filter(None, (piece.strip(SEPARATORS) for piece in _MASK.split(name))))


def one_spelling(names: Iterable[str]) -> dict[str, str]:
    """For `Left lung` and `left_lung`, whichever is more common."""
    common: dict[Key, str] = {}
    ranked = sorted(Counter(names).items(), key=lambda item: (-item[1], item[0]))
    return {name: common.setdefault(_folded(_words(name)), name) for name, _ in ranked}


def match_structures(masks: Sequence[Entry], scans: Sequence[tuple[Key, Match]]) -> dict[Entry, Match]:
    """The masks whose path is that of one of the `scans` (by their keys) and a structure's name besides."""
    by_key, by_place, by_words = defaultdict(list), defaultdict(list), defaultdict(list)
    for key, scan in scans:
        image = scan.images[0]
        by_key[key].append(scan)
        by_place[image.place].append(scan)
        by_words[image.place, _folded(_words(" ".join(key[len(image.place) :])))].append(scan)
        if key == image.place and key:  # p1/p1_liver_mask beside p1/ct
            by_words[key, _folded(_words(key[-1]))].append(scan)

    def by_affix(mask: Entry) -> Iterator[tuple[list[Match], str]]:
        """`a_liver_mask` and `liver_masks/a`."""
        for index, folder in enumerate(mask.place if mask.in_mask_folder else ()):
            key = joined(mask.place[:index] + mask.place[index + 1 :], pieces(mask.unnumbered))
            spelled = re.findall(re.escape(folder), str(mask.path.parent), re.IGNORECASE)
            yield by_key.get(key, []), spelled[-1] if spelled else folder
        words = _words(_ROLE.sub(" ", mask.unnumbered))
        for length in range(len(words) - 1, 0, -1):
            for own, rest in ((words[:length], words[length:]), (words[-length:], words[:-length])):
                yield by_words.get((mask.place, _folded(own)), []), "_".join(rest)

    affixed, bare = {}, {}
    for mask in masks:
        if found := next(((found, name) for found, name in by_affix(mask) if found), None):
            images = tuple(image for scan in found[0] for image in scan.images)
            affixed[mask] = Match(images, found[0][0].as_channels, found[1])
        elif len(owners := by_key.get(mask.place) or by_place.get(mask.place, [])) == 1:
            bare[mask] = replace(owners[0], structure=without_mask_words(mask.unnumbered))
    matches = _settled(affixed, bare)
    spelling = one_spelling(match.structure for match in matches.values())
    return {mask: replace(match, structure=spelling[match.structure]) for mask, match in matches.items()}


def _settled(affixed: Mapping[Entry, Match], bare: Mapping[Entry, Match]) -> dict[Entry, Match]:
    """Only the names of all masks together tell structures from a mere prefix, from classes of cases and from typos."""
    names = {mask: _folded(_words(match.structure)) for mask, match in {**affixed, **bare}.items()}
    drawn = {(match, names[mask]) for mask, match in bare.items()}
    if len({name for _, name in drawn}) == len(drawn) and not len(drawn) > 1 == len({match for match, _ in drawn}):
        bare = {}  # no name recurs
    # lesion_masks/ is how these masks are called, and may hold label maps.
    alike = {(mask.split, names[mask]) for mask in affixed}
    has_several = len({(match, names[mask]) for mask, match in affixed.items()}) > len(set(affixed.values()))
    if not bare and not has_several:
        is_plain = len(alike) == len({split for split, _ in alike})
        return {m: replace(match, structure="") for m, match in affixed.items() if is_plain and not _counts(match)}
    return {mask: match for mask, match in {**affixed, **bare}.items() if is_structure(match.structure)}


def _counts(match: Match) -> bool:
    """`a_2_mask` is more likely the mask of a missing `a_2` than that of `a`."""
    return match.structure.isdigit()


def _words(name: str) -> Key:
    return tuple(filter(None, re.split(f"[{re.escape(SEPARATORS)}]", name)))


def _folded(words: Key) -> Key:
    return tuple(map(folded, words))
