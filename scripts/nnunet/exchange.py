"""A dataset into nnU-Net's layout, and its masks back into the dataset's own values and grids."""

from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
import tifffile

from monai_convformer.data.files import Scan, mask_suffix, write_mask
from monai_convformer.data.files.values import compact
from monai_convformer.data.layouts import Case
from monai_convformer.data.task import Task
from monai_convformer.data.transforms import LoadScand
from monai_convformer.utils.storage import write_json
from monai_convformer.workflows.dataset import as_data

ENDINGS = {2: ".tif", 3: ".nii.gz"}


def export(task: Task, learned: Sequence[Case], tested: Sequence[Case], folder: Path) -> None:
    """The voxels are those that we read. Cases are numbered, and no test label is written."""
    ending, load = ENDINGS[task.image_dims], LoadScand(task)
    for side, cases in {"Tr": learned, "Ts": tested}.items():
        for number, case in enumerate(cases):
            loaded = load(as_data(case))
            for index, channel in enumerate(loaded["image"]):
                _save(folder / f"images{side}" / f"{side}{number}_{index:04}{ending}", channel, loaded["scan"])
            if side == "Tr":
                _save(folder / "labelsTr" / f"{side}{number}{ending}", loaded["label"][0], loaded["scan"])
    description = {
        "channel_names": {index: "CT" if rule == "ct" else "zscore" for index, rule in enumerate(task.channel_rules)},
        "labels": {name: index for index, name in enumerate(["background", *task.class_names[1:]])},
        "numTraining": len(learned),
        "file_ending": ending,
        "overwrite_image_reader_writer": "NaturalImage2DIO" if task.image_dims == 2 else "NibabelIOWithReorient",
    }
    write_json(folder / "dataset.json", description)


def restore(task: Task, tested: Sequence[Case], predictions: Path, folder: Path) -> None:
    values, load = np.array([*task.labels.values()]), LoadScand(task)
    for number, case in enumerate(tested):
        scan, path = load({"image": case.images})["scan"], predictions / f"Ts{number}{ENDINGS[task.image_dims]}"
        classes = (
            tifffile.imread(path) if task.image_dims == 2 else np.asarray(nib.Nifti1Image.from_filename(path).dataobj)
        )
        write_mask(folder / f"{case.name}_seg{mask_suffix(scan)}", values[classes], scan)


def _save(path: Path, values: np.ndarray, scan: Scan) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    values = compact(values) if (values == values.round()).all() else values  # as quick to read as users' files
    if values.ndim == 2:
        tifffile.imwrite(path, values)
    else:
        nib.Nifti1Image(values, scan.affine, dtype=values.dtype).to_filename(path)
