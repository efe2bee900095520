"""What a DICOM header says of each frame, wherever its kind of object keeps that."""

from typing import Any

import numpy as np
from pydicom import Dataset

from monai_convformer.data.files.slices import Slice

_CENTIMETRES = 3  # the unit code of an ultrasound region
_CLOCKS = (  # by functional group and keyword; a classic file has the keyword at its top level
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime"),
    ("TemporalPositionSequence", "TemporalPositionIdentifier"),
    ("CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase"),
    ("CardiacSynchronizationSequence", "TriggerTime"),
    ("TemporalPositionSequence", "FrameReferenceTime"),
)


def frame_count(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def of_frame(header: Dataset, index: int, group: str, keyword: str) -> Any:
    """An attribute of one frame. Enhanced DICOM keeps it in a functional group, the frame's own or a shared one."""
    each = header.get("PerFrameFunctionalGroupsSequence", [])
    own = [each[index]] if index < len(each) else []
    for groups in (*own, *header.get("SharedFunctionalGroupsSequence", [])):
        if groups.get(group):
            return groups.get(group)[0].get(keyword)
    return header.get(keyword) if frame_count(header) == 1 or keyword != "ImagePositionPatient" else None


def placed_frame(header: Dataset, index: int) -> Slice | None:
    """Where a frame lies in the patient, if the header says."""
    position = of_frame(header, index, "PlanePositionSequence", "ImagePositionPatient")
    cosines = of_frame(header, index, "PlaneOrientationSequence", "ImageOrientationPatient")
    times = [of_frame(header, index, *clock) for clock in _CLOCKS]
    if spect := _spect_frame(header, index):
        position, cosines, times = spect
    if position is None:
        return None
    return Slice(
        position=np.array(position, float),
        cosines=np.array(cosines, float),
        spacing=np.array(of_frame(header, index, "PixelMeasuresSequence", "PixelSpacing"), float),
        size=(header.Rows, header.Columns),
        times=np.array(times, float),
    )


def _spect_frame(header: Dataset, index: int) -> tuple[np.ndarray, Any, list] | None:
    """A reconstruction states its first slice under the detector, and a step along the normal that may be negative."""
    if not {"RECON TOMO", "RECON GATED TOMO"} & {*(header.get("ImageType") or ())}:
        return None
    stated = (header.get("DetectorInformationSequence") or [header])[0]
    position, cosines = (
        stated.get(key) or header.get(key) for key in ("ImagePositionPatient", "ImageOrientationPatient")
    )
    step = header.get("SpacingBetweenSlices") or header.get("SliceThickness")
    if not (position and cosines and step):
        return None
    number, time = (
        np.atleast_1d(header.get(vector))[index] if header.get(vector) else index + 1
        for vector in ("SliceVector", "TimeSlotVector")
    )
    normal = np.cross(*np.array(cosines, float).reshape(2, 3))
    return np.array(position, float) + (number - 1) * float(step) * normal, cosines, [time]


def thickness(header: Dataset) -> float:
    """In millimetres, or 1 where the header states none."""
    return abs(float(of_frame(header, 0, "PixelMeasuresSequence", "SliceThickness") or 1))


def pixel_spacing(header: Dataset) -> tuple[float, float] | None:
    """Millimetres between rows and between columns, if the file states them and states them once."""
    stated = of_frame(header, 0, "PixelMeasuresSequence", "PixelSpacing") or header.get("ImagerPixelSpacing")
    spacings = {(float(stated[0]), float(stated[1]))} if stated else set()
    spacings = spacings or {
        (10 * abs(region.PhysicalDeltaY), 10 * abs(region.PhysicalDeltaX))
        for region in header.get("SequenceOfUltrasoundRegions", [])
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _CENTIMETRES
    }
    usable = [spacing for spacing in spacings if min(spacing) > 0]
    return usable[0] if len(usable) == 1 else None


def pixel_aspect(header: Dataset) -> tuple[float, float]:
    """A pixel's height and width, in units of the lesser."""
    sides = np.array(header.get("PixelAspectRatio") or (), float)
    return tuple((sides / sides.min()).tolist()) if sides.shape == (2,) and sides.min() > 0 else (1.0, 1.0)
