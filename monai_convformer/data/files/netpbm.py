"""PGM and PPM. Pillow stretches their values to fill 8 or 16 bits, and cuts colour to 8."""

import math
import re
from pathlib import Path

import numpy as np

from monai_convformer.data.files.guards import MAX_PIXELS, check_size

_FIELD = rb"(?:\s|#[^\r\n]*+)++(\d{1,10})"
_HEADER = re.compile(rb"P([2356])" + 3 * _FIELD + rb"\s")


def netpbm_pixels(path: Path) -> np.ndarray | None:
    """The stored (rows, columns, channels), if the file is of this kind."""
    with path.open("rb") as file:
        if file.read(1) != b"P" or not (header := _HEADER.match(b"P" + file.read(1 << 16))):
            return None
        kind, width, height, top = map(int, header.groups())
        check_size((width, height), MAX_PIXELS, path)
        shape, dtype = (height, width, 3 if kind in (3, 6) else 1), np.dtype("u1" if top < 256 else ">u2")
        file.seek(header.end())
        values = np.fromfile(file, dtype.name if kind < 5 else dtype, math.prod(shape), sep=" " if kind < 5 else "")
    return values.reshape(shape)
