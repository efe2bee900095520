"""Finding, in a folder that another tool wrote, the mask of each case."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from monai_convformer.data.layouts.entries import Key, pieces
from monai_convformer.data.layouts.records import Case, Listing
from monai_convformer.data.layouts.walk import stem_of
from monai_convformer.data.layouts.words import folded, whole
from monai_convformer.utils.errors import MOST_SHOWN, UserError

_PREDICTED = whole("pred(?:s|icted|ictions?)?|out(?:puts?)?|results?")


def masks_by_case(files: Sequence[Path], folder: Path, cases: Sequence[Case], listing: Listing) -> dict[str, Path]:
    """The one of the `files` in `folder` that belongs to each of `cases`, by case name. Any doubt is refused.

    A file belongs to a case if its path ends as the case's name, image or label does, or the other way round.
    """
    whole_keys, endings = defaultdict(set), defaultdict(set)
    for case in listing.cases:  # all of them, so that the mask of train/a is not taken for that of test/a
        paths = [_parts(path, listing.root) for path in (case.images[0], Path(case.labels[0]))]
        for key in map(_key, (case.name.split("/"), *paths)):
            whole_keys[key].add(case.name)
            for start in range(len(key)):
                endings[key[start:]].add(case.name)

    found: dict[str, list[Path]] = {case.name: [] for case in cases}
    problems = []
    for file in files:
        key = _key(_parts(file, folder))
        shorter = (whole_keys[key[start:]] for start in range(len(key)))
        owners = sorted(filter(found.__contains__, endings[key] or next(filter(None, shorter), set())))
        if len(owners) > 1:
            problems.append(f"{file}: could be the mask of {owners[0]} or of {owners[1]}. Give it the case's folders.")
        for name in owners:
            found[name].append(file)
    problems += [
        f"{name}: has several masks, {masks[0]} and {masks[1]}. Keep one."
        for name, masks in found.items()
        if len(masks) > 1
    ]
    if missing := [name for name, masks in found.items() if not masks]:
        problems.append(
            f"{folder}: has no mask for {len(missing)} of {len(found)} cases, such as {', '.join(missing[:5])}. "
            "A mean without them would mislead. Add masks named after them, empty where the tool found nothing, "
            "or list the cases to score in a CSV file."
        )
    if problems:  # the last says the most
        raise UserError("\n".join(problems[-MOST_SHOWN:]))
    return {name: masks[0] for name, masks in found.items()}


def _parts(path: Path, root: Path) -> list[str]:
    return [*(path.parent.relative_to(root).parts if path.parent.is_relative_to(root) else ()), stem_of(path)]


def _key(parts: Sequence[str]) -> Key:
    """The parts of a path without words such as image, seg and pred, unless nothing else is there."""
    names = ("_".join(piece for rest in _PREDICTED.split(part) for piece in pieces(rest)) for part in parts)
    return tuple(filter(None, names)) or (folded(parts[-1]),)
