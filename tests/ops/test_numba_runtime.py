"""The CPU kernels among threads, worker processes and read-only folders."""

import functools
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from numba.core import caching
from torch.testing import assert_close
from torch.utils.data import DataLoader

from monai_convformer.ops.runtime.cpu import GRAIN, kernel, launch

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
LARGE = np.empty(GRAIN)


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def filler(number):
    @kernel(number)
    def fill(start, stop, out):
        for task in range(start, stop):
            out[task] = number

    return fill


@pytest.mark.parametrize(("threads", "array", "used"), [(1, LARGE, 1), (2, LARGE, 2), (3, LARGE, 3), (2, LARGE[1:], 1)])
def test_tasks_run_once_each_on_as_many_threads_as_torch_has(threads, array, used):
    torch.set_num_threads(threads)
    seen = []
    launch(lambda start, stop, _: seen.extend((task, threading.get_ident()) for task in range(start, stop)), 12, array)
    assert sorted(task for task, _ in seen) == list(range(12))
    assert len({thread for _, thread in seen}) == used


def test_an_error_on_another_thread_reaches_the_caller():
    def fail(start, stop, _):
        if start:
            raise MemoryError

    with pytest.raises(MemoryError):
        launch(fail, 2, LARGE)


def test_numba_starts_no_pool_of_its_own(case):
    case.resized([[9, 10, 11]]).results()
    assert torch.get_num_threads() == 2
    with pytest.raises(ValueError, match="not initialized"):
        numba.threading_layer()


@pytest.mark.parametrize("threads", [1, 3])
def test_results_are_the_same_to_the_bit_on_any_number_of_threads(case, threads):
    case = case.resized([[9, 10, 11]])
    expected = case.results()
    torch.set_num_threads(threads)
    assert_close(case.results(), expected, atol=0, rtol=0)


def test_calls_from_several_threads(case):
    cases = [case.resized([[side, 8, 9]]) for side in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda each: each.results(), cases))
    assert_close(actual, [each.results() for each in cases], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("case", "method"),
    [
        ("depthwise_conv", "fork"),
        ("deformable_attention", "fork"),
        ("deformable_attention", "spawn"),
        ("depthwise_conv", "forkserver"),
    ],
    indirect=["case"],
)
def test_loader_workers_after_the_parent_has_run_the_kernels(case, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} on this platform")
    case = case.resized([[9, 10, 11]])
    first, second, third = case.inputs
    # Only importable functions reach a spawned worker, so the op itself is the collate function.
    names = ("locations", "weights") if case.op == "deformable_attention" else ("weight", "bias")
    collate = functools.partial(case.function, shapes=case.shapes, **dict(zip(names, (second, third), strict=True)))
    expected = collate(first)
    loader = DataLoader([first], None, num_workers=1, collate_fn=collate, multiprocessing_context=method, timeout=120)
    assert_close(list(loader), [expected], atol=0, rtol=0)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork on this platform")
def test_a_forked_process_does_not_wait_for_its_parents_threads():
    launch(lambda *_: None, 2, LARGE)
    child = multiprocessing.get_context("fork").Process(target=launch, args=(lambda *_: None, 2, LARGE), daemon=True)
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


def test_each_variant_has_its_own_entry_in_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    out = np.zeros(4)
    for number, hits in (1, 0), (2, 0), (1, 1):
        fill = filler(number)
        launch(fill, 4, out)
        assert (out == number).all()
        assert fill.stats.cache_hits.total() == hits
    assert len(list(tmp_path.rglob("*.nbi"))) == 2


def test_kernels_run_where_no_folder_is_writable(monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    out, fill = np.zeros(4), filler(3)
    launch(fill, 4, out)
    assert (out == 3).all()
    assert fill.stats.cache_path is None
