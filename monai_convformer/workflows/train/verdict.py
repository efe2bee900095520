"""Whether a round's model may replace the served one, by labelled cases that neither has learned."""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

LEAST_JUDGES = 2  # one case says nothing of how much cases differ
AGREEMENT = 0.5  # the Dice from which a mask and a label show the same thing
MOST_PAINTED = 0.98  # of the images: a label that covers more has no background
TOO_FEW = (
    f"checking it takes {LEAST_JUDGES} labelled cases that show a structure, from different patients whom the model "
    "has not learned, and one more to learn from"
)


def choose_judges(groups: Sequence[Set[str]], labelled: Set[str], asked: Collection[str], total: int) -> set[str]:
    """The cases to hold out of `total`, from `groups` that no model has learned, in the order of their arrival.

    Those that were `asked` for come first, and the latest fill up. Only groups with a `labelled` structure count.
    """
    groups = sorted(groups, key=lambda group: group <= {*asked})[::-1]
    telling = [group for group in groups if not labelled.isdisjoint(group)][:LEAST_JUDGES]
    judges: set[str] = set().union(*telling)
    if len(telling) < LEAST_JUDGES or len(judges) == total:
        return set()
    for group in groups:
        if len(judges) < len(asked) and len(judges | group) < total:
            judges |= group
    return judges


def confusion(label: np.ndarray, mask: np.ndarray, classes: int) -> np.ndarray:
    """How many voxels have each class in the label (rows) and in the mask (columns). Unlabelled ones drop out."""
    pairs = label.astype(np.uint16).ravel() * classes + mask.ravel()
    return np.bincount(pairs, minlength=classes**2)[: classes**2].reshape(classes, classes)


@dataclass(frozen=True)
class Verdict:
    is_served: bool
    reason: str
    before: float | None = None  # the mean Dice of the best earlier model
    after: float | None = None


def verdict(earlier: np.ndarray, new: np.ndarray, names: Sequence[str], own_dice: float | None) -> Verdict:
    """From `confusion` tables: (models, cases, ...) for the earlier models, and (cases, ...) for the new one.

    `own_dice` is what the served model once scored. If that was low, no more is asked of the new one.
    """
    if not len(new) or not new[:, 1:].any():
        return Verdict(False, TOO_FEW)
    *olds, scores = case_dice(np.stack([*earlier, new]))
    best = int(np.argmax([old.mean() for old in olds]))
    before, after = float(olds[best].mean()), float(scores.mean())
    found = f"on {len(new)} held-out cases it scores Dice {after:.3f}, against {before:.3f} before"
    if doubt := _doubt_of_labels(earlier[best].sum(axis=0), names):
        return Verdict(False, f"{found}, but the labels seem wrong: {doubt}", before, after)
    if after < before:
        return Verdict(False, found, before, after)
    # Labels that follow nothing in the images leave both models far off, and either may then be ahead.
    if np.quantile(scores[new[:, 1:].any(axis=(1, 2))], 0.5, method="higher") < min(AGREEMENT, own_dice or 1):
        return Verdict(False, f"{found}, which is too low to trust. Check the labels, or add more", before, after)
    return Verdict(True, found, before, after)


def case_dice(tables: np.ndarray) -> np.ndarray:
    """(models, cases): the mean over the structures that the label or any model has, or 1 if there is none."""
    sizes = (tables.sum(axis=-1) + tables.sum(axis=-2))[..., 1:]
    dice = np.where(sizes > 0, 2 * tables.diagonal(axis1=-2, axis2=-1)[..., 1:] / np.maximum(sizes, 1), 1)
    counted = np.broadcast_to(sizes.any(axis=0), dice.shape)
    return np.ma.masked_array(dice, ~counted).mean(axis=-1).filled(1)


def _doubt_of_labels(table: np.ndarray, names: Sequence[str]) -> str | None:
    """Mistakes that a round would learn, and then score well on."""
    if table[1:].sum() > MOST_PAINTED * table.sum():
        return "they have no background"
    dice = 2 * table / np.maximum(table.sum(axis=1)[:, None] + table.sum(axis=0), 1)
    matches = linear_sum_assignment(np.where(dice > AGREEMENT, dice, 0), maximize=True)[1]
    for ours, theirs in enumerate(matches):
        is_swap = theirs != ours and dice[ours, theirs] > AGREEMENT
        # A large structure that the model missed is like its background too, but not the other way round.
        if is_swap and (theirs or dice[0, matches[0]] > AGREEMENT):
            return f"their {names[ours]} is what the model knows as {names[theirs]}"
    return None
