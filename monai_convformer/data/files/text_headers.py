"""The plain-text headers of NRRD and MetaImage files, for the fields that ITK does not pass on."""

import itertools
import re
from pathlib import Path


def text_header(path: Path) -> tuple[dict[str, str], int]:
    """The fields by lower-case name, and the header's length in bytes."""
    fields = {}
    with path.open("rb") as file:
        is_nrrd = file.peek(4).startswith(b"NRRD")
        while line := file.readline(1 << 20):
            if is_nrrd and not line.strip():
                break
            if match := re.match(r"([\w ]+?) *(?::=|:|=)(.*)", line.decode(errors="replace")):
                fields[match[1].lower()] = match[2].strip()
            if "elementdatafile" in fields:
                break
        return fields, file.tell()


def slicer_segments(path: Path) -> dict[int, dict[int, str]]:
    """The names of a 3D Slicer segmentation's segments, by layer and then by value."""
    fields, _ = text_header(path)
    layers: dict[int, dict[int, str]] = {}
    for index in itertools.takewhile(lambda index: f"segment{index}_name" in fields, itertools.count()):
        # Older versions of Slicer state neither, and give each segment a layer to itself.
        layer = int(fields.get(f"segment{index}_layer", index))
        value = int(fields.get(f"segment{index}_labelvalue", 1))
        layers.setdefault(layer, {})[value] = fields[f"segment{index}_name"]
    return layers
