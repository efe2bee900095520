import contextlib
import importlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from monai_convformer.ops.runtime import dispatch


@pytest.fixture(autouse=True)
def first_use():
    dispatch._works.cache_clear()
    torch.compiler.reset()
    yield
    dispatch._works.cache_clear()
    torch.compiler.reset()


@pytest.fixture
def triton(case, monkeypatch):
    """Treats the CPU as a GPU, whose kernels are Numba's until a test spoils them."""
    kernels = importlib.import_module(f"monai_convformer.ops.{case.op}.cpu")
    module = SimpleNamespace(forward=kernels.forward, backward=kernels.backward)
    monkeypatch.setitem(sys.modules, f"monai_convformer.ops.{case.op}.gpu", module)
    monkeypatch.setitem(dispatch.DEFAULTS, "cpu", "triton")
    return module


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_the_cpu_runs_the_kernels_by_default(case):
    assert case.runs_kernel()
    case.backend = "reference"
    assert not case.runs_kernel()


def test_other_devices_run_the_reference(case):
    case.inputs = [tensor.to("meta") for tensor in case.inputs]
    assert not case.runs_kernel()


@pytest.mark.parametrize(
    ("dtype", "kernel"), [(torch.float32, True), (torch.bfloat16, True), (torch.float16, True), (torch.float64, False)]
)
def test_sound_kernels_are_accepted_for_their_dtypes(case, triton, caplog, dtype, kernel):
    case.inputs = (case.inputs[0].to(dtype), *case.inputs[1:])
    assert case.runs_kernel() == kernel
    assert not caplog.messages


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("import", "ModuleNotFoundError"),
        ("compile", "RuntimeError: no compiler found"),
        ("output", "output is off"),
        ("nan", "output is off by nan"),
        ("gradient", "gradient is off"),
    ],
)
def test_faulty_kernels_give_way_to_the_reference_with_one_line(case, triton, caplog, monkeypatch, fault, reason):
    forward, backward = triton.forward, triton.backward

    def fail(*_):
        raise RuntimeError("no compiler\nfound")

    if fault == "import":
        monkeypatch.setitem(sys.modules, f"monai_convformer.ops.{case.op}.gpu", None)
    elif fault == "gradient":
        triton.backward = lambda *args: (*backward(*args)[:2], backward(*args)[2] * 1.01)
    else:
        factor = 1.01 if fault == "output" else torch.nan
        triton.forward = fail if fault == "compile" else lambda *args: forward(*args) * factor
    assert not case.runs_kernel()
    assert_close(case.results(), case.expected())
    (line,) = caplog.messages
    assert reason in line


def test_a_missing_numba_gives_way_to_the_reference(case, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, f"monai_convformer.ops.{case.op}.cpu", None)
    assert not case.runs_kernel()
    assert "numba failed" in caplog.text


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_first_use_works_in_any_mode_and_draws_no_random_numbers(case, triton, mode):
    state = torch.get_rng_state()
    with mode():
        case(*case.inputs)
    assert case.runs_kernel()
    assert torch.equal(torch.get_rng_state(), state)


def test_the_first_use_inside_a_checkpoint(case, triton):
    assert_close(case.results(lambda *inputs: checkpoint(case, *inputs, use_reentrant=False)), case.results())
    assert case.runs_kernel()


@pytest.mark.parametrize("sound", [True, False])
def test_the_first_use_inside_compile(case, triton, sound):
    if not sound:
        triton.forward = lambda *args, forward=triton.forward: -forward(*args)
    actual = case.results(torch.compile(case, backend="aot_eager", fullgraph=True))
    assert_close(actual, case.expected(), atol=2e-4, rtol=1e-4)
    assert case.runs_kernel() == sound


def test_deterministic_mode_keeps_the_cpu_kernels(case, deterministic):
    assert case.runs_kernel()


@pytest.mark.parametrize("case", ["deformable_attention"], indirect=True)
def test_deterministic_mode_avoids_atomics_and_grid_sample(case, triton, deterministic, monkeypatch, caplog):
    with torch.no_grad():
        case(*case.inputs)  # the first use, which compares with grid_sample
    monkeypatch.delattr(torch.nn.functional, "grid_sample")
    assert not case.runs_kernel()
    assert not caplog.messages


@pytest.mark.parametrize(("backend", "message"), [("cuda", "must be one of"), ("triton", "no kernel for .* on cpu")])
def test_an_impossible_backend_is_an_error(case, backend, message, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    case.backend = backend
    with pytest.raises(ValueError, match=message):
        case(*case.inputs)


def test_importing_the_ops_loads_no_kernels():
    code = "import sys, monai_convformer.ops; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not [name for name in modules if name.startswith("monai_convformer") and name.endswith(("numba", "triton"))]
