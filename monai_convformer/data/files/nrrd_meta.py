"""NRRD and MetaImage volumes."""

import math
import re
import zlib
from pathlib import Path

from monai_convformer.data.files.guards import MAX_VOXELS, check_size
from monai_convformer.data.files.itk_io import read_with_itk
from monai_convformer.data.files.names import NRRD, suffix_of
from monai_convformer.data.files.nifti import geometry_header
from monai_convformer.data.files.scan import Scan, check_affine, volume_scan
from monai_convformer.data.files.text_headers import text_header
from monai_convformer.utils.errors import UserError

_MILLIMETRES = {"m": 1000.0, "cm": 10.0, "um": 0.001, "µm": 0.001, "micron": 0.001, "microns": 0.001}
_BYTES = {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8, "FLOAT": 4, "DOUBLE": 8}


def read_nrrd_or_meta(path: Path) -> Scan:
    fields, header_length = text_header(path)
    if suffix_of(path) in NRRD:
        array, affine = read_with_itk(path, "NrrdImageIO")
        oriented = "space directions" in fields and bool(
            re.match("left|right|[lr][ap]s", fields.get("space", ""), re.I)
        )
        unit = fields.get("space units", "mm").split()[0].strip('"')
        affine[:3] *= _MILLIMETRES.get(unit, 1.0)
    else:
        _check_meta_data(path, fields, header_length)
        array, affine = read_with_itk(path, "MetaImageIO")
        oriented = not fields.keys().isdisjoint({"transformmatrix", "orientation", "rotation"})
    check_affine(affine, path)
    return volume_scan(array, affine, path, geometry_header(affine, array.shape[1:]), oriented=oriented)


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
