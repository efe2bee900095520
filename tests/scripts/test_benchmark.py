"""The CPU benchmark's measuring, and its tables."""

import os
import sys

import numpy as np
import pytest

from scripts.benchmark_cpu import __main__ as command
from scripts.benchmark_cpu.bench import Bench, Row
from scripts.timing import Timing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def bench(tmp_path):
    return Bench(threads=1, quick=True, folder=tmp_path)


@pytest.mark.parametrize("how", [Bench.once, Bench.repeated])
def test_peak_memory_is_the_works_and_not_its_preparations(how, bench):
    def prepare():
        np.ones(2**27, np.uint8)
        kept = np.ones(2**26, np.uint8)
        return lambda: (kept + 1).any()

    assert how(bench, prepare).peak_bytes == pytest.approx(2**26, rel=0.2)


def test_a_part_that_dies_keeps_its_rows_and_the_other_parts(monkeypatch, capsys):
    def sound(bench):
        yield Row("work", Timing(2, 2**20), "peer", Timing(5))

    def dying(bench):
        yield from sound(bench)
        bench.forked(lambda: os._exit(9))

    monkeypatch.setattr(command, "PARTS", {"dying": dying, "sound": sound})
    monkeypatch.setattr(sys, "argv", ["benchmark", "--threads", "1"])
    with pytest.raises(SystemExit, match="True"):
        command.main()
    printed = capsys.readouterr()
    assert printed.out.count("| work | 2.00 s, 1 MiB | peer | 5.00 s | 2.5x |") == 2
    assert printed.out.count("This part failed") == 1
    assert "status 9" in printed.err
