"""Writing a DICOM Segmentation object that refers to the images that it was made from."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code

from monai_convformer import __version__
from monai_convformer.data.files.dicom import source_images
from monai_convformer.data.files.dicom_frames import frame_count, placed_frame
from monai_convformer.data.files.quiet import quiet
from monai_convformer.data.files.scan import Scan
from monai_convformer.utils.errors import UserError

logger = logging.getLogger(__name__)

_TISSUE = Code("85756007", "SCT", "Tissue")  # what 3D Slicer gives a segment of which only the name is known
_AI = Code("123110", "DCM", "Artificial Intelligence")
# A segmentation must have these, if only empty, and anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)


@quiet()
def save_dicom_seg(
    path: Path,
    classes: np.ndarray,
    image: Scan,
    names: Sequence[str],
    colours: Sequence[Sequence[int]],
    regions: Sequence[Sequence[int]] = (),
) -> None:
    """A binary SEG of a class map on a DICOM image. `names` are of classes 1 to N, or else of those in `regions`."""
    sources, order = source_images(image.source)
    if image.frames > 1 or len(order) != sum(map(frame_count, sources)):
        raise UserError(f"{image.source}: has several frames in time, which get no DICOM SEG. Leave out --dicom_seg.")
    planes = np.rint(image.slice_positions or range(len(order))).astype(int)
    frames = classes[None] if image.is_picture else classes.T[planes[np.argsort(order)]]
    if regions:
        frames = np.stack([np.isin(frames, region) for region in regions], axis=-1)
    _place_spect(sources[0])
    _complete(sources, image)
    try:
        segmentation = hd.seg.Segmentation(
            sources,
            frames,
            hd.seg.SegmentationTypeValues.BINARY,
            [_segment(index + 1, name, colours[index]) for index, name in enumerate(names)],
            series_instance_uid=hd.UID(),
            series_number=300,
            sop_instance_uid=hd.UID(),
            instance_number=1,
            manufacturer="ConvFormer for MONAI",
            manufacturer_model_name="ConvFormer",
            software_versions=__version__,
            device_serial_number="0",
            series_description="ConvFormer segmentation, for research only",
            specific_character_set="ISO_IR 192",
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:  # its words may quote the header
        lacking = re.search(r"has no attribute '(\w+)'", str(error))
        problem = f"lacks {lacking[1]}, which a DICOM SEG needs" if lacking else "cannot be referred to by a DICOM SEG"
        raise UserError(f"{image.source}: its header {problem}. Export it again, or leave out --dicom_seg.") from None
    segmentation.save_as(path)


def _place_spect(header: Dataset) -> None:
    """highdicom looks for the frames' places where enhanced DICOM has them."""
    places = [placed_frame(header, index) for index in range(frame_count(header))] if "SliceVector" in header else []
    if not places or places[0] is None or "PerFrameFunctionalGroupsSequence" in header:
        return
    shared, header.PerFrameFunctionalGroupsSequence = Dataset(), []
    for place in filter(None, places):
        header.PerFrameFunctionalGroupsSequence.append(groups := Dataset())
        groups.PlanePositionSequence = hd.PlanePositionSequence("PATIENT", place.position.tolist())
    step = abs(header.get("SpacingBetweenSlices") or header.SliceThickness)
    shared.PlaneOrientationSequence = hd.PlaneOrientationSequence("PATIENT", places[0].cosines.tolist())
    shared.PixelMeasuresSequence = hd.PixelMeasuresSequence(header.PixelSpacing, step, step)
    header.SharedFunctionalGroupsSequence = [shared]


def _complete(sources: Sequence[Dataset], image: Scan) -> None:
    """Give the headers, in memory, what a segmentation takes from them and they lack."""
    first = sources[0]
    needed = ["StudyInstanceUID", "SeriesInstanceUID"]
    needed += ["FrameOfReferenceUID"] if not image.is_picture or "ImagePositionPatient" in first else []
    if invented := {keyword: hd.UID() for keyword in needed if not first.get(keyword)}:
        logger.warning(f"{image.source}: has no {', '.join(invented)}, so a viewer may not link the DICOM SEG to it.")
    for header in sources:
        for keyword, value in (invented | {name: "" for name in _MAY_BE_EMPTY if name not in header}).items():
            setattr(header, keyword, value)
        header.SOPClassUID = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
        header.SOPInstanceUID = header.get("SOPInstanceUID") or header.file_meta.MediaStorageSOPInstanceUID
        if len(image.shape) == 3:  # viewers rebuild the volume from this, which scanners often state wrongly
            header.SpacingBetweenSlices = round(image.voxel_size / (image.spacing[0] * image.spacing[1]), 6)
            header.SliceThickness = header.get("SliceThickness") or header.SpacingBetweenSlices
        elif header.get("PixelSpacing"):  # a projection has no thickness, but a SEG's pixel measures must state one
            header.SliceThickness = header.get("SliceThickness") or 1


def _segment(number: int, name: str, colour: Sequence[int]) -> hd.seg.SegmentDescription:
    return hd.seg.SegmentDescription(
        number,
        re.sub(r"[\\\x00-\x1f]", " ", name).encode()[:64].decode(errors="ignore"),  # what a long string may hold
        _TISSUE,
        _TISSUE,
        hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        hd.AlgorithmIdentificationSequence("ConvFormer", _AI, __version__),
        display_color=hd.color.CIELabColor.from_rgb(*colour),
    )
