"""From a folder or a list to a dataset's cases."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_convformer.data.layouts.causes import each_cause_once
from monai_convformer.data.layouts.checks import check_cases, uniquely_named
from monai_convformer.data.layouts.description import (
    DESCRIPTION,
    identified_cases,
    legend,
    listed_path,
    modalities,
    read_description,
)
from monai_convformer.data.layouts.folders import LOOKED_FOR, coco_cases, folder_cases
from monai_convformer.data.layouts.folds import given_folds
from monai_convformer.data.layouts.lists import csv_rows, json_rows, listed_cases
from monai_convformer.data.layouts.patients import with_patients
from monai_convformer.data.layouts.records import Case, Findings, Listing
from monai_convformer.data.layouts.tools import coco
from monai_convformer.data.layouts.tools.known import KNOWN
from monai_convformer.data.layouts.tools.legends import value_names
from monai_convformer.data.layouts.walk import list_tree
from monai_convformer.utils.errors import UserError


def find_dataset(path: str | Path) -> Listing:
    """List the labelled cases of a folder, a MONAI datalist (.json) or a CSV file, without reading any pixels."""
    path = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (resolve() would leave a linked list's folder)
    if not path.exists():
        raise UserError(f"The dataset {path} does not exist. {LOOKED_FOR}")
    if path.name == DESCRIPTION and (path.parent / "imagesTr").is_dir():
        path = path.parent
    findings = Findings(path if path.is_dir() else path.parent)
    description: dict[str, Any] = {}
    source, names, guess = path, dict[int, str](), tuple[dict[str, str], ...]()
    if path.is_dir():
        tree = list_tree(path)
        if found := _description_file(path, tree.scans):
            source, description = found, read_description(found)
        cases, guess = folder_cases(tree, json_rows(description, source, findings), findings)
        layout, names = _layout(cases, description), value_names(tree, cases, findings)
    elif coco.is_coco(path):
        findings.root = coco.home_of(path)
        cases, layout = coco_cases(path, findings), "coco"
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
    return Listing(
        root=findings.root,
        layout=layout,
        cases=tuple(cases),
        label_names=values.names,
        modalities=channels,
        problems=tuple(each_cause_once(findings.problems)),
        notes=tuple(findings.notes),
        folds=folds,
        regions=values.regions,
        ignore=values.ignore,
        value_names=names,
        guess=guess,
    )


def _description_file(root: Path, scans: Sequence[Path]) -> Path | None:
    """dataset.json, in the folder or in one that unpacking put inside it."""
    folders = {root} | {scan.parent.parent for scan in scans if scan.parent.name == "imagesTr" and scan.parent != root}
    found = sorted(folder / DESCRIPTION for folder in folders if (folder / DESCRIPTION).is_file())
    if len(found) > 1:
        raise UserError(f"{root} holds several datasets: {', '.join(str(f.parent) for f in found)}. Give one of them.")
    return found[0] if found else None


def _layout(cases: Sequence[Case], description: dict[str, Any]) -> str:
    if cases and all(case.images[0].parent.name.startswith("images") for case in cases):
        if all("_0000." in case.images[0].name for case in cases):
            return "nnunet"
        if description or any(case.images[0].parent.name == "imagesTr" for case in cases):
            return "decathlon"
    for layout, pattern in KNOWN.items():
        if cases and all(re.fullmatch(pattern, case.labels[0].name, re.IGNORECASE) for case in cases):
            return layout
    return "folders"
