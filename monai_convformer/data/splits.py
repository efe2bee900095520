"""Seeded splits that keep patients and identical images on one side."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from scipy.cluster.hierarchy import DisjointSet

from monai_convformer.data.layouts import Case
from monai_convformer.utils.errors import UserError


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
    fold: int | None = None,
    folds: int = 5,
    digests: Mapping[str, str] | None = None,
) -> Split:
    """Keep the dataset's own splits, and draw validation cases from the training ones where it has none.

    With `fold` (0 to `folds` - 1), validate on that share of all the cases outside the test split instead.
    `digests` maps case names to a hash of their pixels. Each returned case has `split` set to its side.
    """
    cases = sorted(cases, key=lambda case: case.name)
    pool = [case for case in cases if case.split != "test"]
    groups = _shuffled_groups(pool, seed, digests or {})
    if fold is not None:
        val = _fold(groups, fold, folds)
    else:
        val = {case.name for case in pool if case.split == "val"} or _draw(groups, validation_fraction * len(pool))
    return Split(
        train=tuple(replace(case, split="train") for case in pool if case.name not in val),
        val=tuple(replace(case, split="val") for case in pool if case.name in val),
        test=tuple(case for case in cases if case.split == "test"),
    )


def without_leaks(split: Split, digests: Mapping[str, str]) -> tuple[Split, list[str]]:
    """Leave out each copy of an image that a later side also has, with a message. Official splits have such copies."""
    later: dict[str, Case] = {}
    kept, messages = {}, []
    for side, cases in reversed(split.sides().items()):
        kept[side] = tuple(case for case in cases if digests[case.name] not in later)
        for case in cases:
            if twin := later.get(digests[case.name]):
                messages.append(
                    f"Left {case.images[0]} out of {side}: the same image is in {twin.split}, {twin.images[0]}."
                )
        later |= {digests[case.name]: case for case in kept[side]}
    return Split(**kept), messages


def _shuffled_groups(cases: Sequence[Case], seed: int, digests: Mapping[str, str]) -> list[set[str]]:
    """Names that must stay together, ordered by a hash: unlike a random generator's, it is the same everywhere."""
    together = DisjointSet(case.name for case in cases)
    first: dict[tuple[str, str], str] = {}
    for case in cases:
        for kind, tie in (("patient", case.group), ("pixels", digests.get(case.name))):
            if tie is not None:
                together.merge(case.name, first.setdefault((kind, tie), case.name))
    return sorted(together.subsets(), key=lambda names: hashlib.sha256(f"{seed}:{min(names)!a}".encode()).digest())


def _draw(groups: Sequence[set[str]], target: float) -> set[str]:
    """Take each group that brings the count nearer the target, and at least one if it is over 0, but never all."""
    if len(groups) < 2 or not target:
        return set()
    val: set[str] = set()
    total = sum(map(len, groups))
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
