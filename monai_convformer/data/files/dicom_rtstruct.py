"""Writing a DICOM RT Structure Set that refers to the images that it was made from."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, FileDataset, uid
from pydicom.dataset import FileMetaDataset

from monai_convformer import __version__
from monai_convformer.data.files.annotations.contours import trace
from monai_convformer.data.files.dicom_frames import frame_count, placed_frame
from monai_convformer.data.files.dicom_sources import INHERITED, complete, long_string, source_slices
from monai_convformer.data.files.quiet import quiet
from monai_convformer.data.files.scan import Scan
from monai_convformer.data.files.slices import Slice
from monai_convformer.utils.errors import UserError

_STUDY = "1.2.840.10008.3.1.2.3.1"  # the class by which a structure set refers to a study


@quiet()
def save_rtstruct(
    path: Path, masks: Iterable[np.ndarray], image: Scan, names: Sequence[str], colours: Sequence[Sequence[int]]
) -> None:
    """A structure for each of `names`, outlined on every slice of a DICOM image. Their `masks` may overlap."""
    sources, planes = source_slices(image, "RTSTRUCT", "--rtstruct")
    frames = [(header, index) for header in sources for index in range(frame_count(header))]
    places = [place for frame in frames if (place := placed_frame(*frame))]
    if len(places) < len(frames) or (image.is_picture and image.slice_affine is None):
        raise UserError(f"{image.source}: states no position in the patient, so it gets no RTSTRUCT. Use --dicom_seg.")
    complete(sources, image, "RTSTRUCT")
    file = _structure_set(path, sources[0], [_reference(header) for header in sources])
    for index, (name, mask) in enumerate(zip(names, masks, strict=True)):
        contours = [
            _contour(points, place, _reference(*frame))
            for frame, place, plane in zip(frames, places, planes, strict=True)
            if (pixels := mask if image.is_picture else np.atleast_3d(mask)[..., plane].T).any()
            for points in trace(pixels)
        ]
        number = index + 1
        file.StructureSetROISequence.append(
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=file.FrameOfReferenceUID,
                ROIName=long_string(name),
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        drawn = {"ContourSequence": contours} if contours else {}
        file.ROIContourSequence.append(_item(ReferencedROINumber=number, ROIDisplayColor=[*colours[index]], **drawn))
        file.RTROIObservationsSequence.append(
            _item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="", ROIInterpreter="")
        )
    file.save_as(path)


def _structure_set(path: Path, source: Dataset, images: list[Dataset]) -> FileDataset:
    meta, now = FileMetaDataset(), datetime.now()
    meta.MediaStorageSOPClassUID, meta.MediaStorageSOPInstanceUID = uid.RTStructureSetStorage, uid.generate_uid(None)
    meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # with explicit types, a contour is limited to 64 kB
    meta.ImplementationClassUID = uid.PYDICOM_IMPLEMENTATION_UID
    series = _item(SeriesInstanceUID=source.SeriesInstanceUID, ContourImageSequence=images)
    study = _item(
        ReferencedSOPClassUID=_STUDY,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    space = _item(FrameOfReferenceUID=source.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    content = _item(
        SpecificCharacterSet="ISO_IR 192",
        **{key: str(source.get(key) or "") for key in (*INHERITED, "StudyInstanceUID", "FrameOfReferenceUID")},
        SOPClassUID=meta.MediaStorageSOPClassUID,
        SOPInstanceUID=meta.MediaStorageSOPInstanceUID,
        Modality="RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(None),
        SeriesNumber=301,
        SeriesDescription="ConvFormer segmentation, for research only",
        InstanceNumber=1,
        OperatorsName="",
        PositionReferenceIndicator="",
        Manufacturer="ConvFormer for MONAI",
        SoftwareVersions=__version__,
        StructureSetLabel="ConvFormer",
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[space],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    return FileDataset(path, content, bytes(128), meta)


def _reference(header: Dataset, frame: int | None = None) -> Dataset:
    item = _item(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID)
    if frame is not None and frame_count(header) > 1:
        item.ReferencedFrameNumber = frame + 1
    return item


def _contour(points: np.ndarray, place: Slice, reference: Dataset) -> Dataset:
    """From (row, column) points."""
    millimetres = place.position + points * place.spacing @ place.cosines.reshape(2, 3)[::-1]
    return _item(
        ContourImageSequence=[reference],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
        ContourData=millimetres.round(4).ravel().tolist(),
    )


def _item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item
