"""What the reader of a tool's layout finds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from monai_convformer.data.files.sources import Source
from monai_convformer.data.layouts.records import Side


@dataclass(frozen=True)
class Pair:
    """A case. Its image's path gives the name and the split, where the tool does not."""

    images: tuple[Path, ...]
    labels: tuple[Source, ...]
    split: Side | None = None
    name: str | None = None
    group: str | None = None


@dataclass(frozen=True)
class Claim:
    pairs: list[Pair] = field(default_factory=list)
    products: set[Path] = field(default_factory=set)  # further masks and pictures that the tool made
    unused: set[Path] = field(default_factory=set)  # images that a note or a problem already accounts for

    @classmethod
    def of(cls, claims: Iterable["Claim"]) -> "Claim":
        joined = cls()
        for claim in claims:
            joined.pairs.extend(claim.pairs)
            joined.products.update(claim.products)
            joined.unused.update(claim.unused)
        return joined

    @cached_property
    def files(self) -> set[Path]:
        return {Path(one) for pair in self.pairs for one in (*pair.images, *pair.labels)} | self.products | self.unused


def closest(path: Path, candidates: Sequence[Path]) -> list[Path]:
    """The candidates that share the most leading folders with `path`."""
    above = set(path.parents)
    shared = [len(above.intersection((one, *one.parents))) for one in candidates]
    most = max(shared, default=0)
    return [one for one, count in zip(candidates, shared, strict=True) if count == most]


def beginning(path: Path, size: int = 2**16) -> bytes:
    """The first bytes of a file that may be anything, or none."""
    if not path.is_file():
        return b""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return b""
