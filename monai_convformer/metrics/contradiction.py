"""How strongly a prediction contradicts a label that its model never saw."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Contradiction(NamedTuple):
    strength: float  # from 0 to 1
    labelled: int = 0  # with `predicted`, the two classes that are confused most
    predicted: int = 0


def contradiction(probabilities: np.ndarray, label: np.ndarray, structures: Iterable[Sequence[int]]) -> Contradiction:
    """The largest product, over the `structures`, of 1 - Dice and the model's confidence in its mask.

    `probabilities` is (classes, *spatial), and each structure lists its classes. `label` is a class map, in which any
    higher number marks a voxel that was not labelled.
    """
    classes = len(probabilities)
    if not (counted := label < classes).all():
        probabilities, label = probabilities[:, counted], label[counted]
    mask = probabilities.argmax(0)
    confusion = np.bincount((mask * classes + label).ravel(), minlength=classes**2).reshape(classes, classes).T
    found = [Contradiction(0.0)]
    for structure in structures:
        inside = np.isin(np.arange(classes), structure)
        errors, agreed = confusion * (inside[:, None] != inside), confusion[inside][:, inside].sum()
        if errors.any():
            confidence = _confidence(probabilities[inside].sum(0), inside[mask])
            strength = confidence * errors.sum() / (errors.sum() + 2 * agreed)
            found.append(Contradiction(float(strength), *divmod(int(errors.argmax()), classes)))
    return max(found, key=lambda one: one.strength)


def _confidence(probability: np.ndarray, mask: np.ndarray) -> float:
    """The Dice that the probabilities expect of the mask or, of an empty one, how far they stay from a first voxel."""
    if not mask.any():
        return 1 - 2 * float(probability.max())
    return 2 * probability[mask].sum(dtype=float) / (np.count_nonzero(mask) + probability.sum(dtype=float))
