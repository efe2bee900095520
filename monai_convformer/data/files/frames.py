"""Scans over time, such as cine MRI and ultrasound loops, which are segmented frame by frame."""

from dataclasses import replace
from pathlib import Path

from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader
from PIL import Image

from monai_convformer.data.files import names
from monai_convformer.data.files.guards import reading
from monai_convformer.data.files.nifti import read_header, unzipped
from monai_convformer.data.files.scan import Scan
from monai_convformer.data.files.text_headers import slicer_segments, text_header
from monai_convformer.utils.errors import UserError


def split_frames(scan: Scan, channels: int = 1) -> list[Scan]:
    """The ordinary scans that `scan` holds for a model of `channels`, as views. Most scans hold only themselves.

    A NIfTI header does not tell time from contrasts, so a volume's fourth axis is time only if each step along it has
    all of the channels. The masks of the frames, stacked, are what `write_mask` takes for `scan`.
    """
    if scan.frames == 1 or (not scan.is_picture and len(scan.array) != channels * scan.frames):
        return [scan]
    return [frame_of(scan, index) for index in range(scan.frames)]


def frame_of(scan: Scan, index: int) -> Scan:
    source = scan.source.parent / f"frame {index} of {scan.source.name}"  # as messages name it
    return replace(scan, array=scan.array[index :: scan.frames], frames=1, source=source)


def may_have_frames(label: Path) -> bool:
    """Whether a label file has a fourth axis or is an animation, by its header alone."""
    try:
        with reading(label):
            return _states_frames(label, names.suffix_of(label))
    except UserError:
        return False  # it is named when it is read


def _states_frames(path: Path, suffix: str) -> bool:
    if suffix in names.NIFTI + names.PAIR_HEADER + names.MGH:
        with unzipped(path) as file:
            header = MGHHeader(file.read(DATA_OFFSET)) if suffix in names.MGH else read_header(file)
        return any(side > 1 for side in header.get_data_shape()[3:4])
    if suffix in names.NRRD + names.META:
        fields, _ = text_header(path)
        return int(fields.get("dimension") or fields["ndims"]) > 3 and not slicer_segments(path)
    if suffix in names.TIFF:
        import tifffile

        with tifffile.TiffFile(path) as tiff:
            return "T" in tiff.series[0].axes
    if suffix in (".gif", ".png", ".webp"):
        with Image.open(path, formats=("GIF", "PNG", "WEBP")) as picture:
            return getattr(picture, "is_animated", False)
    return False
