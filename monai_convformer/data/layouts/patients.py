"""Which cases belong to one patient, as far as their names tell, and whether one stands in two splits."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from monai_convformer.data.files.names import PICTURE, suffix_of
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.records import Case, Findings
from monai_convformer.data.layouts.series import MANY, series_by_name
from monai_convformer.data.layouts.words import NOT_A_PERSON, SCANS, SIDE, SITES, YEAR, folded, whole

_PATIENT = whole(r"(?:patient|pat|subject|subj|sub)[ _-]?\d+(?!\d)")
# Weaker words. After other text, p1 is more likely a patch or a page.
_PERSONAL = whole(r"(?:(?:case|id|pid|^p)[ _-]?\d+|p[ _-]?\d\d+)(?!\d)")
_PATCH = re.compile(r"((?:slide|wsi|im(?:g|age)?|tile)[ _-]?\d+[ _-])p[ _-]?\d+", re.IGNORECASE)
_SITE = whole(rf"(?:{SITES})[ _-]?[^\W_]+")
_SCAN = whole(rf"(?:{SCANS})(?:[ _-]?\d+)?")
_STATE_THEM = "To state who is who, list the cases in a CSV file with a 'patient' column."


@dataclass(frozen=True)
class _Claim:
    """A case with its patient. Equal patients of different `origin` (siteA/p1, siteB/p1) may be two people."""

    case: Case
    origin: str = ""
    guessed: bool = False
    sure: bool = True

    @property
    def side(self) -> str:
        return self.case.split or "train"


def with_patients(cases: Sequence[Case], findings: Findings) -> list[Case]:
    """Guess the groups that are not given, generously: to keep two people on one side does no harm."""
    levels = defaultdict(set)
    for case in cases:
        for level, folder in enumerate(_numbered_folders(case)):
            levels[level].add(folder)
    # What every file is called (p53_001, p53_002) names no patient.
    by_stem = len({found[0] for case in cases if (found := _personal_in_stem(case))}) > 1
    people = {level: len(names) for level, names in levels.items() if not all(map(YEAR.fullmatch, names))}
    claims = _with_series(
        [
            _Claim(replace(case, group=_one_spelling(case.group))) if case.group else _guess(case, people, by_stem)
            for case in cases
        ]
    )
    _check_sides([claim for claim in claims if claim.case.group and claim.sure], findings)
    return _identified(claims)


def _one_spelling(patient: str) -> str:
    """For `P017`, `p17` and `P-017`, and for the `17.0` or `1,017` that a spreadsheet makes of a number."""
    text = folded(unicodedata.normalize("NFKC", patient))
    if re.fullmatch(r"[1-9]\d{0,2}([,. '])\d{3}(?:\1\d{3})*", text):
        text = re.sub(r"\D", "", text)
    elif re.fullmatch(r"\d+\.0|\d\.\d+e\+?\d\d?", text):
        text = f"{Decimal(text):.0f}"
    words = re.findall(r"[^\W\d_]+|\d+", text)
    return " ".join(word.lstrip("0") or "0" for word in words) or patient


def _with_series(claims: list[_Claim]) -> list[_Claim]:
    """Where no word names a patient, the files of one scan stand in for one."""
    rest = [index for index, claim in enumerate(claims) if not claim.case.group]
    pictures = all(suffix_of(claims[index].case.images[0]) in (*PICTURE, ".dcm") for index in rest)
    for index, series in zip(rest, series_by_name([claims[i].case.name for i in rest], pictures), strict=True):
        if series:
            claims[index] = _Claim(replace(claims[index].case, group=series.key), guessed=True, sure=series.sure)
    return claims


def _identified(claims: Sequence[_Claim]) -> list[Case]:
    """Tell apart the people who only share a number, and join the spellings of one."""
    known = [claim for claim in claims if claim.case.group and claim.sure]
    first_side: dict[tuple[str, str | None], str] = {}
    for claim in sorted(known, key=lambda claim: claim.side != "train"):
        first_side.setdefault((claim.origin, claim.case.group), claim.side)

    def patient(claim: _Claim) -> str | None:
        if not claim.case.group or not claim.sure:
            return None
        anew = claim.side if first_side[claim.origin, claim.case.group] != claim.side else ""
        return "/".join(filter(None, (anew, claim.origin, _one_spelling(claim.case.group))))

    return [replace(claim.case, patient=patient(claim)) for claim in claims]


def _guess(case: Case, people: dict[int, int], by_stem: bool) -> _Claim:
    patient = next(_candidates(case, people, by_stem), None)
    if patient is None:
        return _Claim(case)
    before = _SCAN.sub("", SIDE.sub("", case.name.partition(patient)[0]))
    origin = re.sub(r"[\W_]", "", "".join([before, *_SITE.findall(case.name)])).lower()
    if patient.isdigit():  # plain numbers often start again in each split
        patient = "/".join(filter(None, (case.split, patient)))
    return _Claim(replace(case, group=patient.lower()), origin, guessed=True)


def _candidates(case: Case, people: dict[int, int], by_stem: bool) -> Iterator[str]:
    """The parts of the name that may be the patient, the surest first. `people` counts the folders at each level."""
    yield from _PATIENT.findall(case.name)
    for folder in _folders(case):
        yield from _PERSONAL.findall(folder)
    for level, folder in enumerate(_numbered_folders(case)):
        carried = not folder.isdigit() and case.images[0].name.startswith(folder)
        if level in people and (carried or people[level] >= MANY):
            yield folder
    if by_stem:
        yield from _personal_in_stem(case)


def _personal_in_stem(case: Case) -> list[str]:
    return _PERSONAL.findall(_PATCH.sub(r"\1", case.name.rpartition("/")[2]))


def _folders(case: Case) -> list[str]:
    return [part for part in case.name.split("/") if part in case.images[0].parent.parts]


def _numbered_folders(case: Case) -> list[str]:
    return [name for name in _folders(case) if name[-1].isdigit() and not NOT_A_PERSON.fullmatch(name)]


def _check_sides(claims: Sequence[_Claim], findings: Findings) -> None:
    """Refuse a patient in two splits, unless the names leave room for two people."""

    def divided(among: Sequence[_Claim]) -> Iterator[dict[str, _Claim]]:
        patients = grouped(among, lambda claim: claim.case.group).values()
        return (sides for same in patients if len(sides := {claim.side: claim for claim in same}) > 1)

    def places(sides: dict[str, _Claim]) -> str:
        return " and ".join(f"{side} ({findings.show(claim.case.images[0])})" for side, claim in sides.items())

    leaks: dict[str | None, dict[str, _Claim]] = {}
    for kin in grouped(claims, lambda claim: claim.origin).values():
        by_side = grouped(kin, lambda claim: claim.side)
        for names, patients in grouped(divided(kin), frozenset).items():
            if not _restarts([by_side[side] for side in names]):
                leaks |= {claim.case.group: sides for sides in patients for claim in sides.values()}
    for sides in leaks.values():
        advice = f" {_STATE_THEM}" if any(claim.guessed for claim in sides.values()) else ""
        findings.problems.append(f"One patient stands in {places(sides)}. Keep a patient's scans in one split.{advice}")
    if namesakes := next(divided([claim for claim in claims if claim.case.group not in leaks]), None):
        findings.notes.append(
            f"Patient numbers recur, as in {places(namesakes)}. They are taken for different people, numbered anew in "
            f"each split or cohort. {_STATE_THEM}"
        )


def _restarts(sides: Sequence[Sequence[_Claim]]) -> bool:
    """Whether each split counts its guessed patients up from the same number, with few gaps."""
    if not all(claim.guessed for side in sides for claim in side):
        return False
    runs = [{int(re.findall(r"\d+", f"0 {claim.case.group}")[-1]) for claim in side} for side in sides]
    if len(set(map(min, runs))) > 1 or any(max(run) - min(run) >= 1.5 * len(run) for run in runs):
        return False
    # Slices dealt out at random give such runs too, but of about one length, and no name is on two sides.
    names = [{SIDE.sub("", claim.case.name) for claim in side} for side in sides]
    return bool(set.intersection(*names)) or 1 < min(map(len, runs)) <= max(map(len, runs)) / 2
