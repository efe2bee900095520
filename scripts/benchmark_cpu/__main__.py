"""Times our work on the CPU beside its peers, with peak memory, and prints Markdown tables. It needs Linux."""

import argparse
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from scripts.benchmark_cpu import compute, files, label, loading
from scripts.benchmark_cpu.bench import Bench, Row
from scripts.markdown import print_header, print_row

Part = Callable[[Bench], Iterator[Row | str]]  # its docstring is the caption, and any text follows the table
PARTS: dict[str, Part] = {
    "op": compute.op_rows,
    "network": compute.network_rows,
    "step": compute.step_rows,
    "data": loading.data_rows,
    "start": files.start_rows,
    "pictures": files.picture_rows,
    "ct": files.ct_rows,
    "classes": files.class_rows,
    "label": label.click_rows,
    "scores": files.score_rows,
}


def print_part(name: str, bench: Bench) -> bool:
    """Whether it ran to its end. A failure costs only the rest of this part."""
    print(f"\n## {name}, {bench.threads} thread(s)\n\n{PARTS[name].__doc__}\n")
    print_header(["Work", "Ours", "Against", "Theirs", "Speed-up"])
    start = time.perf_counter()
    try:
        for row in PARTS[name](bench):
            if isinstance(row, Row):
                print_row(row.cells())
            else:
                print(f"\n{row}", flush=True)
    except Exception:
        traceback.print_exc()
        print("\nThis part failed.", flush=True)
        return False
    print(f"{name} took {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    return True


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser("python -m scripts.benchmark_cpu", description=__doc__)
    parser.add_argument("--only", choices=list(PARTS), nargs="+", default=list(PARTS))
    parser.add_argument("--threads", type=int, nargs="+", default=[min(2, cores)], help="of torch; a run for each")
    parser.add_argument("--quick", action="store_true", help="toy sizes, to see that everything runs")
    parser.add_argument("--pictures", type=Path, help="a folder of dermoscopy JPEGs; by default generated ones")
    options = parser.parse_args()
    if not all(1 <= threads <= cores for threads in options.threads):
        parser.error(f"--threads: this process has {cores} cores")
    if options.pictures and not options.pictures.is_dir():
        parser.error(f"{options.pictures} is not a folder")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "parsing config_file")

    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    print(f"{processor[0]}; torch {torch.__version__}; wall time and peak memory{'; toy sizes' * options.quick}")
    succeeded = []
    with tempfile.TemporaryDirectory() as folder:
        for threads in options.threads:
            bench = Bench(threads, options.quick, Path(folder), options.pictures)
            succeeded += [print_part(name, bench) for name in options.only]
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
