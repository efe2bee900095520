"""A scan as ITK reads its file, which is how 3D Slicer shows it and where a viewer's labels lie.

ITK takes a picture's dots per inch for a spacing and passes over its EXIF tag, and it has its own rules for NIfTI
headers that state no place or two.
"""

from contextlib import suppress
from math import prod

import numpy as np

from monai_convformer.data.files import names
from monai_convformer.data.files.scan import LPS_TO_RAS, Scan, check_affine, turned
from monai_convformer.utils.errors import UserError

_READERS = {
    "NiftiImageIO": names.NIFTI,
    "NrrdImageIO": names.NRRD,
    "MetaImageIO": names.META,
    "TIFFImageIO": names.TIFF,
    "JPEGImageIO": (".jpg", ".jpeg"),
    "PNGImageIO": (".png",),
    "BMPImageIO": (".bmp",),
}


def itk_grid(scan: Scan) -> tuple[tuple[int, ...], np.ndarray]:
    """Three sides and the voxel-to-RAS affine. A file that ITK does not read keeps the scan's own."""
    sides, affine = _own_grid(scan)
    for reader in (name for name, suffixes in _READERS.items() if names.suffix_of(scan.source) in suffixes):
        # Such as a NIfTI whose axes are not at right angles, or a 2D one that stands upright.
        with suppress(RuntimeError, UserError):
            found, stated = _header(scan, reader)
            check_affine(stated, scan.source)
            return (found, stated) if prod(found) == prod(sides) else (sides, affine)
    return sides, affine


def to_itk(values: np.ndarray, scan: Scan, sides: tuple[int, ...]) -> np.ndarray:
    """Values on the scan's grid, in the order of ITK's voxels, whose first axis runs along a picture's rows."""
    if scan.is_picture:
        values = turned(turned(values, scan.exif_orientation, back=True), _itk_orientation(scan)).T
    return values.reshape(sides)


def from_itk(values: np.ndarray, scan: Scan) -> np.ndarray:
    """The way back, from values that may lack an axis that is one voxel long."""
    if not scan.is_picture:
        return values.reshape(scan.shape)
    stored = turned(values.reshape(_own_grid(scan)[0][:2]).T, _itk_orientation(scan), back=True)
    return np.ascontiguousarray(turned(stored, scan.exif_orientation))


def _itk_orientation(picture: Scan) -> int:
    """Only in a TIFF does ITK obey the tag, and then only its mirroring."""
    return (picture.exif_orientation - 1) % 4 + 1 if names.suffix_of(picture.source) in names.TIFF else 1


def _own_grid(scan: Scan) -> tuple[tuple[int, ...], np.ndarray]:
    if scan.is_picture:
        return (*(scan.shape if scan.exif_orientation >= 5 else scan.shape[::-1]), 1), LPS_TO_RAS
    if len(scan.shape) == 3:
        return scan.shape, scan.affine
    sides = (*scan.header.get_data_shape(), 1, 1)[:3]  # type: ignore[union-attr]
    across = max(axis for axis in range(3) if sides[axis] == 1)  # a single slice gets back the axis that it lay across
    return sides, scan.affine[:, np.insert([0, 1, 3], across, 2)]


def _header(scan: Scan, reader: str) -> tuple[tuple[int, ...], np.ndarray]:
    from monai_convformer.data.files.itk_io import _LOADING, itk

    with _LOADING:
        io = getattr(itk, reader).New()
    io.SetFileName(str(scan.source))
    io.ReadImageInformation()
    dims, sides, affine = min(io.GetNumberOfDimensions(), 3), [1, 1, 1], np.eye(4)
    for axis in range(dims):
        sides[axis], affine[axis, 3] = io.GetDimensions(axis), io.GetOrigin(axis)
        affine[:dims, axis] = np.multiply(io.GetDirection(axis)[:dims], io.GetSpacing(axis))
    return tuple(sides), LPS_TO_RAS @ affine
