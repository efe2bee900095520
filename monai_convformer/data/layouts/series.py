"""Which files are slices, frames, tiles or repeats of one scan, as far as the structure of their names tells."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from monai_convformer.data.layouts.words import NOT_A_PERSON, SEPARATORS, SIDE, YEAR, folded, spaced

# Fewer groups than this are more likely classes or sites than people.
MANY = 5

# A part of a scan, or a copy that was augmented, as Roboflow exports them.
PART = re.compile(
    r"(?<![^\W\d_])(?:slices?|slc|sl|frames?|frm|tiles?|patch|crop|section|aug|row|col|[xyz])[ _=-]?\d+(?:[ _,x-]\d+)*"
    r"|[ _-](?:[hv]?flip(?:ped)?|mirror(?:ed)?|rot(?:ated?)?\d+|aug(?:mented)?|copy)(?![^\W_])|\.rf\.[0-9a-f]{32}"
)
_NUMBER = re.compile(r"[^\W\d_]*[ _-]?\d+")
_INDEX = re.compile(r"[\W_][\W\d_]*")
_DATE = re.compile(r"(?:19|20)\d\d[-_]?[01]\d[-_]?[0-3]\d$")


@dataclass(frozen=True)
class Series:
    """What the names of one scan's files share. Unless it is `sure`, that may also be a class or a site."""

    key: str
    sure: bool


def series_by_name(names: Sequence[str], pictures: bool) -> list[Series | None]:
    """The scan of each name: `liver_3` for `liver_3_slice_005`, and `010` for `010_HC` beside `010_2HC`."""
    spelled = [folded(spaced(name)) for name in names]
    wholes = [PART.sub("", name).strip(f"{SEPARATORS}/") for name in spelled]
    if len({SIDE.sub("", whole).strip(f"{SEPARATORS}/") for whole in wholes}) < 2:  # frame_001, frame_002, ...
        wholes = spelled
    many = len(set(wholes)) >= MANY
    stated = {
        whole: Series(whole, many or _has_number(whole))
        for whole, name in zip(wholes, spelled, strict=True)
        if whole != name.strip(f"{SEPARATORS}/") and whole
    }
    scans = stated | _by_prefix(sorted(set(wholes)), pictures)
    return [scans.get(whole) for whole in wholes]


def _by_prefix(names: Sequence[str], pictures: bool) -> dict[str, Series]:
    """The shortest beginnings that divide the names into many groups, within which the rest only counts the files."""
    cuts = {name: list(_cuts(name)) for name in names}
    for level in range(0 if pictures else 1, max(map(len, cuts.values()), default=0)):
        keys = {name: name[: ends[level]] if level < len(ends) else name for name, ends in cuts.items()}
        sizes = Counter(keys.values())
        rests = Counter(name.removeprefix(key) for name, key in keys.items())
        tied = [name.removeprefix(key) for name, key in keys.items() if sizes[key] > 1]
        counting = sum(rests[rest] > 1 or bool(_INDEX.fullmatch(rest)) for rest in tied)
        # slide1_12 is likelier a scan's part than 1_12 or benign_12 is.
        least = 3 if pictures and level and all(key[:1].isalpha() for key in sizes) else MANY
        if tied and 2 * counting >= len(tied) and len(sizes) >= least and max(sizes.values()) <= 2 * len(names) / least:
            sure = bool(level) and len(sizes) >= (MANY if pictures else max(sizes.values()))
            return {name: Series(key.strip(SEPARATORS), sure and not _DATE.search(key)) for name, key in keys.items()}
    return {}


def _cuts(name: str) -> Iterator[int]:
    """Where the scan's name may end: before the first number, and after each that is no site, visit or year."""
    first = re.search(r"[\W_]\d|\d", name)
    yield first.start() if first and first.start() else len(name)
    for number in _NUMBER.finditer(name):
        text = number[0].strip(SEPARATORS)
        if not NOT_A_PERSON.fullmatch(text) and not YEAR.fullmatch(text):
            yield number.end()


def _has_number(name: str) -> bool:
    return len(list(_cuts(name))) > 1
