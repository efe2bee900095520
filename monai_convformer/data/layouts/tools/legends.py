"""Files that name the values of a dataset's masks: ITK-SNAP's label descriptions, and BIDS's dseg.tsv."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from monai_convformer.data.layouts.description import read_text
from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.layouts.tools.claims import beginning
from monai_convformer.data.layouts.walk import Tree
from monai_convformer.utils.errors import UserError

_LINE = r'^[ \t]*(\d{1,9})(?:[ \t]+[\d.]+){6}[ \t]+"(.*)"\s*$'
_DEFAULT = re.compile(r"Label \d+|")


def value_names(tree: Tree, findings: Findings) -> dict[int, str]:
    """The names on which all such files agree. If they differ, so may the meaning of the masks beside them."""
    names: dict[int, tuple[str, Path]] = {}
    for path in tree.others:
        for value, name in _bids_names(path) if path.name.endswith("dseg.tsv") else _snap_names(path):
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
    if re.search(_LINE.encode(), start.removeprefix(b"\xef\xbb\xbf"), re.MULTILINE):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if label := re.match(_LINE, line):
                yield int(label[1]), label[2].strip()
            elif line.strip()[:1].isdigit():
                raise UserError(f'{path}, line {number}: should be a label such as: 1 255 0 0 1 1 1 "liver"')


def _bids_names(path: Path) -> Iterator[tuple[int, str]]:
    for row in csv.DictReader(read_text(path).splitlines(), delimiter="\t"):
        if (row.get("index") or "").strip().isdecimal():
            yield int(row["index"]), (row.get("name") or "").strip()
