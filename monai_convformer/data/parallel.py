"""Working through a dataset's cases on several threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from tqdm import tqdm

from monai_convformer.utils.errors import UserError, user_error
from monai_convformer.utils.free_memory import free_bytes

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 8
BYTES_PER_THREAD = 2**30  # each holds a whole scan, and a 512 x 512 x 300 CT needs about this much


def cases_at_once() -> int:
    """How many this process has the cores and the memory for."""
    room = max(1, free_bytes() // BYTES_PER_THREAD)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 0))  # torchrun leaves each of its processes one torch thread
    cores = max(1, min(room, os.cpu_count() or 1) // ranks) if ranks else torch.get_num_threads()
    return min(cores, MOST_THREADS, room)


def map_cases(
    work: Callable[[Item], Result], items: Sequence[Item], description: str
) -> tuple[list[Result], list[str]]:
    """The results of the items that could be done, in order, and the problem with each of the others."""

    def attempt(item: Item) -> Result | UserError:
        try:
            return work(item)
        except Exception as error:
            if mistake := user_error(error):
                return UserError(str(mistake))  # without the traceback, which holds the scan
            raise

    pool = ThreadPoolExecutor(cases_at_once())
    try:
        outcomes = list(tqdm(pool.map(attempt, items), description, len(items), unit="case", delay=2, mininterval=1))
    finally:
        pool.shutdown(cancel_futures=True)
    problems = [str(outcome) for outcome in outcomes if isinstance(outcome, UserError)]
    return [outcome for outcome in outcomes if not isinstance(outcome, UserError)], problems
