"""NRRD and MetaImage volumes."""

import math
import re
import zlib
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from monai_convformer.data.files.guards import MAX_VOXELS, check_size
from monai_convformer.data.files.itk_io import read_with_itk
from monai_convformer.data.files.names import NRRD, suffix_of
from monai_convformer.data.files.nifti import geometry_header
from monai_convformer.data.files.scan import MILLIMETRES, Scan, check_affine, volume_scan
from monai_convformer.data.files.text_headers import text_header
from monai_convformer.utils.errors import UserError

_BYTES = {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8, "FLOAT": 4, "DOUBLE": 8}


def read_nrrd_or_meta(path: Path) -> Scan:
    fields, header_length = text_header(path)
    if suffix_of(path) in NRRD:
        array, affine = _read_nrrd(path, fields, header_length)
        oriented = "space directions" in fields and bool(
            re.match("left|right|[lr][ap]s", fields.get("space", ""), re.I)
        )
        unit = fields.get("space units", "mm").split()[0].strip('"')
        affine[:3] *= MILLIMETRES.get(unit, 1.0)
    else:
        _check_meta_data(path, fields, header_length)
        array, affine = read_with_itk(path, "MetaImageIO")
        oriented = not fields.keys().isdisjoint({"transformmatrix", "orientation", "rotation"})
    check_affine(affine, path)
    scan = volume_scan(array, affine, path, geometry_header(affine, array.shape[1:]), oriented=oriented)
    is_colour = re.search("color|vector", fields.get("kinds", "")) or int(fields.get("elementnumberofchannels", 1)) > 1
    return scan if is_colour else replace(scan, frames=len(array))


def _read_nrrd(path: Path, fields: dict[str, str], header_length: int) -> tuple[np.ndarray, np.ndarray]:
    directions = [vector.split(",") for vector in re.findall(r"\((.*?)\)", fields.get("space directions", ""))]
    if [*map(len, directions)] != [3, 3]:
        return read_with_itk(path, "NrrdImageIO")
    # ITK refuses a plane in 3D space, so it gets a header with a third axis, which points to the same data.
    check_size(tuple(map(int, fields["sizes"].split())), MAX_VOXELS, path)
    normal = np.cross(*np.array(directions, float))
    normal /= np.linalg.norm(normal) or 1
    kept = ("type", "encoding", "endian", "space", "space dimension", "space origin", "byte skip", "line skip")
    name = fields.get("data file") or fields.get("datafile")
    header = {key: fields[key] for key in kept if key in fields} | {
        "dimension": int(fields["dimension"]) + 1,
        "sizes": f"{fields['sizes']} 1",
        "space directions": f"{fields['space directions']} ({','.join(map(str, normal))})",
        "kinds": " ".join(
            "domain" if axis != "none" else "list" for axis in re.findall(r"none|\(", fields["space directions"])
        )
        + " domain",
        "data file": "./data",
    }
    with TemporaryDirectory() as folder, (path.parent / name if name else path).open("rb") as file:
        file.seek(0 if name else header_length)
        Path(folder, "data").write_bytes(file.read())
        lines = ["NRRD0004", *(f"{key}: {value}" for key, value in header.items())]
        Path(folder, "plane.nhdr").write_text("\n".join(lines) + "\n")
        return read_with_itk(Path(folder, "plane.nhdr"), "NrrdImageIO")


def _check_meta_data(path: Path, fields: dict[str, str], header_length: int) -> None:
    """Given short or damaged data, ITK's MetaImage reader prints, and may return whatever was in memory."""
    shape = (*map(int, fields["dimsize"].split()), int(fields.get("elementnumberofchannels", 1)))
    check_size(shape, MAX_VOXELS, path)
    needed = math.prod(shape) * _BYTES[re.sub("^MET_U?|_ARRAY$", "", fields["elementtype"])]
    name = fields["elementdatafile"]
    data, offset = (path, header_length) if name.upper() == "LOCAL" else (path.parent / name, 0)
    if not data.is_file():
        raise UserError(f"{path}: the one data file that it must name is not found beside it.")
    found = data.stat().st_size - offset
    if fields.get("compresseddata", "").lower() == "true":
        stream, found = zlib.decompressobj(zlib.MAX_WBITS | 32), 0  # 32 takes a gzip or a zlib header
        with data.open("rb") as file:
            file.seek(offset)
            while found <= needed and (block := file.read(1 << 16)):
                found += len(stream.decompress(block))
    if found < needed:
        raise UserError(f"{path}: the file is incomplete: it has {found:,} of its {needed:,} bytes of data.")
