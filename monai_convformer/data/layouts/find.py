"""From a folder or a list to a dataset's cases."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_convformer.data.layouts.checks import check_cases, uniquely_named
from monai_convformer.data.layouts.description import identified_cases, legend, modalities, read_description
from monai_convformer.data.layouts.entries import Entry, describe, side_of
from monai_convformer.data.layouts.folds import given_folds
from monai_convformer.data.layouts.lists import Row, csv_rows, json_rows, listed_cases, listed_path
from monai_convformer.data.layouts.pairing import match_masks, pair
from monai_convformer.data.layouts.patients import with_patients
from monai_convformer.data.layouts.predicted import own_outputs
from monai_convformer.data.layouts.records import Case, Findings, Listing
from monai_convformer.data.layouts.walk import walk
from monai_convformer.utils.errors import UserError

DESCRIPTION = "dataset.json"
LOOKED_FOR = (
    "Looked for images/ beside labels/ or masks/, for names such as NAME.png with NAME_mask.png (or _seg, _gt, "
    "_label), for a folder per patient, and for the MM-WHS, ISIC, Decathlon and nnU-Net layouts. "
    "For any other, give a CSV file with the columns image and label."
)
# Public datasets, known by the name of every case's first mask.
_KNOWN = {
    "mmwhs": r"ct_(train|test)_\d{4}_label\..*",
    "mmwhs-mr": r"mr_(train|test)_\d{4}_label\..*",
    "isic": r"isic_\d{7}_segmentation\..*",
    "busi": r"(benign|malignant|normal) \(\d+\)_mask\..*",
}


def find_dataset(path: str | Path) -> Listing:
    """List the labelled cases of a folder, a MONAI datalist (.json) or a CSV file, without reading any pixels."""
    path = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (resolve() would leave a linked list's folder)
    if not path.exists():
        raise UserError(f"The dataset {path} does not exist. {LOOKED_FOR}")
    if path.name == DESCRIPTION and (path.parent / "imagesTr").is_dir():
        path = path.parent
    findings = Findings(path if path.is_dir() else path.parent)
    description: dict[str, Any] = {}
    source = path
    if path.is_dir():
        scans = walk(path)
        if found := _description_file(path, scans):
            source, description = found, read_description(found)
        cases = _folder_cases(scans, json_rows(description, source, findings), findings)
        layout = _layout(cases, description)
    elif path.suffix.lower() == ".json":
        description = read_description(path)
        cases, layout = listed_cases(json_rows(description, path, findings), findings), "datalist"
    elif path.suffix.lower() in (".csv", ".tsv"):
        cases, layout = listed_cases(csv_rows(path, findings), findings), "csv"
    else:
        raise UserError(f"{path} is not a dataset. Give a folder (unpack an archive first), a .json or a .csv list.")
    if not cases and not findings.problems:
        advice = " ".join(findings.notes) or 'Each row, or entry of "training", needs both.'
        raise UserError(f"{path} lists no image with a label. {advice}")
    cases, channels = uniquely_named(with_patients(cases, findings)), modalities(description, source)
    check_cases(cases, channels, findings)
    values = legend(description, source)
    identified = identified_cases(description).items()
    aliases = {name: listed_path(str(case.get("label")), source.parent) for name, case in identified}
    folds = given_folds(cases, source, aliases, findings)
    problems, notes = tuple(findings.problems), tuple(findings.notes)
    return Listing(
        findings.root,
        layout,
        tuple(cases),
        values.names,
        channels,
        problems,
        notes,
        folds,
        values.regions,
        values.ignore,
    )


def _description_file(root: Path, scans: Sequence[Path]) -> Path | None:
    """dataset.json, in the folder or in one that unpacking put inside it."""
    folders = {root} | {scan.parent.parent for scan in scans if scan.parent.name == "imagesTr" and scan.parent != root}
    found = sorted(folder / DESCRIPTION for folder in folders if (folder / DESCRIPTION).is_file())
    if len(found) > 1:
        raise UserError(f"{root} holds several datasets: {', '.join(str(f.parent) for f in found)}. Give one of them.")
    return found[0] if found else None


def _folder_cases(scans: Sequence[Path], rows: Sequence[Row], findings: Findings) -> list[Case]:
    entries = _without_mmwhs_extras(describe(_without_predictions(scans, findings), findings.root), findings)
    findings.problems += [f"{findings.show(e.path)}: a link to a missing file." for e in entries if not e.path.exists()]
    if any(row.labels for row in rows):
        # The list decides the splits that it labels. The Decathlon's never mentions labelsTs.
        sides = {row.split for row in rows if row.labels}
        rows = [row for row in rows if row.split in sides]
        listed = {path for row in rows for path in (*row.images, *row.labels)}
        rest = [entry for entry in entries if entry.path not in listed]
        decided = sides | {None, "train"}
        findings.left_out([entry.path for entry in rest if entry.split in decided], f"not listed in {DESCRIPTION}")
        return listed_cases(rows, findings) + pair([entry for entry in rest if entry.split not in decided], findings)
    masks = sum(entry.is_mask for entry in entries)
    if masks in (0, len(entries)):
        found = "only masks" if masks else "images but no masks" if scans else "no images"
        raise UserError(f"Found {found} in {findings.root}. {' '.join(findings.notes) or LOOKED_FOR}")
    return pair(_with_named_splits(entries, findings), findings)


def _without_predictions(scans: Sequence[Path], findings: Findings) -> Sequence[Path]:
    """An image whose only mask is a prediction goes with it, so that the corrected cases can be trained on."""
    own = own_outputs(scans, findings)
    if not own:
        return scans
    matches = match_masks(describe(scans, findings.root))
    pairs = [(image.path, mask.path) for mask, match in matches.items() if match for image in match.images]
    waiting = {image for image, _ in pairs} - {image for image, mask in pairs if mask not in own} - own
    findings.left_out(sorted(waiting), "the only mask is an uncorrected prediction")
    return [scan for scan in scans if scan not in own and scan not in waiting]


def _with_named_splits(entries: list[Entry], findings: Findings) -> list[Entry]:
    """train_001.png beside test_001.png. One such word alone may just be what the files are called."""
    named = [replace(entry, split=side_of(entry.stem)) for entry in entries]
    sides = sorted({entry.split for entry in named if entry.split})
    if len(sides) < 2 or any(entry.split for entry in entries):
        return entries
    findings.notes.append(f"The splits ({', '.join(sides)}) are taken from the files' names.")
    return named


def _without_mmwhs_extras(entries: list[Entry], findings: Findings) -> list[Entry]:
    extras = {r"(ct|mr)_test_\d{4}_label_encrypt.*": "MM-WHS's test labels are encrypted"}
    if any(re.fullmatch(_KNOWN["mmwhs"], entry.path.name) for entry in entries):
        extras[r"mr_(train|test)_\d{4}_.*"] = "the CT scans are used; give the mr_train folder to train on MRI"
    for pattern, why in extras.items():
        findings.left_out([entry.path for entry in entries if re.fullmatch(pattern, entry.stem)], why)
        entries = [entry for entry in entries if not re.fullmatch(pattern, entry.stem)]
    return entries


def _layout(cases: Sequence[Case], description: dict[str, Any]) -> str:
    if cases and all(case.images[0].parent.name.startswith("images") for case in cases):
        if all("_0000." in case.images[0].name for case in cases):
            return "nnunet"
        if description or any(case.images[0].parent.name == "imagesTr" for case in cases):
            return "decathlon"
    for layout, pattern in _KNOWN.items():
        if cases and all(re.fullmatch(pattern, case.labels[0].name, re.IGNORECASE) for case in cases):
            return layout
    return "folders"
