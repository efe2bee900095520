"""The identifiers by which a DICOM annotation and its images find each other."""

from dataclasses import dataclass
from pathlib import Path

import pydicom
from pydicom import Dataset

from monai_convformer.data.files.annotations.rtstruct import outlined
from monai_convformer.data.files.annotations.segmentation import segments
from monai_convformer.data.files.guards import reading
from monai_convformer.data.files.names import dicom_files, dicom_object


@dataclass(frozen=True)
class Links:
    uids: tuple[str, ...]  # that an image has, or an annotation refers to: the surest first
    study: str
    patient: str
    names: frozenset[str]  # of an annotation's structures


def read_links(path: Path) -> Links:
    """A series is known by one of its files."""
    with reading(path):
        file = next(file for file in dicom_files(path) if not dicom_object(file)) if path.is_dir() else path
        header, kind = pydicom.dcmread(file, stop_before_pixels=True, force=True), dicom_object(file)
        spaces = [*_items([header], "ReferencedFrameOfReferenceSequence"), *_items([header], "StructureSetROISequence")]
        series = _items(_items(spaces, "RTReferencedStudySequence"), "RTReferencedSeriesSequence")
        series += _items([header], "ReferencedSeriesSequence")
        if kind:
            # One picture of a series is told from the others by its own UID.
            images = _items(series, "ReferencedInstanceSequence")
            uids = [one.get("ReferencedSOPInstanceUID") for one in images if len(images) == 1]
            uids += [one.get("SeriesInstanceUID") for one in series]
            # The frame of reference alone would lay a missing CT's contours on its PET.
            uids = uids or [
                one.get("ReferencedFrameOfReferenceUID") or one.get("FrameOfReferenceUID") for one in (header, *spaces)
            ]
        else:
            uids = [header.get(key) for key in ("SOPInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")]
        names = segments(header).values() if kind == "SEG" else [name for name, _ in outlined(header)] if kind else []
        study, patient = (str(header.get(key) or "") for key in ("StudyInstanceUID", "PatientID"))
        return Links(tuple(str(uid) for uid in uids if uid), study, patient, frozenset(map(str.casefold, names)))


def _items(parents: list[Dataset], keyword: str) -> list[Dataset]:
    return [item for parent in parents for item in parent.get(keyword) or ()]
