"""This program's own outputs, which must not pass for ground truth."""

import os
from collections.abc import Iterable
from pathlib import Path

from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.outputs import LEDGER, OutputFolder


def own_outputs(paths: Iterable[Path], findings: Findings) -> set[Path]:
    """The files that the ledger of a folder above them knows as they are now. A note says that they are left out."""
    real = {path: Path(os.path.realpath(path)) for path in paths}
    above = {folder for path in real.values() for folder in path.parents}
    ledgers = {folder: OutputFolder(folder) for folder in above if (folder / LEDGER).is_file()}
    own = [
        path
        for path, target in real.items()
        if any(ledgers[folder].unchanged(target) for folder in target.parents if folder in ledgers)
    ]
    findings.left_out(own, "this program's own output is no ground truth until it is corrected")
    return set(own)
