"""Preprocessed cases in batches, read while the network works on the batch before."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Batch = list[dict[str, Any]]

BATCH_BYTES = 2**26  # of the scans as they were read, which can be far larger than on the working grid
AHEAD_BYTES = 2**28  # while scans larger than this are in memory, no more are read


def batches(cases: Iterable[dict[str, Any]], voxels: int) -> Iterator[Batch]:
    """Consecutive cases whose images have one shape, and `voxels` in all. A larger one comes alone, as do
    a loop of frames and a case that failed.
    """
    coming = _alike(iter(cases), voxels)
    with ThreadPoolExecutor(1) as reader:
        batch = next(coming, None)
        while batch is not None:
            ahead = reader.submit(next, coming, None) if _bytes(batch) <= AHEAD_BYTES else None
            yield batch
            batch = ahead.result() if ahead else next(coming, None)


def _alike(cases: Iterator[dict[str, Any]], voxels: int) -> Iterator[Batch]:
    batch: Batch = []
    for case in cases:
        if batch and (_is_alone(case) or case["image"].shape != batch[0]["image"].shape):
            yield batch
            batch = []
        batch.append(case)
        if (
            _is_alone(case)
            or (len(batch) + 1) * case["image"].shape[1:].numel() > voxels
            or _bytes(batch) > BATCH_BYTES
        ):
            del case  # so that it is freed before the next is read
            yield batch
            batch = []
    if batch:
        yield batch


def _is_alone(case: dict[str, Any]) -> bool:
    return "error" in case or "loop" in case


def _bytes(batch: Batch) -> int:
    return sum(case["loop" if "loop" in case else "scan"].array.nbytes for case in batch if "scan" in case)
