"""Stored files: written whole or not at all, versioned, and known by their content."""

import hashlib
import json
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import psutil

from monai_convformer.utils.errors import UserError

PARTIAL = ".partial-"
SETTLED_SECONDS = 3  # file systems' clocks are coarse, so a newer file could change again unnoticed


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same suffixes to write to; it replaces `path` only once it is complete."""
    partial = path.with_name(f"{PARTIAL}{os.getpid()}-{uuid.uuid4().hex[:8]}{''.join(path.suffixes[-2:])}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(path.parent.absolute())
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


@cache
def _remove_leftovers(folder: Path) -> None:
    """Those of processes that were killed while they wrote."""
    for path in folder.glob(f"{PARTIAL}*"):
        writer = re.match(rf"{re.escape(PARTIAL)}(\d+)-", path.name)
        if not (writer and psutil.pid_exists(int(writer[1]))):
            with suppress(OSError):
                path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")  # file names need not be Unicode


def write_json(path: Path, content: Any) -> None:
    write_text(path, to_json(content))


def to_json(content: Any) -> str:
    """Indented JSON with each list of numbers on one line."""
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
    return re.sub(r"\[\n[-+\de.,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text) + "\n"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot be read as JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} is given twice.")
    return dict(pairs)


def check_format(version: Any, newest: int, source: Path | str) -> None:
    if isinstance(version, int) and version > newest:
        raise UserError(
            f"{source}: has format version {version}, and this release reads up to {newest}. Upgrade monai-convformer."
        )


def digest(*parts: bytes | str) -> str:
    """A short name for some content."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part if isinstance(part, bytes) else os.fsencode(part)).digest())
    return hashed.hexdigest()[:24]


def files_digest(paths: Iterable[Path]) -> str:
    """A digest of the content of files. A folder, which is a DICOM series, stands for the files in it."""
    parts = []
    for path in paths:
        try:
            for member in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
                parts.append(_file_hash(member))
        except OSError as error:
            raise UserError(f"{path}: cannot be read: {error.strerror}.") from error
    return digest(*parts)


def _file_hash(path: Path) -> bytes:
    """Read once in a process, for as long as the file stays as it is."""
    stat = path.stat()
    is_settled = time.time() - max(stat.st_mtime, stat.st_ctime) > SETTLED_SECONDS
    state = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return (_read_hash if is_settled else _read_hash.__wrapped__)(path, state)


@lru_cache(maxsize=2**18)
def _read_hash(path: Path, state: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
