"""Which cases belong to one patient, as far as their names tell."""

import re
from collections.abc import Sequence
from dataclasses import replace

from monai_convformer.data.layouts.records import Case
from monai_convformer.data.layouts.words import whole

_PATIENT = whole(r"(?:patient|pat|subject|subj|sub)[ _-]?\d+(?!\d)")
_PERSONAL = re.compile(r"(?:p|id|case)[ _-]?\d+", re.IGNORECASE)
_COLLECTION = re.compile(
    r"(?:site|cent(?:er|re)|hospital|vendor|scanner|fold|part|batch|class|type|grade|stage|task|set|data|dataset|v)"
    r"[ _-]?\d+|\D*(?:19|20)\d\d",
    re.IGNORECASE,
)
# Fewer numbered folders than this are more likely classes or image sizes than people.
_MANY_FOLDERS = 5


def with_patients(cases: Sequence[Case]) -> list[Case]:
    """Give cases without a group theirs: `patient012` anywhere in the name, or else the outermost numbered folder."""
    many = len(set(filter(None, map(_numbered_folder, cases)))) >= _MANY_FOLDERS
    return [replace(case, group=case.group or _patient(case, many)) for case in cases]


def _patient(case: Case, many: bool) -> str | None:
    if match := _PATIENT.search(case.name):
        return case.name[: match.end()].rpartition("/")[2]
    folder = _numbered_folder(case)
    if folder and folder.isdigit():  # plain numbers often start again in each split
        return "/".join(filter(None, (case.split, folder))) if many else None
    if folder and (many or _PERSONAL.fullmatch(folder) or case.images[0].name.startswith(folder)):
        return folder
    return None


def _numbered_folder(case: Case) -> str | None:
    folders = (part for part in case.name.split("/") if part in case.images[0].parent.parts)
    return next((name for name in folders if name[-1].isdigit() and not _COLLECTION.fullmatch(name)), None)
