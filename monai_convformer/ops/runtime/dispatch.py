"""Chooses the backend that runs an op, and calls it.

The backends of the op `name` are the modules `reference`, `cpu` (Numba) and `gpu` (Triton) of the package `name`. Each
is imported when it is first needed.
"""

import functools
import importlib
import logging
import math
import os
import textwrap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from monai_convformer.ops.runtime.levels import flatten_shapes

BACKENDS = ("auto", "reference", "numba", "triton")
MODULES = {"reference": "reference", "numba": "cpu", "triton": "gpu"}
DEFAULTS = {"cpu": "numba", "cuda": "triton"}
DTYPES = {
    "numba": (torch.float16, torch.bfloat16, torch.float32, torch.float64),
    "triton": (torch.float16, torch.bfloat16, torch.float32),
}
LANES = 16  # channels that a CPU kernel takes at once: one cache line, and two of AVX2's registers

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


def _constant(function: Any) -> Any:
    """What `torch.compiler.assume_constant_result` does, without the second that it takes to import the compiler."""
    function._dynamo_marked_constant = True
    return function


@_constant
def is_exporting() -> bool:
    """Whether the call is being recorded for use without this package, so that only the reference may run."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting() or torch.onnx.is_in_onnx_export()


def check_tensors(**tensors: Tensor | None) -> None:
    """Checks that the tensors hold floating-point numbers, on one device."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    first, device = next((name, tensor.device) for name, tensor in given.items())
    for name, tensor in given.items():
        if not tensor.is_floating_point():
            raise ValueError(f"{name} must be floating-point, not {tensor.dtype}.")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {device}.")


def choose_backend(op: str, backend: str, tensor: Tensor, dims: int) -> str:
    """Resolves "auto" for `tensor`, the op's first argument, or checks that the named backend can take it."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}.")
    if backend == "auto":
        return _default_backend(op, tensor.device, tensor.dtype, dims)
    if backend != "reference" and not _supports(backend, tensor.device, tensor.dtype):
        raise ValueError(f"backend {backend!r} has no kernel for {tensor.dtype} on {tensor.device}. Use 'auto'.")
    return backend


def is_eager_cpu_work(backend: str, *tensors: Tensor) -> bool:
    """Whether a fast path for float32 and bfloat16 on the CPU may run, in an op that torch does well elsewhere."""
    return (
        not (torch.compiler.is_compiling() or is_exporting())
        and backend in ("auto", "numba")
        and all(tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16) for tensor in tensors)
    )


def runs_on_numba(op: str, backend: str, x: Tensor, *others: Tensor) -> bool:
    return is_eager_cpu_work(backend, x, *others) and choose_backend(op, backend, x, x.dim() - 2) == "numba"


def remembered(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, kept for the next calls: for tensors that depend on shapes alone, and that nothing changes."""
    return _remembered(function, _frozen([*args]))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _thawed(value: Any) -> Any:
    return [*map(_thawed, value)] if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=16)
def _remembered(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    with torch.inference_mode(False):  # a training step may be the next to ask
        return function(*_thawed(args))


def needs_custom_op(x: Tensor) -> bool:
    """A plain prediction on the CPU can call the kernel itself. A custom op would first import torch's compiler."""
    return torch.compiler.is_compiling() or torch.is_grad_enabled() or type(x) is not Tensor or not x.is_cpu


def run_kernel(op: str, backend: str, name: str, *args: Any) -> Any:
    """Calls a function of a backend, such as "forward" or "backward", with plain, contiguous tensors."""
    function = getattr(_load(op, backend), name)
    return function(*map(_plain, args))


def _plain(arg: Any) -> Any:
    if not isinstance(arg, Tensor):
        return arg
    # MONAI's MetaTensor would change what some tensor methods accept.
    return (arg if type(arg) is Tensor else arg.as_subclass(Tensor)).contiguous()


def _load(op: str, backend: str) -> ModuleType:
    return importlib.import_module(f"{__name__.rsplit('.', 2)[0]}.{op}.{MODULES[backend]}")


@_constant
def _supports(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    return dtype in DTYPES[backend] and (DEFAULTS.get(device.type) == backend or interpreted)


@_constant
def _default_backend(op: str, device: torch.device, dtype: torch.dtype, dims: int) -> str:
    backend = DEFAULTS.get(device.type)
    if backend and dtype in DTYPES[backend] and _works(op, backend, device, dtype, dims):
        return backend
    return "reference"


@functools.cache
def _works(op: str, backend: str, device: torch.device, dtype: torch.dtype, dims: int) -> bool:
    try:
        _load(op, backend)
        if backend == "triton":  # its code depends on the card and the driver, which our tests cannot cover
            # A new thread has none of the caller's modes: no_grad, inference, autocast, checkpointing or tracing.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(_compare, op, backend, device, dtype, dims).result()
    except Exception as error:
        reason = textwrap.shorten(f"{type(error).__name__}: {error}", 500)
        logger.warning(f"{op} runs in plain PyTorch for {dims}D {dtype} on {device}, as {backend} failed. {reason}")
        return False
    return True


def _compare(op: str, backend: str, device: torch.device, dtype: torch.dtype, dims: int) -> None:
    """Raises unless the kernels give the output and the gradients that the reference gives on the CPU."""
    plain, generator = _load(op, "reference"), torch.Generator().manual_seed(0)
    shapes = [[3, 5, 4][:dims], [2, 3, 2][:dims]]
    first, *others = plain.example(shapes, sum(map(math.prod, shapes)), generator)
    inputs = [first.to(dtype), *(tensor.float() for tensor in others)]
    theirs = [tensor.to(torch.float32, copy=True).requires_grad_() for tensor in inputs]
    ours = [tensor.to(device).requires_grad_() for tensor in inputs]
    expected = plain.reference(theirs[0], shapes, *theirs[1:])
    actual = getattr(torch.ops.monai_convformer, op)(ours[0], flatten_shapes(shapes), *ours[1:], backend)
    grad = torch.randn(expected.shape, generator=generator).to(dtype)
    with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread may be the one waiting for us
        expected_grads = torch.autograd.grad(expected, theirs, grad.float())
        actual_grads = torch.autograd.grad(actual, ours, grad.to(device))
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    for index, (got, wanted) in enumerate(zip((actual, *actual_grads), (expected, *expected_grads), strict=True)):
        error = ((got.cpu() - wanted).abs().max() / wanted.abs().max()).item()
        if not error <= tolerance:
            raise ArithmeticError(f"its {'gradient' if index else 'output'} is off by {error:.1e} of the largest value")
