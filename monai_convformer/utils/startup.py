"""A quick start and end for a process, most of whose time would go to importing."""

import atexit
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

# Half of the time of importing MONAI, which takes from them only what predicting does not call.
UNNEEDED = ("matplotlib.pyplot", "scipy.signal", "torch.distributed.optim")


def program() -> str:
    """The module that `python -m` was given, or else the script's name."""
    module = getattr(sys.modules.get("__main__"), "__spec__", None)
    return module.name if module and module.name != "__main__" else Path(*sys.argv[:1]).stem


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and no garbage, so the collector need not search them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # to the oldest generation, unsearched
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def exit_quickly() -> None:
    """Python's last collections would search every object, just before the system takes all the memory back."""
    atexit.register(gc.freeze)


def import_monai_to_predict() -> None:
    """Only for a process of our own: MONAI's names from the `UNNEEDED` modules can be called, and nothing else."""
    sys.modules.update({name: _Deferred(name) for name in UNNEEDED if name not in sys.modules})
    try:
        with importing():
            importlib.import_module("monai.bundle")
    finally:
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
