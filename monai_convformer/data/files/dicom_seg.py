"""Writing a DICOM Segmentation object that refers to the images that it was made from."""

import re
from collections.abc import Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code

from monai_convformer import __version__
from monai_convformer.data.files.dicom_frames import frame_count, placed_frame
from monai_convformer.data.files.dicom_sources import complete, long_string, source_slices
from monai_convformer.data.files.quiet import quiet
from monai_convformer.data.files.scan import Scan
from monai_convformer.utils.errors import UserError

_TISSUE = Code("85756007", "SCT", "Tissue")  # what 3D Slicer gives a segment of which only the name is known
_AI = Code("123110", "DCM", "Artificial Intelligence")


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
    sources, planes = source_slices(image, "DICOM SEG", "--dicom_seg")
    frames = classes[None] if image.is_picture else classes.T[planes]
    if regions:
        frames = np.stack([np.isin(frames, region) for region in regions], axis=-1)
    _place_spect(sources[0])
    complete(sources, image, "DICOM SEG")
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


def _segment(number: int, name: str, colour: Sequence[int]) -> hd.seg.SegmentDescription:
    return hd.seg.SegmentDescription(
        number,
        long_string(name),
        _TISSUE,
        _TISSUE,
        hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        hd.AlgorithmIdentificationSequence("ConvFormer", _AI, __version__),
        display_color=hd.color.CIELabColor.from_rgb(*colour),
    )
