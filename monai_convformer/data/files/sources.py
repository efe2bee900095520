"""A case's label files, with what the dataset says about one that the file itself does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Annotation:
    """A label file that takes more than its path to read. It stands in for that path in messages."""

    path: Path
    structure: str = ""  # the one structure that the whole file outlines
    names: tuple[tuple[int, str], ...] = ()  # by stored value, from a list beside the file
    item: str = ""  # the image that is meant, in a file that annotates many

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name


Source = Path | Annotation
Sources = str | Source | Sequence[str | Source]


def as_sources(sources: Sources) -> list[Source]:
    items = [sources] if isinstance(sources, str | Source) else sources
    return [item if isinstance(item, Annotation) else Path(item) for item in items]


def as_annotation(source: Source) -> Annotation:
    return source if isinstance(source, Annotation) else Annotation(source)
