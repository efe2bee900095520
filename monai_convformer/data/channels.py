"""The order of an image's channel files. A list may train in any order, while a folder is read alphabetically."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from monai_convformer.data.layouts.entries import describe
from monai_convformer.data.layouts.walk import stem_of
from monai_convformer.data.layouts.words import folded
from monai_convformer.utils.errors import UserError


def channel_ending(path: str | Path) -> str:
    """`flair` for `a_flair.nii.gz`, `0001` for `a_0001.nii.gz`, and otherwise nothing."""
    return describe([Path(path)], Path(path).parent)[0].channel[1]


def channel_names(paths: Sequence[str | Path]) -> tuple[str, ...]:
    """What tells several files apart: their endings or else a word, as in `pre/a.nii` and `post/a.nii`."""
    if len(paths) < 2:
        return ()
    words = [Counter(path_words(Path(path))) for path in paths]
    shared = reduce(Counter.__and__, words)
    own = [own - shared for own in words]
    return _endings(paths) or _distinct([next(iter(word)) if len(word) == 1 else "" for word in own])


def usual_channel_names(images: Sequence[Sequence[Path]]) -> tuple[str, ...]:
    """The endings that most of a dataset's images have, or the words that all have."""
    names = Counter(map(channel_names, images) if images else [()])
    return next(iter(names)) if len(names) == 1 else Counter(map(_endings, images)).most_common(1)[0][0]


def path_words(path: Path) -> list[str]:
    return [word for part in (*path.parent.parts, stem_of(path)) for word in re.split(r"[ _.-]+", folded(part)) if word]


def _endings(paths: Sequence[str | Path]) -> tuple[str, ...]:
    return _distinct([channel_ending(path) for path in paths]) if len(paths) > 1 else ()


def _distinct(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names) if all(names) and len(set(names)) == len(names) else ()


def in_order(paths: Sequence[str | Path], names: Sequence[str]) -> list[str | Path]:
    """`paths` in the order of `names`. Files without endings, and numbered ones, are taken as they come."""
    found = channel_names(paths)
    if names and sorted(found) == sorted(names):
        return [paths[found.index(name)] for name in names]
    if names and _endings(paths) and not all(map(str.isdigit, found)):
        raise UserError(
            f"{paths[0]}: has the channels {', '.join(found)}, but the task's are {', '.join(names)}. "
            "End the files' names with those, or with _0000, _0001, ... in that order."
        )
    return list(paths)
