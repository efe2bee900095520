"""How unsure a model is of a whole scan."""

from torch import Tensor


def uncertainty(probabilities: Tensor) -> float:
    """One minus the Dice that the model expects of its own mask, from its (classes, *spatial) probabilities.

    Unlike a mean entropy, it does not grow with the share of the image that the structures fill.
    """
    confidence, classes = probabilities.max(dim=0)
    inside = classes > 0
    overlap, sizes = confidence[inside].sum(), inside.sum() + probabilities[1:].sum()
    return float(1 - (2 * overlap + 1) / (sizes + 1))
