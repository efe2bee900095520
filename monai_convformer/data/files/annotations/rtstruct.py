"""The contours of a DICOM RT Structure Set, filled in."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from monai_convformer.data.files.annotations.contours import crossings, fill
from monai_convformer.data.files.annotations.drawn import Structures
from monai_convformer.data.files.annotations.patient_space import TOLERANCE, Slices
from monai_convformer.data.files.scan import Scan
from monai_convformer.utils.errors import UserError

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_SAME_PLANE = 0.05  # of a slice
_MAX_CROSSINGS = 2**24  # of one structure's contours with the rows of one slice


def rtstruct_structures(path: Path, image: Scan) -> Structures:
    slices = Slices(image, path)
    has_contours = has_voxels = False
    for name, items in outlined(pydicom.dcmread(path, force=True)):
        contours = [slices.indices(points) for item in items if len(points := _points(item))]
        mask = _filled(contours, slices) if contours else None
        has_contours, has_voxels = has_contours or bool(contours), has_voxels or (mask is not None and bool(mask.any()))
        yield name, None if mask is None else slices.on_image(mask)
    if has_contours and not has_voxels and slices.shape[2] > 1:
        raise slices.elsewhere()


def outlined(header: Dataset) -> list[tuple[str, list[Dataset]]]:
    """Each structure's name and closed contours. Points, lines and the couch are no structures."""
    contours, stored = defaultdict[int, list[Dataset]](list), header.get_item("ROIContourSequence")
    if isinstance(stored, RawDataElement) and len(stored.value or b"") < stored.length:
        raise EOFError  # pydicom reads as much of it as there is
    for roi in header.ROIContourSequence:
        contours[roi.ReferencedROINumber] += roi.get("ContourSequence") or ()
    kinds = {
        one.get("ReferencedROINumber"): one.get("RTROIInterpretedType")
        for one in header.get("RTROIObservationsSequence") or ()
    }
    found = []
    for roi in header.StructureSetROISequence:
        closed = [item for item in contours[roi.ROINumber] if item.get("ContourGeometricType") in _CLOSED]
        if (closed or not contours[roi.ROINumber]) and kinds.get(roi.ROINumber) != "SUPPORT":
            found.append((str(roi.get("ROIName") or f"ROI {roi.ROINumber}"), closed))
    return found


def _points(item: Dataset) -> np.ndarray:
    """Parsed from the stored text, as pydicom takes microseconds for each of a million numbers."""
    stored = item.get_item("ContourData").value if "ContourData" in item else None
    numbers = stored.rstrip(b" \0").split(b"\\") if stored and isinstance(stored, bytes) else stored or ()
    points = np.array(numbers, float).reshape(-1, 3)
    if not (np.abs(points) < 1e6).all():
        raise ValueError
    return points


def _filled(contours: Sequence[np.ndarray], slices: Slices) -> np.ndarray:
    """Each slice takes the contours of the nearest plane within it."""
    spread = np.max([np.ptp(contour, axis=0) for contour in contours], axis=0)
    axis = 2 if spread[2] <= TOLERANCE else int(spread.argmin())
    if spread[axis] > 2 * TOLERANCE:
        raise slices.elsewhere()
    heights = np.array([contour[:, axis].mean() for contour in contours])
    order = np.argsort(heights)
    planes = np.split(order, np.flatnonzero(np.diff(heights[order]) > _SAME_PLANE) + 1)
    levels = np.array([heights[plane].mean() for plane in planes])
    misses = np.abs(levels - np.rint(levels))
    if len(levels) > 2 and np.diff(levels).min() > 1 + TOLERANCE and misses.max() > TOLERANCE:
        raise slices.elsewhere()  # drawn on thicker slices, so these would come out striped

    mask = np.zeros(slices.shape, bool, order="F")
    stack = np.moveaxis(mask, axis, 0)
    nearest = {int(np.floor(levels[plane] + 0.5)): planes[plane] for plane in np.argsort(-misses)}
    for index, plane in nearest.items():
        if 0 <= index < len(stack):
            # A contour that was saved twice would cancel itself.
            flat = [*{contours[one].tobytes(): np.delete(contours[one], axis, axis=1) for one in plane}.values()]
            if crossings(flat, stack.shape[1:]) > _MAX_CROSSINGS:
                raise UserError(f"{slices.source}: too large: a contour crosses over {_MAX_CROSSINGS:,} pixels.")
            stack[index] = fill(flat, stack.shape[1:])
    return mask
