"""The order of an image's channel files. A list may train in any order, while a folder is read alphabetically."""

from collections.abc import Sequence
from pathlib import Path

from monai_convformer.data.layouts.entries import describe
from monai_convformer.utils.errors import UserError


def channel_ending(path: str | Path) -> str:
    """`flair` for `a_flair.nii.gz`, `0001` for `a_0001.nii.gz`, and otherwise nothing."""
    return describe([Path(path)], Path(path).parent)[0].channel[1]


def channel_names(paths: Sequence[str | Path]) -> tuple[str, ...]:
    """The endings of several files, where they tell the files apart."""
    endings = tuple(map(channel_ending, paths)) if len(paths) > 1 else ()
    return endings if all(endings) and len(set(endings)) == len(endings) else ()


def in_order(paths: Sequence[str | Path], names: Sequence[str]) -> list[str | Path]:
    """`paths` in the order of `names`. Files without endings, and numbered ones, are taken as they come."""
    found = channel_names(paths)
    if names and sorted(found) == sorted(names):
        return [paths[found.index(name)] for name in names]
    if names and found and not all(map(str.isdigit, found)):
        raise UserError(
            f"{paths[0]}: has the channels {', '.join(found)}, but the task's are {', '.join(names)}. "
            "End the files' names with those, or with _0000, _0001, ... in that order."
        )
    return list(paths)
