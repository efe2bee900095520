"""What a dataset holds: its cases, and whatever is wrong with them."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from monai_convformer.data.files.sources import Source

Side = Literal["train", "val", "test"]


@dataclass(frozen=True)
class Case:
    """One image, as a file or DICOM series per channel, with the masks whose union is its label."""

    name: str
    images: tuple[Path, ...]
    labels: tuple[Source, ...]
    split: Side | None = None
    group: str | None = None  # cases that share it stay on one side of a drawn split
    patient: str | None = None  # where a group is surely one person: the same in every folder that holds their scans
    fold: int | None = None


@dataclass(frozen=True)
class Fold:
    """Names of cases."""

    train: frozenset[str]
    val: frozenset[str]


@dataclass(frozen=True)
class Folds:
    """The folds that `source` gives, by their own numbers. Any of `problems` rules out training on a fold."""

    source: Path | None = None
    by_number: dict[int, Fold] = field(default_factory=dict)
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class Listing:
    """A dataset's labelled cases. Any of `problems` rules out training; `notes` say what was left out or joined."""

    root: Path
    layout: str
    cases: tuple[Case, ...]
    label_names: dict[int, str] = field(default_factory=dict)
    modalities: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    folds: Folds = field(default_factory=Folds)
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)  # each structure's stored values, if any has many
    ignore: tuple[int, ...] = ()  # the stored values of voxels that nobody labelled
    value_names: dict[int, str] = field(default_factory=dict)  # unlike `label_names`, only for the values that occur
    guess: tuple[dict[str, str], ...] = ()  # where the pairs are in doubt, the rows of a CSV file with the likeliest

    def named(self, labels: dict[str, int]) -> dict[str, int]:
        """Planned labels with `value_names` in place of the made-up names, where that keeps each name its own."""
        made_up = {
            name: v for name, v in labels.items() if v in self.value_names and name in ("foreground", f"label_{v}")
        }
        names = [self.value_names[value] if name in made_up else name for name, value in labels.items()]
        uses = Counter(map(str.casefold, names))
        return {new if uses[new.casefold()] == 1 else old: labels[old] for old, new in zip(labels, names, strict=True)}


@dataclass
class Findings:
    """Problems and notes, gathered along the way so that a user sees all of them at once."""

    root: Path
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def show(self, *sources: Source) -> str:
        """The paths as a message names them: from the dataset's folder where they lie inside it."""
        paths = map(Path, sources)
        return ", ".join((p.relative_to(self.root) if p.is_relative_to(self.root) else p).as_posix() for p in paths)

    def left_out(self, paths: list[Path], why: str) -> None:
        if paths:
            more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            self.notes.append(f"Left out {self.show(paths[0])}{more}: {why}.")
