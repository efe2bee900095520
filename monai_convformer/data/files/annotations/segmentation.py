"""The segments of a DICOM Segmentation object: binary, fractional or a label map."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset

from monai_convformer.data.files.annotations.drawn import Structures, is_background
from monai_convformer.data.files.annotations.patient_space import TOLERANCE, Slices
from monai_convformer.data.files.dicom_frames import frame_count, of_frame, placed_frame
from monai_convformer.data.files.grids import on_grid
from monai_convformer.data.files.guards import MAX_PIXELS, MAX_VOXELS, check_size
from monai_convformer.data.files.scan import Scan, picture_scan
from monai_convformer.data.files.slices import Slice
from monai_convformer.utils.errors import UserError


def segments(header: Dataset) -> dict[int, str]:
    names = {
        part.SegmentNumber: str(part.get("SegmentLabel") or f"Segment_{part.SegmentNumber}")
        for part in header.SegmentSequence
    }
    return {number: name for number, name in names.items() if number and not is_background(name)}


def seg_structures(path: Path, image: Scan) -> Structures:
    header = pydicom.dcmread(path, force=True)
    pixels, frames = _frame_reader(header, path), range(frame_count(header))
    is_map = header.get("SegmentationType") == "LABELMAP"
    least = header.MaximumFractionalValue / 2 if header.get("SegmentationType") == "FRACTIONAL" else 1
    owners = [of_frame(header, index, "SegmentIdentificationSequence", "ReferencedSegmentNumber") for index in frames]
    places = [placed_frame(header, index) for index in frames]
    slices = Slices(image, path) if not image.is_picture or (all(places) and image.slice_affine is not None) else None
    is_anywhere = False
    for number, name in segments(header).items():
        own = [index for index in frames if is_map or owners[index] == number]
        planes = (pixels(index) == number if is_map else pixels(index) >= least for index in own)
        if not own:
            yield name, None
        elif slices is None:
            if len(own) > 1:
                raise UserError(f"{path}: has several frames for {name!r}, but {image.source} is read as a picture.")
            yield name, on_grid(picture_scan(next(planes), path), image, allow_crop=False)[0]
        else:
            mask = np.zeros(slices.shape, bool, order="F")
            for index, plane in zip(own, planes, strict=True):
                is_anywhere |= _paint(mask, plane, places[index], slices)
            yield name, slices.on_image(mask)
    if slices and not is_anywhere and slices.shape[2] > 1:
        raise slices.elsewhere()


def _frame_reader(header: Dataset, path: Path) -> Callable[[int], np.ndarray]:
    """Single bits are unpacked a frame at a time: those of a hundred organs would take gigabytes at once."""
    shape, size = (header.Rows, header.Columns), header.Rows * header.Columns
    check_size(shape, MAX_PIXELS, path)
    if header.BitsAllocated > 1 or header.file_meta.TransferSyntaxUID.is_compressed:
        check_size((*shape, frame_count(header)), MAX_VOXELS, path)
        return header.pixel_array.reshape(-1, *shape).__getitem__
    stored = np.frombuffer(header.PixelData, np.uint8)
    if 8 * len(stored) < size * frame_count(header):
        raise EOFError

    def frame(index: int) -> np.ndarray:
        byte, bit = divmod(index * size, 8)
        return np.unpackbits(stored[byte : byte + size // 8 + 2], bitorder="little")[bit : bit + size].reshape(shape)

    return frame


def _paint(mask: np.ndarray, plane: np.ndarray, place: Slice | None, slices: Slices) -> bool:
    """Add a frame, which may be cropped or turned, and tell whether any of it is within the image."""
    if place is None:
        raise UserError(f"{slices.source}: its frames state no position, so it cannot be laid on a volume.")
    to_patient = place.cosines.reshape(2, 3)[::-1] * place.spacing[:, None]  # a step down, and a step to the right
    last = np.maximum(np.array(plane.shape) - 1, 1)
    corners = slices.indices(place.position + np.array([[0, 0], [last[0], 0], [0, last[1]]]) @ to_patient)
    origin = np.rint(corners[0]).astype(int)
    steps = np.rint((corners[1:] - origin) / last[:, None]).astype(int)
    exact = origin + np.vstack([[0, 0, 0], steps * last[:, None]])
    if np.abs(corners - exact).max() > TOLERANCE or (np.abs(steps).sum(axis=1) != 1).any():
        raise slices.elsewhere()
    voxels = origin + np.argwhere(plane) @ steps
    mask[*voxels[((voxels >= 0) & (voxels < mask.shape)).all(axis=1)].T] = True
    return bool(((exact.max(axis=0) >= 0) & (exact.min(axis=0) < mask.shape)).all())
