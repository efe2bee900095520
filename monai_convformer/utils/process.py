"""What a command sets for its whole process. As a library, the package calls none of this."""

import atexit
import ctypes
import gc
import importlib
import logging
import os
import platform
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from monai_convformer.utils.explain import explain

# Half of the time of importing MONAI, which takes from them only what predicting does not call.
UNNEEDED = ("matplotlib.pyplot", "scipy.signal", "torch.distributed.optim")


def is_bundle_command() -> bool:
    """Whether this process is `python -m monai.bundle`."""
    return getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", None) == "monai.bundle.__main__"


def act_as_command() -> None:
    sys.excepthook = explain
    warnings.filterwarnings("ignore", "parsing config_file")  # MONAI's caution about other people's configs
    if int(os.environ.get("RANK", 0)):
        logging.getLogger("monai_convformer").setLevel(logging.WARNING)
    keep_freed_memory()
    atexit.register(gc.freeze)  # Python's last collections would search every object, just before all memory is freed


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors. By default it returns them to the system, and every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def import_monai(only_to_predict: bool) -> None:
    """With `only_to_predict`, MONAI's names from the `UNNEEDED` modules can be called, and nothing else."""
    if "monai" in sys.modules:
        return
    sys.modules.update({name: _Deferred(name) for name in UNNEEDED if only_to_predict and name not in sys.modules})
    gc.disable()  # imports make many objects and no garbage
    try:
        importlib.import_module("monai.bundle")
    finally:
        gc.freeze()
        gc.enable()
        _remove_deferred()


class _Deferred(ModuleType):
    """Stands in for a module, and imports it once one of its functions is called."""

    def __getattr__(self, name: str) -> Callable:
        if name.startswith("__"):
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            _remove_deferred()
            return getattr(importlib.import_module(self.__name__), name)(*args, **kwargs)

        return call


def _remove_deferred() -> None:
    for name in UNNEEDED:
        if isinstance(sys.modules.get(name), _Deferred):
            del sys.modules[name]
