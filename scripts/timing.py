"""The stopwatch of the benchmarks."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int | None = None

    def __str__(self) -> str:
        memory = "" if self.peak_bytes is None else f", {self.peak_bytes / 2**20:.0f} MiB"
        return (f"{self.seconds:.2f} s" if self.seconds >= 1 else f"{self.seconds * 1e3:.2f} ms") + memory


def measure(
    step: Callable[[], object],
    device: str,
    seconds: float = 0.5,
    runs: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> Timing:
    """The median time of `step` after a warm-up, over at least `runs` runs and about `seconds`.

    On CUDA, also the peak memory above what was allocated before.
    """
    cuda = torch.device(device).type == "cuda"

    def run(calls: int) -> float:
        start = clock()
        for _ in range(calls):
            step()
        if cuda:
            torch.cuda.synchronize(device)
        return (clock() - start) / calls

    run(2 if cuda else 1)
    if cuda:
        torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device) if cuda else 0
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < runs or time.perf_counter() < deadline:
        times.append(run(5 if cuda else 1))  # a GPU works while the next call is queued, as it does in training
    return Timing(statistics.median(times), torch.cuda.max_memory_allocated(device) - before if cuda else None)
