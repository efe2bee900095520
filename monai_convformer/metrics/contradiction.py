"""How strongly a prediction contradicts a label that its model never saw."""

from typing import NamedTuple

import numpy as np


class Contradiction(NamedTuple):
    strength: float  # from 0 to 1
    labelled: int = 0  # with `predicted`, the two classes that are confused most
    predicted: int = 0


def contradiction(probabilities: np.ndarray, label: np.ndarray) -> Contradiction:
    """The largest product, over the foreground classes, of 1 - Dice and the model's confidence in its mask.

    `probabilities` is (classes, *spatial), and `label` a class map.
    """
    mask, classes = probabilities.argmax(0), len(probabilities)
    confusion = np.bincount((mask * classes + label).ravel(), minlength=classes**2).reshape(classes, classes)
    agreed = confusion.diagonal().copy()
    np.fill_diagonal(confusion, 0)
    found = [Contradiction(0.0)]
    for index in range(1, classes):
        extra, missing = confusion[index], confusion[:, index]
        if errors := extra.sum() + missing.sum():
            strength = _confidence(probabilities[index], mask == index) * errors / (errors + 2 * agreed[index])
            pair = (extra.argmax(), index) if extra.max() >= missing.max() else (index, missing.argmax())
            found.append(Contradiction(float(strength), *map(int, pair)))
    return max(found, key=lambda one: one.strength)


def _confidence(probability: np.ndarray, mask: np.ndarray) -> float:
    """The Dice that the probabilities expect of the mask or, of an empty one, how far they stay from a first voxel."""
    if not mask.any():
        return 1 - 2 * float(probability.max())
    return 2 * probability[mask].sum(dtype=float) / (np.count_nonzero(mask) + probability.sum(dtype=float))
