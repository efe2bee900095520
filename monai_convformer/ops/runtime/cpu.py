"""Compiles Numba kernels and runs them on torch's own threads.

Numba's thread pools are never started. A second pool would compete with torch's workers, which spin for a while after
each operation, and Numba's pools variously abort after a fork, abort when two threads call them, or reset torch's
thread count.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

Kernel = Callable[..., None]

# at::parallel_for, as torch's stable C interface offers it.
_Chunk = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_parallel_for = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, _Chunk, ctypes.c_void_p)(
    ("torch_parallel_for", ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__))
)
_PROCESS = os.getpid()

GRAIN = 2**18  # smaller arrays are not worth other threads, each of which must first take Python's lock

# For the functions that kernels call. They count no references, which would take an atomic operation for each array.
called: Any = numba.njit(_nrt=False)  # type: ignore[call-overload]
inlined: Any = numba.njit(_nrt=False, forceinline=True)  # type: ignore[call-overload]


def kernel(*constants: object) -> Callable[[Kernel], Kernel]:
    """Compiles a closure over `constants`, and caches it on disk. Its first two arguments bound a range of tasks."""

    def build(function: Kernel) -> Kernel:
        # Numba names symbols and cache files after the function; variants that shared a name could swap their code.
        function.__qualname__ = "_".join(map(str, (function.__name__, *constants)))
        compiled = numba.njit(function, nogil=True, error_model="numpy")
        with contextlib.suppress(RuntimeError):  # no folder is writable
            compiled.enable_caching()
        return compiled

    return build


def launch(function: Kernel, tasks: int, *args: Tensor | np.ndarray) -> None:
    """Calls `function(start, stop, *args)` on ranges that cover `tasks`, one range for each of torch's threads."""
    arrays = [_as_array(arg) if isinstance(arg, Tensor) else arg for arg in args]
    forked = os.getpid() != _PROCESS  # OpenMP's threads do not survive a fork, and waiting for them would hang
    if torch.get_num_threads() == 1 or forked or all(array.size < GRAIN for array in arrays):
        function(0, tasks, *arrays)
        return
    function(0, 0, *arrays)  # compiles here, where Ctrl-C works and no thread waits
    errors: list[BaseException] = []

    def chunk(start: int, stop: int, _: int) -> None:
        try:
            function(start, stop, *arrays)
        except BaseException as error:  # ctypes would print and drop it
            errors.append(error)

    if _parallel_for(0, tasks, 1, _Chunk(chunk), None):
        raise RuntimeError("torch could not run a kernel on its threads.")
    if errors:
        raise errors[0]


def _as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def real_type(tensor: Tensor) -> type:
    """The precision that kernels work in for `tensor`."""
    return np.float64 if tensor.dtype == torch.float64 else np.float32


def widen(first: Tensor, *others: Tensor) -> list[Tensor]:
    """`first` in a type that vectors load, which float16 is not, and the `others` in the precision of the work."""
    dtype = torch.promote_types(first.dtype, torch.float32)
    return [first if first.dtype == torch.bfloat16 else first.to(dtype), *(tensor.to(dtype) for tensor in others)]
