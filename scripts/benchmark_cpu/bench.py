"""What the parts share: settings, rows, and measuring in other processes."""

import ctypes
import gc
import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from monai_convformer.ops.runtime import cpu
from monai_convformer.utils.process import keep_freed_memory
from scripts.timing import Timing, measure

Result = TypeVar("Result")
Work = Callable[[], object]

# Linux counts a parent's memory in its child's peak, so a small process stands between.
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print("", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


class Row(NamedTuple):
    work: str
    ours: Timing
    peer: str
    theirs: Timing
    result: str = ""  # by default the speed-up

    def cells(self) -> list[str]:
        result = self.result or f"{self.theirs.seconds / self.ours.seconds:.1f}x"
        return [self.work, str(self.ours), self.peer, str(self.theirs), result]


@dataclass(frozen=True)
class Bench:
    """The process that holds this does little itself, on one thread, so that it can fork at any time."""

    threads: int
    quick: bool
    folder: Path  # inputs and models are made once, for all thread counts
    pictures: Path | None = None

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.threads))

    def forked(self, work: Callable[[], Result]) -> Result:
        """The result of `work` in a copy of this process, which spares a start and leaves no memory behind."""

        def child() -> None:
            os.dup2(2, 1)  # logs stay out of the tables
            cpu._PROCESS = os.getpid()  # the parent never started torch's threads, so kernels may use them
            torch.set_num_threads(self.threads)
            sender.send(work())

        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            process.join()
            raise RuntimeError(f"A measurement ended with status {process.exitcode}.") from None
        finally:
            process.join()

    def repeated(self, prepare: Callable[[], Work], seconds: float = 0.5) -> Timing:
        """The median time, after a warm-up, of the work that `prepare` returns, and the memory that it adds."""

        def timed() -> Timing:
            keep_freed_memory()  # as training does; it serves the peers too
            work = prepare()
            timing, peak = _with_peak(lambda: measure(work, "cpu", 0 if self.quick else seconds, runs=1))
            return timing._replace(peak_bytes=peak)

        return self.forked(timed)

    def once(self, prepare: Callable[[], Work]) -> Timing:
        def timed() -> Timing:
            work = prepare()
            return Timing(*_with_peak(lambda: _seconds(work)))

        return self.forked(timed)

    def python(self, *arguments: object) -> Timing:
        """The wall time and peak memory of a new process, from start to exit."""
        command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
        start = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True, env=self.environment)
        if result.returncode:
            raise RuntimeError(result.stderr)
        return Timing(time.perf_counter() - start, int(result.stdout.split()[-1]) * 1024)


def flags(**options: Any) -> list[Any]:
    return [part for name, value in options.items() for part in (f"--{name}", value)]


def by(sides: Sequence[int]) -> str:
    return "x".join(map(str, sides))


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _with_peak(work: Callable[[], Result]) -> tuple[Result, int]:
    """With the most bytes that `work` added to the process, leaving out the libraries' code that it paged in."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # freed memory would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("RssAnon")
    result = work()
    return result, max(0, status_bytes("VmHWM") - status_bytes("RssFile") - before)


def status_bytes(name: str, process: int | str = "self") -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])
