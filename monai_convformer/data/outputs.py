"""An output folder that knows which of its files this program wrote."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import atomic_write, files_digest

LEDGER = ".convformer-ledger.jsonl"


class OutputFolder:
    """A ledger holds the digest of each file written. A file that it does not know, or an edited one, is kept."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise UserError(f"--output_dir: {path} is a file, not a folder.")
        self.path = path
        self._contents: dict[str, set[str]] = defaultdict(set)
        self._jobs: dict[str, tuple[str, str]] = {}
        self._sources: dict[str, Sequence[str]] = {}
        self._latest: dict[str, Any] = {}
        self.notes: dict[str, Any] = {}  # by job: what was recorded with its file
        for line in (path / LEDGER).read_bytes().splitlines() if (path / LEDGER).is_file() else ():
            with suppress(ValueError):  # a crash can cut a line short
                self._note(*json.loads(line))

    def finished(self, job: str) -> Path | None:
        """The file that `job` wrote, if it is still as it was."""
        name, content = self._jobs.get(job, ("", ""))
        path = self.path / name
        return path if name and path.is_file() and files_digest([path]) == content else None

    def latest_notes(self) -> dict[str, Any]:
        """By name, for the files that have a note and are still there."""
        return {name: note for name, note in self._latest.items() if note and (self.path / name).is_file()}

    def wrote(self, path: Path) -> bool:
        """Whether `path` is one of the ledger's files, edited or not."""
        return self._name(path) in self._contents

    def unchanged(self, path: Path) -> bool:
        """Whether `path` is one of the ledger's files, and as it was written."""
        return self.wrote(path) and files_digest([path]) in self._contents[self._name(path)]

    def discard(self, name: str) -> None:
        """Remove a file that is out of date, unless it is foreign or was edited."""
        if name in self._contents and (self.path / name).is_file() and self.unchanged(self.path / name):
            (self.path / name).unlink()

    def refuse_foreign(self, name: str) -> None:
        path = self.path / name
        if path.exists() and files_digest([path]) not in self._contents.get(name, ()):
            raise UserError(f"{path}: was made or changed by something else. Move it, or use another --output_dir.")

    @contextmanager
    def writing(self, name: str, job: str = "", source: Sequence[str] = (), note: Any = None) -> Iterator[Path]:
        """`source` holds digests of where the input lies and of its content. With both changed, it is another scan."""
        self.refuse_foreign(name)
        earlier = self._sources.get(name) if (self.path / name).exists() else None
        if earlier and not set(earlier) & set(source):
            raise UserError(
                f"{self.path / name}: was made from another image of that name. "
                "Give both as --input in one command, or use another --output_dir."
            )
        with atomic_write(self.path / name) as partial:
            yield partial
            entry = name, files_digest([partial]), job, source, note
            with (self.path / LEDGER).open("a", encoding="ascii") as ledger:  # first, so that no file is ever unknown
                ledger.write(f"\n{json.dumps(entry)}")
            self._note(*entry)

    def _name(self, path: Path) -> str:
        path, folder = path.resolve(), self.path.resolve()
        return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else ""

    def _note(self, name: str, content: str, job: str, source: Sequence[str], note: Any = None) -> None:
        self._sources[name], self._latest[name] = source, note
        self._contents[name].add(content)
        self._jobs[job], self.notes[job] = (name, content), note


def written_by_us(paths: Iterable[Path]) -> set[Path]:
    """The files, edited or not, that the ledger of any folder above them knows."""
    real = {path: path.resolve() for path in paths}
    above = {folder for parent in {path.parent for path in real.values()} for folder in (parent, *parent.parents)}
    known = {f / name for f in above if (f / LEDGER).is_file() for name in OutputFolder(f)._contents}
    return {path for path, target in real.items() if target in known}
