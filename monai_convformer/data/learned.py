"""Knowing the patients that a model has learned, from digests alone, among people who merely share their numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from monai_convformer.data.files import is_image_file, split_suffix
from monai_convformer.data.layouts import Case
from monai_convformer.data.layouts.patients import with_patients
from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.layouts.series import PART
from monai_convformer.data.layouts.words import folded
from monai_convformer.data.survey import Facts
from monai_convformer.utils.storage import digest

_UNIQUE = re.compile(r"[1-9]\d{5}")  # no two datasets count up to the same such number
_COUNTED = re.compile(
    r"(patient|pat|pt|p|subject|sub|case)?[\W_]*\d{1,4}"
)  # such as patient017, which says nothing of who that is
PUBLIC = "#"  # starts a mark that may be published. Any other could confirm a guessed name or hospital number


@dataclass(frozen=True)
class Learned:
    """What a model's records say of the cases that it has met."""

    images: Set[str] = frozenset()  # digests of the pixels that it was trained on
    marks: Set[str] = frozenset()  # of those cases' names and patients
    held_out: Set[str] = frozenset()  # digests of the pixels in its validation and test splits

    def __or__(self, other: "Learned") -> "Learned":
        return Learned(self.images | other.images, self.marks | other.marks, self.held_out | other.held_out)

    def among(self, cases: Sequence[Case], facts: Mapping[str, Facts]) -> set[str]:
        """The names of the cases that were trained on, and of their patients' other cases."""
        same = [case for case in cases if facts[case.name].pixels in self.images and not facts[case.name].blank]
        unmet = [case for case in cases if facts[case.name].pixels not in self.held_out]
        # A learned name on other pixels shows another dataset, which numbers its own people alike.
        if same or not any(_name_mark(case) in self.marks and not facts[case.name].blank for case in unmet):
            strangers = {
                case.patient
                for case in unmet
                if _name_mark(case) in self.marks and facts[case.name].pixels not in self.images
            }
            same += [
                case
                for case in unmet
                if case.patient not in strangers
                and any(mark in self.marks for mark in _possible_marks(case, facts[case.name]))
            ]
        patients = {case.patient for case in same} - {None}
        return {case.name for case in cases if case.patient in patients or facts[case.name].pixels in self.images}


def marks_of(cases: Sequence[Case], facts: Mapping[str, Facts]) -> set[str]:
    """Digests by which these cases' patients are known again: by their number, with their files' naming or grid."""
    marks = set(map(_name_mark, cases))
    owners = Counter(grid for _, grid in {(case.patient, _grid(facts[case.name])) for case in cases})
    for case in cases:
        if case.patient:
            own = facts[case.name]
            # The frames of one scan share its grid, while a later visit need not.
            marks.add(_naming_mark(case, _grid(own) if PART.search(folded(case.name)) and not own.picture else ""))
            if owners[_grid(own)] == 1 and not own.picture:
                marks.add(_mark("grid", case.patient, _grid(own)))
    return marks


def marks_of_names(names: Iterable[str]) -> set[str]:
    """As much as the names of cases tell, for a record that holds no marks."""
    cases = with_patients([Case(name, (Path(f"{name}.png"),), ()) for name in names], Findings(Path()))
    return {*map(_name_mark, cases), *(_naming_mark(case, "") for case in cases if case.patient)}


def _possible_marks(case: Case, facts: Facts) -> list[str]:
    if not case.patient:
        return []
    return [_naming_mark(case, ""), _naming_mark(case, _grid(facts)), _mark("grid", case.patient, _grid(facts))]


def _mark(kind: str, patient: str, *parts: str) -> str:
    return PUBLIC * bool(_COUNTED.fullmatch(folded(patient.rpartition("/")[2]))) + digest(kind, patient, *parts)


def _name(case: Case) -> str:
    """MONAI Label's cases keep their files' suffixes."""
    return split_suffix(case.name)[0] if is_image_file(case.name) else case.name


def _name_mark(case: Case) -> str:
    return digest("name", _name(case))


def _naming_mark(case: Case, grid: str) -> str:
    """`patient001_frame01` and `patient001_frame12` are named alike, and `patient0001_2CH_ED` otherwise."""
    patient = case.patient or ""
    if _UNIQUE.search(patient):
        return digest("naming", patient)
    start, number, rest = re.split(r"(\d+|$)", folded(_name(case)).rpartition("/")[2], maxsplit=1)
    pattern = re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", rest))
    return _mark("naming", patient, start, str(len(number)), pattern, grid)


def _grid(facts: Facts) -> str:
    return " ".join(f"{value:.4g}" for value in (*facts.shape, *facts.spacing))
