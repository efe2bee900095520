"""Pairing images with masks by their keys, never by their order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from monai_convformer.data.files.sources import Annotation
from monai_convformer.data.layouts.entries import Entry, Key, Match, joined, pieces
from monai_convformer.data.layouts.records import Case, Findings, Side
from monai_convformer.data.layouts.structures import match_structures
from monai_convformer.data.layouts.words import folded, whole

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_NEVER_LABELLED = whole("unlabell?ed|4d")
_USE_A_LIST = "rename or remove files, or list the pairs in a CSV file"


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def channel_sets(images: Iterable[Entry]) -> dict[Key, list[Entry]]:
    """Files that differ only in their channel ending, in the order of those endings, under the key that they share."""
    files = sorted((image for image in images if image.channel[1]), key=lambda image: image.channel[1])
    return grouped(files, lambda image: image.key_of(image.channel[0]))


def match_masks(entries: Sequence[Entry]) -> dict[Entry, Match | None]:
    """For each mask, the images found by the strictest rule that finds any."""
    images = [entry for entry in entries if not entry.is_mask]
    masks = [entry for entry in entries if entry.is_mask]
    by_key = grouped(images, lambda image: image.key)
    by_place = grouped(images, lambda image: image.place)
    channels = channel_sets(images)
    one_folder_up = defaultdict(list)
    for image in images:
        for key in {joined(place, pieces(image.stem)) for place in _shortened(image.place)}:
            one_folder_up[key].append(image)

    def find(mask: Entry) -> Match | None:
        own, first = pieces(mask.stem), pieces(mask.unnumbered)
        keys = [joined(mask.place, names) for names in (own, first, ("_".join(own),), ("-".join(own),))]
        for key in keys:
            if key in by_key:
                # `a` and `a_seg` are two images where both have a namesake among the masks.
                namesakes = [image for image in by_key[key] if folded(image.stem) == folded(mask.stem)]
                return Match(tuple(namesakes or by_key[key]))
            if key in channels:
                return Match(tuple(channels[key]), as_channels=True)
        found = by_place.get(mask.place) if mask.key == mask.place else None  # a bare label.nii.gz
        if not found and mask.in_mask_folder:
            found = one_folder_up.get(keys[0]) or one_folder_up.get(keys[1])  # CXR_png/ beside masks/
        return Match(tuple(found)) if found else None

    matches = {mask: find(mask) for mask in masks}
    sets = {key: files for key, files in channels.items() if len(files) > 1 or not files[0].channel[1].isdigit()}
    sets |= {key: files for key, files in channels.items() if files[0].channel[1] == "0000"}
    scans = [(key, Match(tuple(files), as_channels=True)) for key, files in sets.items()]
    in_sets = {file for files in sets.values() for file in files}
    scans += [(image.key, Match((image,))) for image in images if image not in in_sets]
    return matches | match_structures([mask for mask in masks if not matches[mask]], scans)


def pair(matches: Mapping[Entry, Match | None], findings: Findings) -> list[Case]:
    """The cases that pair beyond doubt. Every other mask is named in a problem."""
    cases: dict[Match, Case] = {}
    for match, masks in grouped(matches, lambda mask: matches[mask]).items():
        if match is None:
            findings.problems += [
                f"{findings.show(mask.path)}: a mask without an image of the same name. Add the image or remove it."
                for mask in masks
            ]
        elif len({image.channel[1] if match.as_channels else "" for image in match.images}) < len(match.images):
            findings.problems.append(
                f"{findings.show(*(mask.path for mask in masks))}: could belong to any of "
                f"{findings.show(*(image.path for image in match.images))}; {_USE_A_LIST}."
            )
        else:
            named = [(mask, found.structure) for mask in masks if (found := matches[mask])]
            if joinable(match.images[0], named, findings):
                cases[match] = as_case(match.images, named, match.as_channels)
    return [cases[match] for match in _with_the_usual_channels(list(cases), findings)]


def as_case(images: Sequence[Entry], masks: Sequence[tuple[Entry, str]], as_channels: bool) -> Case:
    """Each mask comes with its structure, which is empty for a label map."""
    first, ordered = images[0], sorted(masks, key=lambda mask: (folded(mask[1]), mask[0].stem))
    labels = tuple(Annotation(mask.path, structure) if structure else mask.path for mask, structure in ordered)
    paths = tuple(image.path for image in images)
    return Case(first.case_name(as_channels), paths, labels, first.split or masks[0][0].split)


def joinable(image: Entry, masks: Sequence[tuple[Entry, str]], findings: Findings) -> bool:
    """Whether the label, or else each structure, has one mask and its numbered sequels. Others may be other raters'."""
    series = {(structure, mask.path.parent, folded(mask.unnumbered)) for mask, structure in masks}
    structures = {structure for _, structure in masks}
    distinct = len({(structure, folded(mask.stem)) for mask, structure in masks}) == len(masks)
    if distinct and len(series) == (len(structures) if all(structures) else 1):
        return True
    findings.problems.append(
        f"{findings.show(image.path)}: has several masks, {findings.show(*(mask.path for mask, _ in masks))}. Keep "
        "one, name each for its structure (NAME_liver_mask), or number the parts of one (NAME_mask, NAME_mask_1)."
    )
    return False


def _shortened(place: Key) -> Iterator[Key]:
    return (place[:index] + place[index + 1 :] for index in range(len(place)))


def _with_the_usual_channels(matches: list[Match], findings: Findings) -> list[Match]:
    """A missing modality would move the others into the wrong channels."""
    if all(len(match.images) == 1 for match in matches):
        return matches
    endings = [tuple(image.channel[1] for image in match.images) for match in matches]
    usual = max(Counter(endings).items(), key=lambda item: (item[1], len(item[0])))[0]
    findings.problems += [
        f"{findings.show(*(image.path for image in match.images))}: other cases have the channels "
        f"{', '.join(usual) or 'in one file'}. Every case needs the same ones."
        for match, own in zip(matches, endings, strict=True)
        if own != usual
    ]
    return [match for match, own in zip(matches, endings, strict=True) if own == usual]


def check_unpaired(images: Sequence[Entry], labelled: Iterable[Side | None], findings: Findings) -> None:
    """Name each of the `images`, which have no mask, in a problem or a note. The `labelled` splits have masks."""
    labelled = {None, "train", *labelled}
    held_back, extras = [], []
    for image in images:
        if image.split not in labelled:
            held_back.append(image.path)
        elif _NEVER_LABELLED.search(" ".join(image.key)):
            extras.append(image.path)
        else:
            findings.problems.append(f"{findings.show(image.path)}: an image without a mask. Add one or move it away.")
    findings.left_out(held_back, "no image of that split has a mask")
    findings.left_out(extras, "4D series and images marked as unlabelled have no masks")
