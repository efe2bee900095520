"""From a DICOM file's bytes to real values. Every encoding gives the stored values, and one rule maps those."""

from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.encaps import generate_pixel_data_frame  # the names that pydicom 2, which MONAI Label needs, also has
from pydicom.pixel_data_handlers import apply_color_lut, convert_color_space

from monai_convformer.data.files.dicom_frames import frame_count, of_frame
from monai_convformer.data.files.guards import reading
from monai_convformer.data.files.scan import rescaled
from monai_convformer.utils.errors import UserError

_MEASURED = ("CT", "MR", "PT", "NM")  # their values are measurements, and MONOCHROME1 only says how to show them
_LOSSY_JPEG = ("1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.51")


def real_frames(file: Path) -> list[np.ndarray]:
    """A file's frames, each (rows, columns, channels)."""
    with reading(file):
        dataset = pydicom.dcmread(file, force=True)
        # Files without a preamble are in DICOM's default encoding.
        syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
        if not any(dataset.get(f"{kind}PixelData") for kind in ("", "Float", "DoubleFloat")):
            raise EOFError  # pydicom only warns of a cut
        if "MPEG" in syntax.name or "HEVC" in syntax.name:
            raise UserError(f"{file}: is a compressed video. Export it as DICOM without compression, or with JPEG.")
        stored = _decoded(dataset, syntax) if "JPEG" in syntax.name else _plain(dataset)
        if len(stored) != frame_count(dataset):
            raise EOFError
        shape = (dataset.Rows, dataset.Columns, dataset.get("SamplesPerPixel", 1))
        return [_real(frame.reshape(shape), dataset, index) for index, frame in enumerate(stored)]


def _plain(dataset: Dataset) -> list[np.ndarray]:
    is_luma = dataset.PhotometricInterpretation.startswith("YBR")
    if dataset.PhotometricInterpretation == "YBR_FULL":
        dataset.PhotometricInterpretation = "RGB"  # or pydicom 3 would convert it, and pydicom 2 would not
    elif is_luma:
        return list(_from_luma(_shared_chroma(dataset)))
    frames = dataset.pixel_array.reshape(frame_count(dataset), dataset.Rows, dataset.Columns, -1)
    return [_from_luma(frame) if is_luma else frame for frame in frames]


def _shared_chroma(dataset: Dataset) -> np.ndarray:
    """Uncompressed YBR_FULL_422 stores two pixels as Y, Y, Cb, Cr."""
    shape = (frame_count(dataset), dataset.Rows, dataset.Columns, 3)
    pairs = np.frombuffer(dataset.PixelData, np.uint8, 2 * shape[0] * shape[1] * shape[2]).reshape(-1, 4)
    return pairs[:, [0, 2, 3, 1, 2, 3]].reshape(shape)


def _from_luma(frame: np.ndarray) -> np.ndarray:
    return convert_color_space(frame, "YBR_FULL", "RGB")


def _decoded(dataset: Dataset, syntax: uid.UID) -> list[np.ndarray]:
    frames = []
    for data in generate_pixel_data_frame(dataset.PixelData, frame_count(dataset)):
        is_luma = dataset.PhotometricInterpretation.startswith("YBR_FULL")
        if "2000" in syntax.name:
            frame = imagecodecs.jpeg2k_decode(data)
        elif "JPEG-LS" in syntax.name:
            frame = imagecodecs.jpegls_decode(data)
        elif dataset.SamplesPerPixel == 1:
            frame = imagecodecs.jpeg_decode(data)
        elif syntax in _LOSSY_JPEG and (is_luma or data[6:10] == b"JFIF"):  # JFIF is YCbCr, whatever the header says
            frame, is_luma = imagecodecs.jpeg_decode(data, outcolorspace="RGB"), False
        else:
            frame = imagecodecs.jpeg_decode(data, colorspace="RGB", outcolorspace="RGB")
        frames.append(_from_luma(frame) if is_luma else _as_declared(frame, dataset))
    return frames


def _as_declared(frame: np.ndarray, dataset: Dataset) -> np.ndarray:
    """JPEG knows no sign, and JPEG 2000 may state the wrong one: the header's holds."""
    kind = "i" if dataset.PixelRepresentation else "u"
    declared = frame.astype(f"{kind}{max(1, dataset.BitsAllocated // 8)}", copy=False)
    spare = 8 * declared.itemsize - dataset.BitsStored
    return declared if frame.dtype.kind == kind else declared << spare >> spare


def _real(stored: np.ndarray, dataset: Dataset, index: int) -> np.ndarray:
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored[..., 0], dataset)[..., :3]
        return (colours >> 8).astype(np.uint8) if stored.itemsize == 1 and colours.itemsize == 2 else colours
    if stored.shape[-1] > 1:
        return stored
    inverted = dataset.PhotometricInterpretation == "MONOCHROME1" and dataset.get("Modality") not in _MEASURED
    if tables := dataset.get("ModalityLUTSequence"):
        values, bits = _looked_up(stored, tables[0], dataset.file_meta.TransferSyntaxUID.is_little_endian)
        return (1 << bits) - 1 - values if inverted else values
    if inverted:
        stored = ~stored if stored.dtype.kind == "i" else ~stored & (1 << dataset.BitsStored) - 1
    slope, intercept = (
        of_frame(dataset, index, "PixelValueTransformationSequence", keyword)
        for keyword in ("RescaleSlope", "RescaleIntercept")
    )
    return rescaled(stored, float(slope or 1), float(intercept or 0))


def _looked_up(stored: np.ndarray, table: Dataset, is_little_endian: bool) -> tuple[np.ndarray, int]:
    """The values of a Modality LUT, and their depth in bits. pydicom's own lookup overflows on 16-bit tables."""
    count, first, bits = table.LUTDescriptor
    count, entries = count % 2**16 or 2**16, table.LUTData
    if isinstance(entries, bytes):
        entries = np.frombuffer(entries, "u1" if len(entries) < 2 * count else "<u2" if is_little_endian else ">u2")
    if stored.dtype.kind == "i" and first >= 2**15:  # implicit encoding does not say that it is signed
        first -= 2**16
    return np.array(entries, np.uint16, ndmin=1).take(stored.astype(np.int32) - first, mode="clip"), bits
