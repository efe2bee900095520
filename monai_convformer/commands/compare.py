"""`convformer compare`: the paired differences between evaluations of the same cases."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_convformer.options import CompareOptions
from monai_convformer.reports.comparison import Comparison
from monai_convformer.reports.evaluation import Evaluation
from monai_convformer.reports.page import REPORT
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.validation import checked

logger = logging.getLogger(__name__)


def compare(**typed: Any) -> Comparison:
    """Compare each of the `evaluations` with the first, and write the tables and the report to `output_dir`."""
    options = checked(CompareOptions, typed, "--")
    folders = options.evaluations
    if len({folder.resolve() for folder in folders}) < max(len(folders), 2):
        raise UserError("Give two or more different folders that evaluate or score wrote.")
    names = options.names or _names(folders)
    if not len(names) == len({*names}) == len(folders):
        raise UserError(f"--names: give {len(folders)} different names, one for each evaluation.")
    comparison = Comparison(dict(zip(names, map(Evaluation.read, folders), strict=True)), options.scores)
    comparison.write(options.output_dir)
    logger.info("\n".join([comparison.markdown(), *comparison.notes, f"The report is {options.output_dir / REPORT}."]))
    return comparison


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart: a report should not give the rest away."""
    paths = [folder.resolve().parts for folder in folders]

    def name(parts: tuple[str, ...]) -> str:
        endings = (parts[-length:] for length in range(1, len(parts) + 1))
        return "/".join(next(end for end in endings if sum(other[-len(end) :] == end for other in paths) == 1))

    return [*map(name, paths)]
