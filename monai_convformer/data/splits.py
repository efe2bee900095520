"""Seeded splits that keep patients, scans and copies of an image on one side."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from monai_convformer.data.layouts import Case
from monai_convformer.data.layouts.records import Fold, Side
from monai_convformer.data.ties import Ties, joined
from monai_convformer.utils.errors import UserError

FOLDS = 5
NO_TIES = Ties()
SIDES: tuple[Side, ...] = ("train", "val", "test")


@dataclass(frozen=True)
class Split:
    train: tuple[Case, ...]
    val: tuple[Case, ...]
    test: tuple[Case, ...]

    def sides(self) -> dict[str, tuple[Case, ...]]:
        return {"train": self.train, "val": self.val, "test": self.test}

    def names(self) -> dict[str, list[str]]:
        return {side: [case.name for case in cases] for side, cases in self.sides().items()}


def split_cases(
    cases: Iterable[Case],
    seed: int,
    validation_fraction: float,
    fold: int | Fold | None = None,
    folds: int = FOLDS,
    ties: Ties = NO_TIES,
    learned: Collection[str] = (),
) -> Split:
    """Keep the dataset's own splits, and draw validation cases from the training ones where it has none.

    With `fold`, validate on that instead: a given one, or one of `folds` shares of the cases outside the test split.
    The `learned` cases, which a model to fine-tune already knows, validate nothing.
    Each returned case has `split` set to its side.
    """
    cases = sorted(cases, key=lambda case: case.name)
    pool = [case for case in cases if case.split != "test"]
    groups = _shuffled(ties.groups(pool), seed)
    if isinstance(fold, Fold):
        pool, val = [case for case in pool if case.name in fold.train or case.name in fold.val], set(fold.val)
    elif fold is not None:
        val = _fold(groups, fold, folds)
    else:
        val = {case.name for case in pool if case.split == "val" and case.name not in learned}
        unseen = [group for group in groups if not any(name in learned for name in group)]
        val = val or _draw(unseen, validation_fraction * len(pool), len(pool))
    val -= {name for group in groups if any(name in learned for name in group & val) for name in group}
    return Split(
        train=tuple(replace(case, split="train") for case in pool if case.name not in val),
        val=tuple(replace(case, split="val") for case in pool if case.name in val),
        test=tuple(case for case in cases if case.split == "test"),
    )


def recorded_split(cases: Iterable[Case], names: Mapping[str, Collection[str]]) -> Split:
    """The split with the `names` on each side, whatever would be drawn today."""
    cases = sorted(cases, key=lambda case: case.name)
    return Split(*(tuple(replace(case, split=side) for case in cases if case.name in names[side]) for side in SIDES))


def without_leaks(split: Split, ties: Ties) -> tuple[Split, list[str]]:
    """Leave out each copy of an image that a later side also has, with a message. Official splits have such copies."""
    images = joined((case for cases in split.sides().values() for case in cases), ties.copies)
    later: dict[str, Case] = {}
    kept, messages = {}, []
    for side, cases in reversed(split.sides().items()):
        kept[side] = tuple(case for case in cases if images[case.name] not in later)
        for case in cases:
            if twin := later.get(images[case.name]):
                messages.append(
                    f"Left {case.images[0]} out of {side}: the same image is in {twin.split}, {twin.images[0]}."
                )
        later |= {images[case.name]: case for case in kept[side]}
    return Split(**kept), messages


def divided_scans(split: Split, ties: Ties) -> list[str]:
    """The problem with a given split that deals out the slices of its scans. A few alike images prove nothing."""
    cases = {case.name: case for side in split.sides().values() for case in side}
    pairs = [(cases[one], cases[other]) for one, other in ties.neighbours if one in cases and other in cases]
    across = [(one, other) for one, other in pairs if one.split != other.split]
    if len(across) < max(5, 0.5 * min(filter(None, map(len, split.sides().values())), default=0)):
        return []
    one, other = across[0]
    return [
        f"{one.images[0]} in {one.split} and {other.images[0]} in {other.split} look like neighbouring slices "
        f"of one scan, as do {len(across) - 1} more pairs. Keep a scan in one split or, if they are different people, "
        "list the cases in a CSV file with a 'patient' column."
    ]


def _shuffled(groups: Iterable[set[str]], seed: int) -> list[set[str]]:
    """Ordered by a hash: unlike a random generator's, it is the same everywhere."""
    return sorted(groups, key=lambda names: hashlib.sha256(f"{seed}:{min(names)!a}".encode()).digest())


def _draw(groups: Sequence[set[str]], target: float, total: int) -> set[str]:
    """Take each group that brings the count nearer the target, and at least one if it is over 0, but never all."""
    if not groups or len(groups[0]) == total or not target:
        return set()
    val: set[str] = set()
    for group in groups:
        if len(val) + len(group) / 2 <= target and len(val) + len(group) < total:
            val |= group
    return val or min(groups, key=len)


def _fold(groups: Sequence[set[str]], fold: int, folds: int) -> set[str]:
    if folds < 2 or fold not in range(folds):
        raise UserError(f"The fold must be from 0 to folds - 1, with two folds or more; got fold {fold!r} of {folds}.")
    if len(groups) < folds:
        raise UserError(f"{folds} folds need as many patients or distinct images, and the dataset has {len(groups)}.")
    shares: list[set[str]] = [set() for _ in range(folds)]
    for group in sorted(groups, key=len, reverse=True):  # largest first, so that the small ones even the folds out
        min(shares, key=len).update(group)
    return shares[fold]
