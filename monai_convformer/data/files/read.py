"""Choosing a file's reader. Those that need ITK, pydicom or tifffile are imported on first use."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from monai_convformer.data.files import names
from monai_convformer.data.files.frame_links import is_frame_link, read_linked
from monai_convformer.data.files.grids import joined
from monai_convformer.data.files.guards import reading
from monai_convformer.data.files.neuro import read_mgh, read_pair
from monai_convformer.data.files.nifti import read_nifti
from monai_convformer.data.files.pictures import read_picture
from monai_convformer.data.files.scan import Scan
from monai_convformer.utils.errors import UserError

Paths = str | Path | Sequence[str | Path]


def read_scan(paths: Paths | Sequence[Scan]) -> Scan:
    """Read a file or a DICOM series' folder. Several paths are the channels of one image, on one grid.

    A scan that is already in memory passes through, so that it can take a path's place in the transforms.
    """
    items = [paths] if isinstance(paths, str | Path) else paths
    return joined([_finite(item if isinstance(item, Scan) else read_file(Path(item))) for item in items])


def is_dicom_series(folder: str | Path) -> bool:
    """Whether a folder holds the slices of a volume, as opposed to pictures that each stand alone."""
    folder = Path(folder)
    with reading(folder):
        files = list(islice(names.dicom_files(folder), 16)) if folder.is_dir() else []
        if len(files) < 2:
            return False
        from monai_convformer.data.files.dicom import are_slices

        return are_slices(files)


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]


def read_file(path: Path, *, as_mask: bool = False) -> Scan:
    """Read one path as it is, in the machine's byte order and in 32 bits at most."""
    with reading(path):
        scan = _dispatch(path, as_mask)
        dtype = scan.array.dtype
        return replace(scan, array=scan.array.astype("f4" if dtype.itemsize > 4 else dtype.name, copy=False))


def _dispatch(path: Path, as_mask: bool) -> Scan:
    path.stat()  # a wrong path is reported as that, whatever its suffix
    if is_frame_link(path):
        return read_linked(path, as_mask, read_file)
    suffix = names.suffix_of(path)
    if path.is_dir() or names.is_dicom_file(path):
        from monai_convformer.data.files.dicom import read_dicom

        return read_dicom(path)
    if suffix in names.NIFTI:
        return read_nifti(path)
    if suffix in names.PAIR_HEADER + names.PAIR_DATA:
        return read_pair(path)
    if suffix in names.MGH:
        return read_mgh(path)
    if suffix in names.TIFF:
        from monai_convformer.data.files.tiff import read_tiff

        return read_tiff(path, as_mask=as_mask)
    if suffix in names.PICTURE:
        return read_picture(path, as_mask=as_mask)
    if suffix in names.NRRD + names.META:
        from monai_convformer.data.files.nrrd_meta import read_nrrd_or_meta

        return read_nrrd_or_meta(path)
    raise UserError(
        f"{path}: not a supported format. Use NIfTI, NRRD, MHA, Analyze, MGZ, DICOM, TIFF, PNG, JPEG, BMP, GIF, "
        "WebP or PPM."
    )


def _finite(scan: Scan) -> Scan:
    """Give NaN padding the lowest value of its channel, and infinities the nearest finite one."""
    if scan.array.dtype.kind == "f":
        for channel in scan.array:
            finite = np.isfinite(channel)
            if not finite.any():
                raise UserError(f"{scan.source}: holds no numbers, only NaN or infinity.")
            if not finite.all():
                low, high = channel.min(where=finite, initial=np.inf), channel.max(where=finite, initial=-np.inf)
                np.nan_to_num(channel, copy=False, nan=low, neginf=low, posinf=high)
    return scan
