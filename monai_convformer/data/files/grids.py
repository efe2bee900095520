"""Putting one file's voxels on another's grid."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from scipy import ndimage

from monai_convformer.data.files.guards import MAX_VOXELS, check_size
from monai_convformer.data.files.scan import Scan, axis_codes, dimensions, turned
from monai_convformer.utils.errors import UserError

_TOLERANCE = 0.2  # of a voxel, at the corners: well above a header's rounding, well below a change of voxel
_OVERLAP = 0.5  # of the smaller of two volumes, for them to be of one visit


def joined(scans: Sequence[Scan]) -> Scan:
    """The channels of one image, on the first one's grid or, if the grids differ, on the finest."""
    if len(scans) == 1:
        return scans[0]
    finest = min(scan.voxel_size for scan in scans)
    image = scans[0] if scans[0].is_picture else next(scan for scan in scans if scan.voxel_size <= 1.01 * finest)
    check_size((*image.shape, sum(len(scan.array) for scan in scans)), MAX_VOXELS, image.source)
    channels, others = [], []
    for scan in scans:
        array = _placed(scan, image, allow_crop=False)
        if array is None and not _share_a_space(scan, image):
            raise _off_grid(scan, image)
        if array is None:
            array = _interpolated(scan, image)
            others.append(replace(scan, array=np.empty((0, *scan.shape))))
        channels.append(array)
    frames = image.frames if all(scan.frames == image.frames for scan in scans) else 1
    return replace(image, array=np.concatenate(channels), frames=frames, other_grids=tuple(others))


def on_grid(scan: Scan, image: Scan, *, allow_crop: bool) -> np.ndarray:
    """Labels on the grid of `image`. With `allow_crop`, either may be a crop of the other; the rest is 0.

    They are resampled, by their nearest voxel, only if they lie on a grid that the image itself was resampled from.
    """
    if image.slice_positions and _placed(scan, image, allow_crop=False) is None:
        for grid in _as_if_even(image):
            if (array := _placed(scan, grid, allow_crop=False)) is not None:
                nearest = np.interp(range(image.shape[2]), image.slice_positions, range(grid.shape[2]))
                return array[..., np.rint(nearest).astype(int)]
    if (array := _placed(scan, image, allow_crop)) is not None:
        return array
    for grid in image.other_grids:
        if (array := _placed(scan, grid, allow_crop)) is not None:
            back = np.linalg.solve(grid.affine, image.affine)
            options = {"output_shape": image.shape, "order": 0, "mode": "grid-constant"}
            return np.stack([ndimage.affine_transform(layer, back, **options) for layer in array])
    raise _off_grid(scan, image)


def _placed(scan: Scan, image: Scan, allow_crop: bool) -> np.ndarray | None:
    """`scan.array` on the grid of `image`, if that needs no resampling."""
    if scan.is_picture != image.is_picture:
        raise UserError(
            f"{scan.source}: cannot be laid on {image.source}, as a picture and a volume share no geometry. "
            "Save both in one kind of format."
        )
    if image.is_picture:
        return _on_picture(scan, image)
    if _extent(scan) == _extent(image) and _same_statement(scan, image):
        return scan.array.reshape(len(scan.array), *image.shape)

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
        return None
    low, high = np.maximum(start, 0), np.minimum(stop, extent)
    placed = np.zeros_like(array, shape=(len(array), *extent))
    placed[:, *map(slice, low, high)] = array[:, *map(slice, low - start, high - start)]
    return placed.reshape(len(array), *image.shape)


def _as_if_even(image: Scan) -> Iterator[Scan]:
    """The grids that other programs give an uneven series: a plane for each slice, at the mean gap or an end's."""
    positions = np.array(image.slice_positions)
    gaps = np.diff(positions)
    for start, step in (0, gaps.mean()), (0, gaps[0]), (positions[-1] - len(gaps) * gaps[-1], gaps[-1]):
        stretch = np.eye(4)
        stretch[2, 2:] = step, start
        array = np.empty((0, *image.shape[:2], len(positions)))
        yield replace(image, array=array, affine=image.affine @ stretch, header=None)


def _share_a_space(scan: Scan, image: Scan) -> bool:
    if not (scan.oriented and image.oriented and len(scan.shape) == len(image.shape) == 3):
        return False
    if scan.shape == image.shape and np.allclose(scan.spacing, image.spacing, rtol=0.01):
        return False  # more likely one grid, of which a header has lost the origin or the direction
    small, large = sorted((scan, image), key=lambda one: one.voxel_size * np.prod(one.shape))
    points = (np.indices((8, 8, 8)).reshape(3, -1).T + 0.5) / 8 * small.shape - 0.5
    places = apply_affine(np.linalg.solve(large.affine, small.affine), points) + 0.5
    return bool(((places >= 0) & (places <= large.shape)).all(axis=1).mean() >= _OVERLAP)


def _interpolated(scan: Scan, image: Scan) -> np.ndarray:
    """Linearly, and with a channel's lowest value where it has none."""
    back = np.linalg.solve(scan.affine, image.affine)
    back[:3, 3] += 1  # for the padding, which lets the outermost voxels reach their edges
    options = {"output_shape": image.shape, "output": np.float32, "order": 1}
    return np.stack(
        [ndimage.affine_transform(np.pad(one, 1, "edge"), back, cval=one.min(), **options) for one in scan.array]
    )


def _off_grid(scan: Scan, image: Scan) -> UserError:
    return UserError(
        f"{scan.source}: its grid ({_describe(scan)}) is not that of {image.source} ({_describe(image)}). "
        "Save it with the image's geometry."
    )


def _same_statement(scan: Scan, image: Scan) -> bool:
    """Whether the headers say the same. A label saved with its image's affine alone has lost `pixdim` and the unit."""
    if not scan.oriented and not image.oriented:
        return True
    if scan.header is None or image.header is None:
        return False
    return np.allclose(scan.header.get_best_affine(), image.header.get_best_affine(), rtol=1e-5, atol=1e-7)


def _on_picture(scan: Scan, image: Scan) -> np.ndarray:
    if scan.frames != image.frames:
        raise UserError(f"{scan.source}: has {scan.frames} frame(s), but {image.source} has {image.frames}.")
    # Some annotation tools obey a photograph's EXIF orientation and some do not; only the size can tell which.
    if image.exif_orientation != 1 and scan.exif_orientation == 1:
        if image.exif_orientation < 5 or image.shape[0] == image.shape[1]:
            raise UserError(
                f"{scan.source}: {image.source} is turned by an EXIF tag, and the mask may have been drawn before or "
                "after the turn. Save the image without the tag, the same way up as the mask."
            )
        if scan.shape == image.shape[::-1]:
            return turned(scan.array, image.exif_orientation).copy()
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
