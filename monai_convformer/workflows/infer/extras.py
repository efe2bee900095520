"""What a prediction can leave beside its mask. Each kind has a folder, out of the way of programs that read masks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from monai_convformer.data.files import Scan, is_dicom_file
from monai_convformer.data.files.slicer import save_slicer
from monai_convformer.data.files.values import count_values
from monai_convformer.data.files.write import save_mask, save_nifti
from monai_convformer.data.label_space import LabelSpace
from monai_convformer.data.task import Task
from monai_convformer.reports.overlay import COLOURS, as_jpeg, overlay

Case = Mapping[str, Any]

CERTAIN = 2**15 - 1  # a probability of 1, as a volume stores it: floats would take gigabytes for a CT
STRUCTURES = "structures"  # the folder for a mask of each structure, where those can overlap
SIZE_COLUMNS = ("case", "class", "voxels", "volume", "unit")


@dataclass(frozen=True)
class Extra:
    folder: str
    picture_ending: str
    volume_ending: str
    save: Callable[[Path, Case, Task], None]
    only_for: Literal["volumes", "DICOM"] | None = None
    of_loops: bool = False  # whether a scan over time has one

    def name(self, case: str, scan: Scan) -> str | None:
        """Where the file lies in the output folder, if the scan can have one."""
        if scan.frames > 1 and not self.of_loops:
            return None
        if self.only_for == "volumes" and scan.is_picture:
            return None
        if self.only_for == "DICOM" and not (scan.source.is_dir() or is_dicom_file(scan.source)):
            return None
        return f"{self.folder}/{case}{self.picture_ending if scan.is_picture else self.volume_ending}"


def _flat(scan: Scan, classes: np.ndarray) -> tuple[Scan, np.ndarray]:
    """A single slice is shown and measured in 2D, also where the model took it as a volume."""
    if scan.shape[2:] != (1,):
        return scan, classes
    return replace(scan, array=scan.array[..., 0]), classes[..., 0]


def _preview(path: Path, case: Case, task: Task) -> None:
    shown = max(case.get("frames", [case]), key=lambda frame: np.count_nonzero(frame["mask"]))
    path.write_bytes(as_jpeg(overlay(*_flat(shown["scan"], shown["mask"]), task.display_window)))


def _probabilities(path: Path, case: Case, task: Task) -> None:
    if case["scan"].is_picture:
        np.save(path, case["grid"].probabilities_to_scan(case["logits"], case["label_space"], Tensor.half))
    else:
        stored = case["grid"].probabilities_to_scan(
            case["logits"], case["label_space"], lambda plane: (plane * CERTAIN).round().short()
        )
        save_nifti(path, np.moveaxis(stored, 0, -1), case["scan"], slope=1 / CERTAIN)


def _uncertainty(path: Path, case: Case, task: Task) -> None:
    def entropy(plane: Tensor) -> Tensor:
        return (case["label_space"].entropy(plane) * 255).round().byte()

    stored = case["grid"].probabilities_to_scan(case["logits"], case["label_space"], entropy)[0]
    if case["scan"].is_picture:
        save_mask(path, stored, case["scan"])
    else:
        save_nifti(path, stored, case["scan"], slope=1 / 255)


def _segments(space: LabelSpace) -> tuple[Any, ...]:
    return space.structures, COLOURS[1:], space.regions if space.overlapping else ()


def _slicer(path: Path, case: Case, task: Task) -> None:
    save_slicer(path, case["mask"], case["scan"], *_segments(case["label_space"]))


def _dicom_seg(path: Path, case: Case, task: Task) -> None:
    from monai_convformer.data.files.dicom_seg import save_dicom_seg  # needs the dicom extra

    save_dicom_seg(path, case["mask"], case["scan"], *_segments(case["label_space"]))


def _rtstruct(path: Path, case: Case, task: Task) -> None:
    from monai_convformer.data.files.dicom_rtstruct import save_rtstruct  # pydicom loads on first use

    space = case["label_space"]
    masks = (np.isin(case["mask"], region) for region in space.regions)
    save_rtstruct(path, masks, case["scan"], space.structures, COLOURS[1:])


EXTRAS = {  # by the option that asks for them
    "preview": Extra("previews", "_preview.jpg", "_preview.jpg", _preview, of_loops=True),
    "probabilities": Extra("probabilities", "_probabilities.npy", "_probabilities.nii.gz", _probabilities),
    "uncertainty": Extra("uncertainty", "_uncertainty.png", "_uncertainty.nii.gz", _uncertainty),
    "slicer": Extra("slicer", "", ".seg.nrrd", _slicer, "volumes"),
    "dicom_seg": Extra("dicom", ".seg.dcm", ".seg.dcm", _dicom_seg, "DICOM"),
    "rtstruct": Extra("rtstruct", ".rtstruct.dcm", ".rtstruct.dcm", _rtstruct, "DICOM"),
}


def sizes(classes: np.ndarray, scan: Scan, task: Task) -> list[dict[str, Any]]:
    """The size of each structure: in ml or mm2, or else in voxels or pixels, where the file has no spacing."""
    scan, classes = _flat(scan, classes)
    space, is_volume, counts = LabelSpace(task), classes.ndim == 3, count_values(classes)
    if scan.unit == "mm":
        unit, each = ("ml", scan.voxel_size / 1000) if is_volume else ("mm2", scan.voxel_size)
    else:
        unit, each = "voxels" if is_volume else "pixels", 1
    return [
        {"class": name, "voxels": count, "volume": round(count * each, 9), "unit": unit}
        for name, region in zip(space.structures, space.regions, strict=True)
        for count in [sum(counts.get(index, 0) for index in region)]
    ]
