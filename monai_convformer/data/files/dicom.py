"""DICOM files and series. Geometry comes from each slice's own position, never from names or instance numbers."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset

from monai_convformer.data.files.dicom_frames import frame_count, pixel_aspect, pixel_spacing, placed_frame, thickness
from monai_convformer.data.files.dicom_pixels import real_frames
from monai_convformer.data.files.guards import MAX_PIXELS, MAX_VOXELS, check_size, reading
from monai_convformer.data.files.names import dicom_files
from monai_convformer.data.files.nifti import geometry_header
from monai_convformer.data.files.scan import Scan, check_affine, loop_scan, volume_scan
from monai_convformer.data.files.slices import Stack, stack_slices
from monai_convformer.utils.errors import UserError

logger = logging.getLogger(__name__)


def read_dicom(path: Path) -> Scan:
    """Frames with positions give a volume, a single frame a picture, and frames without positions a loop."""
    headers = _headers(path)
    first = next(iter(headers.values()))
    if not _is_image(first):
        raise UserError(f"{path}: is DICOM, but not an image. Give the series that it belongs to.")
    count, samples = sum(map(frame_count, headers.values())), first.get("SamplesPerPixel", 1)
    if count == 1:
        check_size((first.Columns, first.Rows), MAX_PIXELS, path)
    check_size((first.Columns, first.Rows, count, samples), MAX_VOXELS, path)
    if count == 1 or (stack := _stack(headers, path)) is None:
        return _pictures(headers, path)

    check_size((first.Columns, first.Rows, stack.depth, len(stack.order), samples), MAX_VOXELS, path)
    check_affine(stack.affine, path)
    if stack.positions:
        logger.info(f"{path}: its {len(stack.positions)} slices are unevenly spaced; interpolated to {stack.depth}.")
    planes = [plane for file in headers for plane in real_frames(file)]
    array = np.stack([plane for order in stack.order for plane in stack.evenly([planes[index] for index in order])])
    array = np.moveaxis(array.reshape(len(stack.order), -1, *array.shape[1:]).T, -1, 1)
    array = array.reshape(-1, *array.shape[2:])
    scan = volume_scan(array, stack.affine, path, geometry_header(stack.affine, array.shape[1:]), oriented=True)
    return replace(scan, frames=len(stack.order), slice_positions=stack.positions)


def source_images(path: Path) -> tuple[list[Dataset], Sequence[int]]:
    """The headers behind `read_dicom`, and which of their frames each acquired slice is, in the volume's order."""
    with reading(path):
        headers = _headers(path)
        stack = _stack(headers, path) if sum(map(frame_count, headers.values())) > 1 else None
        return list(headers.values()), stack.order[0].tolist() if stack else [0]


def are_slices(files: list[Path]) -> bool:
    """Whether two of the files have a position and share a series. Of a series, the first two do."""
    seen = set()
    for file in files:
        try:
            header = _header(file)
        except UserError:
            continue  # it is named when it is read
        if header.get("ImagePositionPatient") and frame_count(header) == 1:
            if header.get("SeriesInstanceUID") in seen:
                return True
            seen.add(header.get("SeriesInstanceUID"))
    return False


def _stack(headers: dict[Path, Dataset], path: Path) -> Stack | None:
    frames = [placed_frame(header, index) for header in headers.values() for index in range(frame_count(header))]
    slices = [frame for frame in frames if frame is not None]
    return stack_slices(slices, thickness(next(iter(headers.values()))), path) if len(slices) == len(frames) else None


def _pictures(headers: dict[Path, Dataset], path: Path) -> Scan:
    (file, header), *others = headers.items()
    if others:
        raise UserError(f"{path}: its DICOM files have no positions, so they are not a series. Give them one by one.")
    if frame_count(header) > 1 and any(str(word).endswith("TOMO") for word in header.get("ImageType") or ()):
        raise UserError(f"{path}: its frames are projections, or have no positions. Export the reconstructed slices.")
    spacing = pixel_spacing(header)
    scan = loop_scan(np.stack(real_frames(file)), path, spacing=spacing)
    if spacing is None:
        return replace(scan, affine=np.diag([*pixel_aspect(header), 1, 1]))
    placed = placed_frame(header, 0)
    if placed is None or placed.cosines.size != 6 or placed.spacing.size != 2 or placed.position.size != 3:
        return scan
    return replace(scan, slice_affine=stack_slices([placed], thickness(header), path).affine)


def _headers(path: Path) -> dict[Path, Dataset]:
    return _series_headers(path) if path.is_dir() else {path: _header(path)}


def _header(file: Path) -> Dataset:
    with reading(file):
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        if "Image Storage" in _kind(header) and "Rows" not in header:
            raise EOFError  # or a cut-off first or last slice would pass for a report, and be left out
        return header


def _kind(header: Dataset) -> str:
    return (header.file_meta.get("MediaStorageSOPClassUID") or header.SOPClassUID).name


def _is_image(header: Dataset) -> bool:
    return "Rows" in header and header.get("Modality") not in ("SEG", "RTDOSE")


def _series_headers(folder: Path) -> dict[Path, Dataset]:
    headers = {file: header for file in dicom_files(folder) if _is_image(header := _header(file))}
    if not headers:
        raise UserError(f"{folder}: is a folder without DICOM images. Give a file, or the folder of one series.")
    best = min(map(_strayness, headers.values()))
    headers = {file: header for file, header in headers.items() if _strayness(header) == best}
    if (count := len({header.get("SeriesInstanceUID") for header in headers.values()})) > 1:
        raise UserError(f"{folder}: holds {count} DICOM series. Put each in a folder of its own.")
    return headers


def _strayness(header: Dataset) -> int:
    """Only the lowest rank in a folder is read. Converters also write whole series as secondary captures."""
    if {"LOCALIZER", "SCREEN SAVE"} & {*(header.get("ImageType") or ())}:
        return 2
    if "Secondary Capture" in _kind(header):
        return 1 if header.get("ImagePositionPatient") else 2
    return 0
