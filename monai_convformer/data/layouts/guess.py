"""The likeliest pairs of a folder that leaves doubt, for its owner to check."""

import csv
import io
import itertools
import math
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from monai_convformer.data.layouts.entries import Entry, Match
from monai_convformer.data.layouts.looks import looks_like_mask
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.records import Listing
from monai_convformer.data.layouts.structures import is_structure, without_mask_words
from monai_convformer.data.layouts.words import tokens
from monai_convformer.utils.errors import MOST_SHOWN
from monai_convformer.utils.storage import digest

Guess = tuple[dict[str, str], ...]  # the rows of a CSV file

_MOST_KINDS = 12  # of names, of each of which one file is opened
_COMMON = 200  # a word that more images have than this finds none of them


def best_guess(entries: Sequence[Entry], matches: Mapping[Entry, Match | None]) -> Guess:
    """A row for each image that a mask may belong to. Its note says what was chosen among."""
    owners = {mask: match for mask, match in matches.items() if match}
    paired = {image for match in owners.values() for image in match.images}
    masks = _masks([entry for entry in entries if entry not in owners and entry not in paired])
    images = [entry for entry in entries if entry not in owners and entry not in masks]
    # Where every mask has been told by its name, one that is left over can only belong to an image that is, too.
    named = {mask for mask in masks if mask.is_mask and owners}
    nearest = _nearest(masks - named, images) | _nearest(named, [image for image in images if image not in paired])
    everyone = owners | nearest
    cases = grouped(sorted(everyone, key=lambda mask: mask.path), everyone.__getitem__)
    names = {mask: match.structure or _own_words(mask, match.images[0]) for mask, match in everyone.items()}
    several = [[names[mask] for mask in own] for own in cases.values() if len(own) > 1]
    by_structure = bool(several) and all(map(is_structure, names.values()))
    by_structure &= all(len(set(own)) == len(own) for own in several)

    rows = []
    for match, own in cases.items():
        kinds = {image.channel[1] or image.path.parent for image in match.images}
        channels = match.images if len(kinds) == len(match.images) else match.images[:1]
        labels = (
            own if by_structure or len({mask.unnumbered for mask in own}) == 1 < len({m.stem for m in own}) else own[:1]
        )
        row = {f"image_{n}" if n > 1 else "image": str(image.path) for n, image in enumerate(channels, 1)}
        for number, mask in enumerate(labels, 1):
            row[f"{names[mask]}_mask" if by_structure else f"label_{number}" if number > 1 else "label"] = str(
                mask.path
            )
        unused = [entry.path.name for entry in (*match.images, *own) if entry not in (*channels, *labels)]
        notes = ["Paired by similar names."] * (own[0] in nearest) + [f"Not used: {', '.join(unused)}."] * bool(unused)
        rows.append(row | {"split": match.images[0].split or own[0].split or "", "note": " ".join(notes)})
    columns = sorted({key: 0 for row in rows for key in row}, key=lambda key: (key == "note", key == "split"))
    return tuple({column: row.get(column, "") for column in columns} for row in rows)


def with_saved_guess(listing: Listing, folder: Path) -> Listing:
    """The listing with a problem that points to its guess. That is never written into the dataset or over a file."""
    if not listing.guess:
        return listing
    table = csv.DictWriter(text := io.StringIO(), [*listing.guess[0]])
    table.writeheader()
    table.writerows(listing.guess)
    content = text.getvalue().encode("utf-8-sig", errors="replace")  # the mark is for Excel
    if folder.resolve().is_relative_to(listing.root.resolve()):
        folder = Path(tempfile.mkdtemp())
    path = folder / f"pairs-{digest(content)[:8]}.csv"
    with suppress(FileExistsError), path.open("xb") as file:
        file.write(content)
    advice = (
        f"The likeliest pairs ({len(listing.guess)}) are in {path}. Check and correct a copy of it, and give that "
        "as --dataset_dir."
    )
    shown = MOST_SHOWN - 1
    return replace(listing, problems=(*listing.problems[:shown], advice, *listing.problems[shown:]))


def _masks(entries: Sequence[Entry]) -> set[Entry]:
    """Files that are named alike but for their numbers are of one kind."""
    kinds = grouped(entries, lambda entry: re.sub(r"\d+", "", str(entry.path)))
    looks = [looks_like_mask(files[0].path) if len(kinds) <= _MOST_KINDS else None for files in kinds.values()]
    return {
        entry
        for files, look in zip(kinds.values(), looks, strict=True)
        for entry in files
        if (entry.is_mask if look is None else look)
    }


def _nearest(masks: set[Entry], images: Sequence[Entry]) -> dict[Entry, Match]:
    """For each mask, the image with which it shares the rarest words, if one stands out."""
    having = defaultdict(list)
    for image in images:
        for word in _words(image):
            having[word].append(image)
    nearest = {}
    for mask in masks:
        scores: Counter[Entry] = Counter()
        for word in _words(mask):
            for image in having[word] if len(having[word]) <= min(_COMMON, len(images) - 1) else ():
                if image.split == mask.split or None in (image.split, mask.split):
                    scores[image] += round(1000 * math.log(len(images) / len(having[word])))
        best = scores.most_common(2)
        if best and (len(best) == 1 or best[0][1] > best[1][1]):
            nearest[mask] = Match((best[0][0],))
    return nearest


def _words(entry: Entry) -> set[str]:
    """Its folders, and its name's words, each also with the one before it, which tells `1_2` from `2_1`."""
    words, folders = tokens(entry.stem), map(tokens, entry.folders)
    return {*words, *map(" ".join, (*itertools.pairwise(words), *folders))}


def _own_words(mask: Entry, image: Entry) -> str:
    shared = {word for part in image.path.parts for word in re.split(r"[ _.-]", part)}
    words = (word for word in re.split(r"[ _.-]", mask.stem) if word not in shared)
    return without_mask_words("_".join(words))
