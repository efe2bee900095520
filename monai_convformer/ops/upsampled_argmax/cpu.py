"""Upsampling and argmax on the CPU. A class that wins at all corners of a cell wins inside it, so only the cells on a
boundary are interpolated."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from monai_convformer.ops.runtime.cpu import kernel, launch

Array = np.ndarray


def forward(scores: Tensor, shape: Sequence[int]) -> Tensor:
    """`scores` has the classes last."""
    winners = scores.detach().numpy().argmax(axis=-1).astype(np.int16)
    out = torch.empty(tuple(shape), dtype=torch.uint8)
    axes = [part for old, new in zip(winners.shape, shape, strict=True) for part in _neighbours(old, new)]
    launch(_fill, shape[0] * shape[1], scores, winners, *axes, out)
    return out


def _neighbours(old: int, new: int) -> tuple[Array, Array]:
    """For each new voxel, the old ones on either side, and the share of the second."""
    position = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    return np.stack([np.floor(position), np.ceil(position)], axis=1).astype(np.intp), (position % 1).astype(np.float32)


@kernel()
def _fill(
    start: int,
    stop: int,
    scores: Array,
    winners: Array,
    planes: Array,
    plane_shares: Array,
    rows: Array,
    row_shares: Array,
    columns: Array,
    column_shares: Array,
    out: Array,
) -> None:
    width, classes = scores.shape[2:]
    agreed = np.empty(width, np.int16)  # along one row: the class that its four neighbouring rows share, or -1
    blended, is_blended = np.empty((width, classes), np.float32), np.empty(width, np.bool_)
    for task in range(start, stop):
        z, y = divmod(task, out.shape[1])
        z0, z1, y0, y1 = planes[z, 0], planes[z, 1], rows[y, 0], rows[y, 1]
        for x in range(width):
            first = winners[z0, y0, x]
            same = first == winners[z0, y1, x] and first == winners[z1, y0, x] and first == winners[z1, y1, x]
            agreed[x], is_blended[x] = first if same else -1, False
        for x in range(out.shape[2]):
            x0, x1 = columns[x, 0], columns[x, 1]
            if agreed[x0] == agreed[x1] >= 0:
                out[z, y, x] = agreed[x0]
                continue
            for end in (x0, x1):
                if not is_blended[end]:
                    is_blended[end] = True
                    for c in range(classes):
                        near = scores[z0, y0, end, c] + row_shares[y] * (
                            scores[z0, y1, end, c] - scores[z0, y0, end, c]
                        )
                        far = scores[z1, y0, end, c] + row_shares[y] * (scores[z1, y1, end, c] - scores[z1, y0, end, c])
                        blended[end, c] = near + plane_shares[z] * (far - near)
            winner, best = 0, np.float32(-np.inf)
            for c in range(classes):
                score = blended[x0, c] + column_shares[x] * (blended[x1, c] - blended[x0, c])
                if score > best:
                    winner, best = c, score
            out[z, y, x] = winner
