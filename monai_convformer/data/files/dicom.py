"""DICOM files and series. Geometry comes from each slice's own position, never from names or instance numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset

from monai_convformer.data.files.guards import MAX_PIXELS, MAX_VOXELS, check_size, reading
from monai_convformer.data.files.names import dicom_files
from monai_convformer.data.files.nifti import geometry_header
from monai_convformer.data.files.scan import Scan, check_affine, picture_scan, rescaled, volume_scan
from monai_convformer.data.files.slices import Slice, stack_slices
from monai_convformer.utils.errors import UserError

_CENTIMETRES = 3  # the unit code of an ultrasound region


def read_dicom(path: Path) -> Scan:
    """A folder of slices or an enhanced multi-frame file gives a volume, and a single frame a picture."""
    headers = _headers(path)
    file, first = next(iter(headers.items()))
    if not _is_image(first):
        raise UserError(f"{path}: is DICOM, but not an image. Export a segmentation as NIfTI or .seg.nrrd.")
    frames = _each_frame(headers)
    if len(frames) == 1:
        check_size((first.Columns, first.Rows), MAX_PIXELS, path)
        return picture_scan(_frames(file, first)[0], path, spacing=_pixel_spacing(first))

    if any(_of_frame(*frame, "PlanePositionSequence", "ImagePositionPatient") is None for frame in frames):
        if len(headers) == 1:
            raise UserError(f"{path}: is a cine loop of {len(frames)} frames. Export the frame to segment.")
        raise UserError(f"{path}: its DICOM files have no positions, so they are not a series. Give them one by one.")
    check_size((first.Columns, first.Rows, len(frames), first.get("SamplesPerPixel", 1)), MAX_VOXELS, path)
    order, affine = stack_slices([_slice(*frame) for frame in frames], path)
    check_affine(affine, path)
    planes = [plane for file, header in headers.items() for plane in _frames(file, header)]
    array = np.stack([planes[index] for index in order]).T
    return volume_scan(array, affine, path, geometry_header(affine, array.shape[1:]), oriented=True)


def source_images(path: Path) -> tuple[list[Dataset], Sequence[int]]:
    """The headers behind `read_dicom`, and which of their frames each slice of its volume is."""
    headers = _headers(path)
    frames = _each_frame(headers)
    order = stack_slices([_slice(*frame) for frame in frames], path)[0].tolist() if len(frames) > 1 else [0]
    return list(headers.values()), order


def are_slices(files: list[Path]) -> bool:
    """Whether two of the files have a position and share a series. Of a series, the first two do."""
    seen = set()
    for file in files:
        try:
            header = _header(file)
        except UserError:
            continue  # it is named when it is read
        if header.get("ImagePositionPatient") and _frame_count(header) == 1:
            if header.get("SeriesInstanceUID") in seen:
                return True
            seen.add(header.get("SeriesInstanceUID"))
    return False


def _headers(path: Path) -> dict[Path, Dataset]:
    return _series_headers(path) if path.is_dir() else {path: _header(path)}


def _each_frame(headers: dict[Path, Dataset]) -> list[tuple[Dataset, int]]:
    return [(header, index) for header in headers.values() for index in range(_frame_count(header))]


def _header(file: Path) -> Dataset:
    with reading(file):
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        kind = header.file_meta.get("MediaStorageSOPClassUID") or header.SOPClassUID
        if "Image Storage" in kind.name and "Rows" not in header:
            raise EOFError  # or a cut-off first or last slice would pass for a report, and be left out
        return header


def _is_image(header: Dataset) -> bool:
    return "Rows" in header and header.get("Modality") not in ("SEG", "RTDOSE")


def _series_headers(folder: Path) -> dict[Path, Dataset]:
    headers = {file: header for file in dicom_files(folder) if _is_image(header := _header(file))}
    if not headers:
        raise UserError(f"{folder}: is a folder without DICOM images. Give a file, or the folder of one series.")
    if (count := len({header.get("SeriesInstanceUID") for header in headers.values()})) > 1:
        raise UserError(f"{folder}: holds {count} DICOM series. Put each in a folder of its own.")
    slices = {file: header for file, header in headers.items() if "LOCALIZER" not in (header.get("ImageType") or ())}
    return slices or headers


def _frame_count(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def _of_frame(header: Dataset, index: int, group: str, keyword: str) -> Any:
    """An attribute of one frame. Enhanced DICOM keeps it in a functional group, the frame's own or a shared one."""
    own = header.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1]
    for groups in (*own, *header.get("SharedFunctionalGroupsSequence", [])):
        if groups.get(group):
            return groups.get(group)[0].get(keyword)
    return header.get(keyword) if _frame_count(header) == 1 or keyword != "ImagePositionPatient" else None


def _slice(header: Dataset, index: int) -> Slice:
    return Slice(
        position=np.array(_of_frame(header, index, "PlanePositionSequence", "ImagePositionPatient"), float),
        cosines=np.array(_of_frame(header, index, "PlaneOrientationSequence", "ImageOrientationPatient"), float),
        spacing=np.array(_of_frame(header, index, "PixelMeasuresSequence", "PixelSpacing"), float),
        size=(header.Rows, header.Columns),
    )


def _pixel_spacing(header: Dataset) -> tuple[float, float] | None:
    """Millimetres between rows and between columns, if the file states them and states them once."""
    stated = _of_frame(header, 0, "PixelMeasuresSequence", "PixelSpacing") or header.get("ImagerPixelSpacing")
    spacings = {(float(stated[0]), float(stated[1]))} if stated else set()
    spacings = spacings or {
        (10 * abs(region.PhysicalDeltaY), 10 * abs(region.PhysicalDeltaX))
        for region in header.get("SequenceOfUltrasoundRegions", [])
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _CENTIMETRES
    }
    usable = [spacing for spacing in spacings if min(spacing) > 0]
    return usable[0] if len(usable) == 1 else None


def _frames(file: Path, header: Dataset) -> list[np.ndarray]:
    """A file's frames in real values, each (rows, columns, channels)."""
    with reading(file):
        dataset = pydicom.dcmread(file, force=True)
        # Files without a preamble are in DICOM's default encoding.
        syntax = dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian).value
        if not dataset.get("PixelData"):
            raise EOFError  # pydicom only warns of a cut, and GDCM would decode what there is
        if "JPEG" in syntax.name or header.PhotometricInterpretation not in ("MONOCHROME2", "RGB"):
            # ITK's GDCM has the codecs that pydicom lacks. It also rescales, and gives colours as displayed.
            from monai_convformer.data.files.itk_io import read_with_itk

            return list(read_with_itk(file, "GDCMImageIO")[0].T)
        stored = dataset.pixel_array.reshape(_frame_count(header), header.Rows, header.Columns, -1)
        return [rescaled(frame, *_rescale(header, index)) for index, frame in enumerate(stored)]


def _rescale(header: Dataset, index: int) -> tuple[float, float]:
    slope, intercept = (
        _of_frame(header, index, "PixelValueTransformationSequence", keyword)
        for keyword in ("RescaleSlope", "RescaleIntercept")
    )
    return float(slope or 1), float(intercept or 0)
