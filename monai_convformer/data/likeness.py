"""Images that are nearly the same: a copy that was saved again, or the next slice or frame of one scan."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional as F

Pair = tuple[str, str]

SKETCH = {2: (32, 32), 3: (16, 8, 8)}
SPREAD = 100  # a sketch's standard deviation, before it is cut to 8 bits
MOST_COMPARED = 10_000  # each image is looked for among this many, in the order of their names
# Correlations. Those of unrelated images lie about 0.
TEXTURE, DETAIL = 0.8, 0.94  # of a copy: in its faint detail, and in all of it
SILHOUETTE = 0.99  # in the detail of a copy whose sketch is mostly the outline of a body
NEIGHBOUR, SEQUENCE = 0.8, 0.25  # of two neighbours by themselves, and of the typical ones among slices


def sketch(image: np.ndarray) -> bytes:
    """The fine detail of a thumbnail of a (channels, *spatial) image, which its brightness and size do not change."""
    size = SKETCH[image.ndim - 1]
    steps = [slice(None, None, max(1, side // (8 * cells))) for side, cells in zip(image.shape[1:], size, strict=True)]
    grey = torch.from_numpy(image[:, *steps].astype(np.float32).mean(axis=0))
    small = F.interpolate(grey[None, None], size, mode="area")[0, 0].numpy().astype(float)
    detail = small - ndimage.uniform_filter(small, 5)
    scale = SPREAD / detail.std() if np.ptp(small) else 0
    return np.rint(detail * scale).clip(-127, 127).astype(np.int8).tobytes()


def copies(sketches: Mapping[str, bytes], volumes: Collection[str]) -> list[Pair]:
    """The pairs of names whose images agree even in their faint texture."""
    flat = {name: cells.count(0) / len(cells) for name, cells in sketches.items()}
    names = _in_order(name for name in sketches if flat[name] < 0.75)
    if not names:
        return []
    ordered = [sketches[name] for name in names]
    textures, details = _views(ordered, 0.1), _views(ordered, 1.27)
    least = np.array([SILHOUETTE if name in volumes or flat[name] > 0.25 else DETAIL for name in names])

    def found(start: int) -> Iterator[Pair]:
        block, others = slice(start, start + 256), slice(start, start + MOST_COMPARED)
        alike = np.triu(details[1][block] @ details[1][others].T > np.maximum.outer(least[block], least[others]), 1)
        for one, other in start + np.argwhere(alike):
            if all(view[one] @ view[other] > TEXTURE for view in textures):
                yield names[one], names[other]

    return [pair for start in range(0, len(names), 256) for pair in found(start)]


def neighbours(sketches: Mapping[str, bytes]) -> list[Pair]:
    """The pairs of consecutive names whose images follow one another in a scan."""
    names = _in_order(sketches)
    if len(names) < 2:
        return []
    views = _views([sketches[name] for name in names], 0.5)

    def likeness(lag: int) -> np.ndarray:
        return np.min([np.einsum("ij,ij->i", view[:-lag], view[lag:]) for view in views], axis=0)

    near, least = likeness(1), NEIGHBOUR
    # Slices grow less alike with distance, unlike pictures that only share a scanner. Their scans part at the dips.
    if len(names) >= 12 and (typical := np.median(near)) > SEQUENCE and typical - np.median(likeness(5)) > 0.15:
        least = typical / 3
    return [(names[index], names[index + 1]) for index in np.flatnonzero(near > least)]


def _views(sketches: Sequence[bytes], limit: float) -> list[np.ndarray]:
    """Unit vectors of the sketches, as they are and without what all share, such as a scanner's frame or an atlas.

    Detail is cut at `limit` deviations, so that a few strong edges do not decide.
    """
    cells = np.frombuffer(b"".join(sketches), np.int8).reshape(len(sketches), -1).astype(np.float32)
    cells = cells.clip(-limit * SPREAD, limit * SPREAD)
    return [view / np.linalg.norm(view, axis=1, keepdims=True).clip(1) for view in (cells, cells - cells.mean(axis=0))]


def _in_order(names: Iterable[str]) -> list[str]:
    """With 9 before 10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda number: number[0].zfill(20), name), name))
