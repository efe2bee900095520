"""Ending a process on a few lines, where the user can do something about the error."""

import inspect
import pydoc
import re
import sys
from types import TracebackType
from typing import Any

from monai_convformer.utils.errors import did_you_mean, first_line, is_out_of_memory, root_cause, user_error

# Any other error from these is a bug.
SELF_CHECKING = (
    "monai_convformer.workflows",
    "monai_convformer.data",
    "monai_convformer.trained",
)


def explain(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """A `sys.excepthook` that shows a mistake, or the system's refusal, in words, and anything else as Python does."""
    if message := _message(error):
        print(f"error: {message}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, traceback)


def _message(error: BaseException) -> str | None:
    cause = root_cause(error)
    if mistake := user_error(error):
        return str(mistake)
    if isinstance(cause, KeyboardInterrupt):
        return "Interrupted."
    if is_out_of_memory(cause):
        return "There is too little memory. Lower patch, or raise spacing, in a task file."
    if isinstance(cause, OSError) or "Cannot locate class" in str(cause):
        return str(cause)
    component = _being_built(error)
    if not hasattr(component, "__name__") or not isinstance(cause, TypeError | ValueError):
        return None
    return _complaint(component, cause)


def _being_built(error: BaseException) -> Any:
    """The component that MONAI names in the error that it wrapped round the cause."""
    while error.__cause__ and error.__cause__.__cause__:
        error = error.__cause__
    named = re.match(r"Failed to instantiate component '([\w.]+)'", str(error))
    return pydoc.locate(named[1]) if named else None


def _complaint(component: Any, error: Exception) -> str | None:
    if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
        functions = [base.__init__ for base in getattr(component, "__mro__", ())] or [component]
        names = {name for function in functions for name in inspect.signature(function).parameters}
        return f"{component.__name__} has no argument {unknown[1]}.{did_you_mean(unknown[1], names)}"
    return None if component.__module__.startswith(SELF_CHECKING) else f"{component.__name__}: {first_line(error)}"
