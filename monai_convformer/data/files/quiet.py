"""Silencing the file libraries for one call, since their warnings and log lines quote header values.

`warnings.catch_warnings` would silence every thread, and is not safe in several. These filters match only in a thread
that is inside `quiet`, and are in place only while there is one.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LOGGERS = (
    *("pydicom", "pydicom.pixels.decoders.base", "pydicom.pixels.utils", "pydicom.pixels.processing"),
    *("highdicom.base", "highdicom.image", "highdicom.seg.sop", "nibabel.global", "tifffile", "imagecodecs"),
)
_LOCK = threading.Lock()
_threads: list[int] = []  # one entry for each call that is under way


class _InQuietThread:
    """A filter for `warnings`, which takes it for a pattern, and for `logging`."""

    def match(self, text: str) -> bool:
        return threading.get_ident() in _threads

    def filter(self, record: logging.LogRecord) -> bool:
        return threading.get_ident() not in _threads


_FILTER = _InQuietThread()
_IGNORE = ("ignore", _FILTER, Warning, None, 0)


@contextmanager
def quiet() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    with _LOCK:
        _threads.append(threading.get_ident())
        filters: Any = warnings.filters
        if filters[:1] != [_IGNORE]:
            filters.insert(0, _IGNORE)
        for logger in loggers:
            logger.addFilter(_FILTER)
    try:
        yield
    finally:
        with _LOCK:
            _threads.remove(threading.get_ident())
            if not _threads:
                filters = warnings.filters
                while _IGNORE in filters:
                    filters.remove(_IGNORE)
                for logger in loggers:
                    logger.removeFilter(_FILTER)
