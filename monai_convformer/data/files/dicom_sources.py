"""The DICOM images that a written segmentation or structure set refers to."""

import logging
import re
from collections.abc import Sequence

import numpy as np
from pydicom import Dataset
from pydicom.uid import generate_uid

from monai_convformer.data.files.dicom import source_images
from monai_convformer.data.files.dicom_frames import frame_count
from monai_convformer.data.files.scan import Scan
from monai_convformer.utils.errors import UserError

logger = logging.getLogger(__name__)

# A segmentation must have these, if only empty, and anonymisers remove them.
INHERITED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)


def source_slices(image: Scan, kind: str, option: str) -> tuple[list[Dataset], np.ndarray]:
    """The image's headers and, for each of their frames in turn, its plane in the volume."""
    sources, order = source_images(image.source)
    if image.frames > 1 or len(order) != sum(map(frame_count, sources)):
        raise UserError(f"{image.source}: has several frames in time, which get no {kind}. Leave out {option}.")
    return sources, np.rint(image.slice_positions or range(len(order))).astype(int)[np.argsort(order)]


def complete(sources: Sequence[Dataset], image: Scan, kind: str) -> None:
    """Give the headers, in memory, what a segmentation takes from them and they lack."""
    first = sources[0]
    needed = ["StudyInstanceUID", "SeriesInstanceUID"]
    needed += ["FrameOfReferenceUID"] if not image.is_picture or "ImagePositionPatient" in first else []
    if invented := {keyword: generate_uid(None) for keyword in needed if not first.get(keyword)}:
        logger.warning(f"{image.source}: has no {', '.join(invented)}, so a viewer may not link the {kind} to it.")
    for header in sources:
        for keyword, value in (invented | {name: "" for name in INHERITED if name not in header}).items():
            setattr(header, keyword, value)
        header.SOPClassUID = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
        header.SOPInstanceUID = header.get("SOPInstanceUID") or header.file_meta.MediaStorageSOPInstanceUID
        if len(image.shape) == 3:  # viewers rebuild the volume from this, which scanners often state wrongly
            header.SpacingBetweenSlices = round(image.voxel_size / (image.spacing[0] * image.spacing[1]), 6)
            header.SliceThickness = header.get("SliceThickness") or header.SpacingBetweenSlices
        elif header.get("PixelSpacing"):  # a projection has no thickness, but a SEG's pixel measures must state one
            header.SliceThickness = header.get("SliceThickness") or 1


def long_string(name: str) -> str:
    """As much of a name as DICOM's type for it may hold."""
    return re.sub(r"[\\\x00-\x1f]", " ", name).encode()[:64].decode(errors="ignore")
