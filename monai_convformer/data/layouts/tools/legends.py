"""Files that name the values of a dataset's masks: ITK-SNAP's label descriptions, and BIDS's dseg.tsv."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from monai_convformer.data.layouts.description import read_text
from monai_convformer.data.layouts.records import Case, Findings
from monai_convformer.data.layouts.tools.claims import beginning
from monai_convformer.data.layouts.walk import Tree
from monai_convformer.utils.errors import UserError

_LINE = r'^[ \t]*(\d{1,9})(?:[ \t]+[\d.]+){6}[ \t]+"(.*)"\s*$'
_DEFAULT = re.compile(r"Label \d+|")


def value_names(tree: Tree, cases: Sequence[Case], findings: Findings) -> dict[int, str]:
    """The names on which all such files agree. If they differ, so may the meaning of the masks beside them."""
    names: dict[int, tuple[str, Path]] = {}
    above = {folder for own in {Path(case.labels[0]).parent for case in cases} for folder in (own, *own.parents)}
    for path in tree.others:
        is_bids = path.name.endswith("dseg.tsv") and path.parent in above  # and not another pipeline's
        for value, name in _bids_names(path) if is_bids else _snap_names(path):
            if value and not _DEFAULT.fullmatch(name):
                known, source = names.setdefault(value, (name, path))
                if known.casefold() != name.casefold():
                    findings.problems.append(
                        f"{findings.show(path)}: calls the value {value} {name!r}, but {findings.show(source)} calls "
                        f"it {known!r}. Give each structure one value and name throughout."
                    )
    return {value: name for value, (name, _) in sorted(names.items())}


def _snap_names(path: Path) -> Iterator[tuple[int, str]]:
    start = beginning(path, 4096) if path.suffix.lower() in (".txt", ".label", ".labels") else b""
    if re.search(_LINE.encode(), start.removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"\n"), re.MULTILINE):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if label := re.match(_LINE, line):
                yield int(label[1]), label[2].strip()
            elif line.strip()[:1].isdigit():
                raise UserError(f'{path}, line {number}: should be a label such as: 1 255 0 0 1 1 1 "liver"')


def _bids_names(path: Path) -> Iterator[tuple[int, str]]:
    for row in csv.DictReader(read_text(path).splitlines(), delimiter="\t"):
        if (row.get("index") or "").strip().isdecimal():
            yield int(row["index"]), (row.get("name") or "").strip()
