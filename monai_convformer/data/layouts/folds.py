"""The folds that a dataset gives: nnU-Net's `splits_final.json`, or a list's `fold` field."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from monai_convformer.data.layouts.description import read_description
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.records import Case, Findings, Fold, Folds
from monai_convformer.data.layouts.walk import stem_of
from monai_convformer.data.layouts.words import folded
from monai_convformer.utils.errors import UserError

SPLITS = "splits_final.json"
PREPROCESSED = "nnUNet_preprocessed"  # the folder, and the environment variable that gives it


def given_folds(cases: Sequence[Case], source: Path, aliases: Mapping[str, Path], findings: Findings) -> Folds:
    """The folds of the dataset that `source` holds or describes. `aliases` has the labels by nnU-Net's identifiers."""
    pool = [case for case in cases if case.split != "test"]
    if numbers := sorted({case.fold for case in pool if case.fold is not None}):
        everyone = frozenset(case.name for case in pool)
        vals = {number: frozenset(case.name for case in pool if case.fold == number) for number in numbers}
        folds = {number: Fold(everyone - val, val) for number, val in vals.items()}
    elif path := _splits_file(source if source.is_dir() else source.parent):
        try:
            folds, source = _read_splits(path, pool, aliases), path
        except UserError as error:
            return Folds(path, {}, (str(error),))
    else:
        return Folds()
    problems = [
        f"{source}: fold {number} {fault}." for number, fold in folds.items() for fault in _faults(fold, pool, findings)
    ]
    return Folds(source, folds, tuple(problems))


def _splits_file(folder: Path) -> Path | None:
    """nnU-Net keeps it in the dataset's namesake under nnUNet_preprocessed."""
    above = [folder.parent.parent / PREPROCESSED, Path(os.environ.get(PREPROCESSED, PREPROCESSED))]
    places = [folder, *(place / folder.name for place in above)]
    return next((place / SPLITS for place in places if (place / SPLITS).is_file()), None)


def _read_splits(path: Path, cases: Sequence[Case], aliases: Mapping[str, Path]) -> dict[int, Fold]:
    entries = read_description(path).get("cases")
    if not entries or not all(
        isinstance(entry, dict) and isinstance(entry.get(side), list) for entry in entries for side in ("train", "val")
    ):
        raise UserError(f'{path} should hold a list of folds such as [{{"train": ["a", "b"], "val": ["c"]}}].')
    by_label = {case.labels[0]: case.name for case in cases}
    stems = grouped(by_label, lambda label: folded(stem_of(Path(label))))
    known = {stem: by_label[labels[0]] for stem, labels in stems.items() if len(labels) == 1}
    known |= {folded(case.name): case.name for case in cases}
    known |= {folded(alias): by_label[label] for alias, label in aliases.items() if label in by_label}

    def names(identifiers: Sequence[object]) -> frozenset[str]:
        if unknown := [str(name) for name in identifiers if folded(str(name)) not in known]:
            raise UserError(f"{path}: names cases that are not among the training cases: {', '.join(unknown[:5])}.")
        return frozenset(known[folded(str(name))] for name in identifiers)

    return {number: Fold(names(entry["train"]), names(entry["val"])) for number, entry in enumerate(entries)}


def _faults(fold: Fold, cases: Sequence[Case], findings: Findings) -> Iterator[str]:
    if not fold.train or not fold.val:
        yield f"has no case to {'validate' if fold.train else 'train'} on"
    learned = {case.patient or case.images: case for case in cases if case.name in fold.train}
    held_out = {case.patient or case.images: case for case in cases if case.name in fold.val}
    for patient, case in held_out.items():
        if twin := learned.get(patient):
            places = f"train ({findings.show(twin.images[0])}) and val ({findings.show(case.images[0])})"
            yield f"has one patient in {places}. Keep a patient's scans in one fold, or remove the folds to draw others"
