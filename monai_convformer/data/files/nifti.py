"""NIfTI-1 and NIfTI-2, and the rules for a header that disagrees with itself."""

import gzip
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import BufferedIOBase
from math import prod
from pathlib import Path

import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.analyze import AnalyzeHeader
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import SpatialHeader
from nibabel.spm2analyze import Spm2AnalyzeHeader
from numpy.lib.recfunctions import structured_to_unstructured

from monai_convformer.data.files.guards import MAX_VOXELS, check_size
from monai_convformer.data.files.scan import Scan, axis_codes, check_affine, dimensions, rescaled, volume_scan
from monai_convformer.utils.errors import UserError

_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by unit code: metres and microns
_PIECE = 2**18


def read_nifti(path: Path) -> Scan:
    with unzipped(path) as file:
        header = read_header(file)
    offset = header.get_data_offset() or header.single_vox_offset
    return nifti_scan(header, lambda: read_voxels(path, header, offset), path)


def nifti_scan(header: Nifti1Header, read: Callable[[], np.ndarray], source: Path) -> Scan:
    """The scan of a header and its stored voxels, which are read only if the header is sound."""
    shape = header.get_data_shape()
    check_size(shape, MAX_VOXELS, source)
    *grid, frames = (*shape, 1, 1, 1)[:4]
    affine = _true_affine(header, tuple(grid), source)
    stored = read()
    if stored.dtype.names:
        stored = structured_to_unstructured(stored)[..., :3]  # RGB or RGBA voxels
    if stored.dtype.kind == "c":
        raise UserError(f"{source}: holds complex numbers. Save their magnitude.")
    slope, intercept = header.get_slope_inter()
    array = np.moveaxis(rescaled(stored, slope or 1, intercept or 0).reshape((*grid, -1), order="F"), -1, 0)

    geometry = Nifti2Header() if isinstance(header, Nifti2Header) else Nifti1Header()
    geometry.set_data_shape(shape[:3])
    for name in _GEOMETRY_FIELDS:
        geometry[name] = header[name]
    scan = volume_scan(array, affine, source, geometry, oriented=bool(header["sform_code"] or header["qform_code"]))
    return replace(scan, frames=frames)


@contextmanager
def unzipped(path: Path) -> Iterator[BufferedIOBase]:
    with path.open("rb") as raw:
        # The voxels of a pair could begin like gzip by chance.
        is_zipped = raw.peek(2).startswith(b"\x1f\x8b") and path.suffix.lower() != ".img"
        yield gzip.GzipFile(fileobj=raw) if is_zipped else raw


def read_header(file: BufferedIOBase) -> Nifti1Header:
    block = file.read(Nifti2Header.sizeof_hdr)
    if Nifti2Header.may_contain_header(block):
        header: Nifti1Header = Nifti2Header(block, check=False)
    elif Nifti1Header.may_contain_header(block):
        header = Nifti1Header(block[: Nifti1Header.sizeof_hdr], check=False)
    else:
        return from_analyze(Spm2AnalyzeHeader(block[: Nifti1Header.sizeof_hdr]))
    header.check_fix()
    return header


def from_analyze(stated: AnalyzeHeader) -> Nifti1Header:
    """Analyze 7.5 has a spacing in millimetres, and no orientation that programs agree on."""
    header = Nifti1Header(endianness=stated.endianness)
    for name in ("dim", "datatype", "bitpix", "pixdim", "vox_offset"):
        header[name] = stated[name]
    header["pixdim"][0] = 1
    header.set_slope_inter(*stated.get_slope_inter())
    return header


def read_voxels(path: Path, header: SpatialHeader, offset: int) -> np.ndarray:
    shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    size = prod(shape) * dtype.itemsize
    with unzipped(path) as file:
        data = _unzipped_at_once(path, offset, size) if isinstance(file, gzip.GzipFile) else None
        return (_by_pieces(file, offset, size) if data is None else data).view(dtype).reshape(shape, order="F")


def _unzipped_at_once(path: Path, offset: int, size: int) -> np.ndarray | None:
    """Three times as fast as zlib, but only for the usual file: one gzip member, which ends with the voxels."""
    from imagecodecs import DeflateError, gzip_decode

    if 0 <= offset <= _PIECE and path.stat().st_size <= size + _PIECE:
        with suppress(DeflateError):
            data = np.empty(offset + size, np.uint8)
            if len(gzip_decode(path.read_bytes(), out=data.data)) == len(data):
                return data[offset:]
    return None


def _by_pieces(file: BufferedIOBase, offset: int, size: int) -> np.ndarray:
    """gzip would otherwise build a second copy of the whole scan."""
    data = np.empty(size, np.uint8)
    file.seek(offset)
    for start in range(0, size, _PIECE):
        piece = data[start : start + _PIECE]
        if file.readinto(piece.data) != len(piece):
            raise EOFError
    file.read(_PIECE)  # gzip compares its checksum only on reaching the end
    return data


def bare_header(spacing: Sequence[float], shape: tuple[int, ...]) -> Nifti1Header:
    """The header for masks of a volume that has only a spacing."""
    header = Nifti1Header()
    header.set_data_shape(shape)
    header.set_zooms(spacing)
    return header


def geometry_header(affine: np.ndarray, shape: tuple[int, ...]) -> Nifti1Header:
    """The header for masks of a volume that came in another format. Viewers differ in which form they read."""
    header = Nifti1Header()
    header.set_data_shape(shape)
    header.set_qform(affine, code="scanner")
    header.set_sform(affine, code="scanner")
    header.set_xyzt_units("mm")
    return header


def _true_affine(header: Nifti1Header, grid: tuple[int, ...], path: Path) -> np.ndarray:
    pixdim = header["pixdim"][1:4].astype(float)
    affine = header.get_best_affine() if header["sform_code"] or header["qform_code"] else np.diag([*pixdim, 1.0])
    if grid[2] == 1 and not affine[:3, 2].any():
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    check_affine(affine, path)
    steps = voxel_sizes(affine)
    spanned = np.array(grid) > 1  # what a header says of an axis one voxel long is often arbitrary

    if header["sform_code"] and header["qform_code"]:
        qform = header.get_qform()
        cosines = (affine[:3, :3] * qform[:3, :3]).sum(axis=0) / (steps * voxel_sizes(qform))
        # The two forms may differ by a shear or a registration, but not about which way an axis runs.
        if (cosines[spanned] < np.cos(np.pi / 4)).any():
            raise UserError(
                f"{path}: the header's qform ({axis_codes(qform)}) and sform ({axis_codes(affine)}) give different "
                "orientations. Set the code of the wrong one to 0."
            )

    def agree(spacing: np.ndarray, other: np.ndarray | float) -> bool:
        return bool(np.isclose(spacing, other, rtol=0.01, atol=0)[spanned].all())

    gaps = np.abs(np.diag(np.linalg.qr(affine[:3, :3])[1]))  # under a tilted gantry, less than the steps
    # Where the two statements of the spacing disagree, one that is all ones was never set.
    if not (agree(pixdim, steps) or agree(pixdim, gaps) or agree(pixdim, 1)):
        if not agree(steps, 1):
            raise UserError(
                f"{path}: the header gives two spacings: {dimensions(tuple(pixdim))} in pixdim and "
                f"{dimensions(tuple(steps))} in the sform. Correct the wrong one."
            )
        affine[:3, :3] *= pixdim / steps
    affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    check_affine(affine, path)
    return affine
