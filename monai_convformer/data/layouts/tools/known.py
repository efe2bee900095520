"""Public datasets, and the files of theirs that are not for training."""

import re

from monai_convformer.data.layouts.entries import Entry
from monai_convformer.data.layouts.records import Findings

# Known by the name of every case's first mask.
KNOWN = {
    "mmwhs": r"ct_(train|test)_\d{4}_label\..*",
    "mmwhs-mr": r"mr_(train|test)_\d{4}_label\..*",
    "isic": r"isic_\d{7}_segmentation\..*",
    "busi": r"(benign|malignant|normal) \(\d+\)_mask\..*",
}


def without_mmwhs_extras(entries: list[Entry], findings: Findings) -> list[Entry]:
    extras = {r"(ct|mr)_test_\d{4}_label_encrypt.*": "MM-WHS's test labels are encrypted"}
    if any(re.fullmatch(KNOWN["mmwhs"], entry.path.name) for entry in entries):
        extras[r"mr_(train|test)_\d{4}_.*"] = "the CT scans are used; give the mr_train folder to train on MRI"
    for pattern, why in extras.items():
        findings.left_out([entry.path for entry in entries if re.fullmatch(pattern, entry.stem)], why)
        entries = [entry for entry in entries if not re.fullmatch(pattern, entry.stem)]
    return entries


def without_alternatives(entries: list[Entry], findings: Findings) -> list[Entry]:
    """DRIVE's 2nd_manual is there to be compared with 1st_manual, and AbdomenAtlas has each label twice."""
    folders = {entry.path.parent for entry in entries}
    second = {folder.with_name("2nd_manual") for folder in folders if folder.name == "1st_manual"}
    others = [
        entry.path
        for entry in entries
        if entry.path.parent in second
        or (entry.stem == "combined_labels" and entry.path.with_name("segmentations") in folders)
    ]
    findings.left_out(others, "another folder has the labels that are used")
    unused = set(others)
    return [entry for entry in entries if entry.path not in unused]
