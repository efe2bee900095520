"""Putting one file's voxels on another's grid, where that needs no resampling."""

import itertools

import numpy as np
from nibabel.affines import apply_affine
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from monai_convformer.data.files.scan import Scan, axis_codes, dimensions
from monai_convformer.utils.errors import UserError

_TOLERANCE = 0.2  # of a voxel, at the corners: well above a header's rounding, well below a change of voxel
# By EXIF orientation, the flips that follow a transposition.
_QUARTER_TURNS = {5: np.s_[:, :, :], 6: np.s_[:, :, ::-1], 7: np.s_[:, ::-1, ::-1], 8: np.s_[:, ::-1, :]}


def on_grid(scan: Scan, image: Scan, *, allow_crop: bool) -> np.ndarray:
    """`scan.array` on the grid of `image`. With `allow_crop`, either may be a crop of the other; the rest is 0."""
    if scan.is_picture != image.is_picture:
        raise UserError(
            f"{scan.source}: cannot be laid on {image.source}, as a picture and a volume share no geometry. "
            "Save both in one kind of format."
        )
    if image.is_picture:
        return _on_picture(scan, image)
    if scan.shape == image.shape and _same_statement(scan, image):
        return scan.array

    array, extent = scan.array.reshape(len(scan.array), *_extent(scan)), _extent(image)
    to_image = np.linalg.solve(image.affine, scan.affine)
    turn = io_orientation(to_image)
    corners = np.array(list(itertools.product(*((0, size - 1) for size in _extent(scan)))))
    shifts = apply_affine(to_image, corners) - apply_affine(np.linalg.inv(inv_ornt_aff(turn, _extent(scan))), corners)
    array = np.moveaxis(apply_orientation(np.moveaxis(array, 0, -1), turn), -1, 0)
    start = np.rint(shifts[0]).astype(int)
    stop = start + array.shape[1:]
    inside, around = (start >= 0).all() and (stop <= extent).all(), (start <= 0).all() and (stop >= extent).all()
    if np.abs(shifts - start).max() > _TOLERANCE or not ((inside or around) if allow_crop else (inside and around)):
        raise UserError(
            f"{scan.source}: its grid ({_describe(scan)}) is not that of {image.source} ({_describe(image)}). "
            "Save it with the image's geometry."
        )
    low, high = np.maximum(start, 0), np.minimum(stop, extent)
    placed = np.zeros_like(array, shape=(len(array), *extent))
    placed[:, *map(slice, low, high)] = array[:, *map(slice, low - start, high - start)]
    return placed.reshape(len(array), *image.shape)


def _same_statement(scan: Scan, image: Scan) -> bool:
    """Whether the headers say the same. A label saved with its image's affine alone has lost `pixdim` and the unit."""
    if not scan.oriented and not image.oriented:
        return True
    if scan.header is None or image.header is None:
        return False
    return np.allclose(scan.header.get_best_affine(), image.header.get_best_affine(), rtol=1e-5, atol=1e-7)


def _on_picture(scan: Scan, image: Scan) -> np.ndarray:
    # Some annotation tools obey a photograph's EXIF orientation and some do not; only the size can tell which.
    if image.exif_orientation != 1 and scan.exif_orientation == 1:
        if image.exif_orientation not in _QUARTER_TURNS or image.shape[0] == image.shape[1]:
            raise UserError(
                f"{scan.source}: {image.source} is turned by an EXIF tag, and the mask may have been drawn before or "
                "after the turn. Save the image without the tag, the same way up as the mask."
            )
        if scan.shape == image.shape[::-1]:
            return scan.array.swapaxes(1, 2)[_QUARTER_TURNS[image.exif_orientation]].copy()
    if scan.shape != image.shape:
        raise UserError(
            f"{scan.source}: its size, {dimensions(scan.shape[::-1])}, is not that of {image.source}, "
            f"{dimensions(image.shape[::-1])}."
        )
    return scan.array


def _extent(scan: Scan) -> tuple[int, ...]:
    return (*scan.shape, 1)[:3]


def _describe(scan: Scan) -> str:
    origin = ", ".join(f"{value:.1f}" for value in scan.affine[:3, 3])
    return (
        f"{dimensions(scan.shape)} voxels of {dimensions(scan.spacing)} mm, {axis_codes(scan.affine)}, origin {origin}"
    )
