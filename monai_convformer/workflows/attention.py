"""A picture of where a trained model's deformable attention samples."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from monai_convformer.data.components import best_classes
from monai_convformer.data.files import content_digest
from monai_convformer.data.files.scan import dimensions
from monai_convformer.data.inputs import find_inputs
from monai_convformer.data.outputs import OutputFolder
from monai_convformer.reports.overlay import Scene
from monai_convformer.reports.sampling import draw_samples, record_samples
from monai_convformer.trained.locations import OWN_BUNDLE
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import digest
from monai_convformer.utils.validation import checked
from monai_convformer.workflows.infer.evaluator import predict
from monai_convformer.workflows.infer.predictor import Segmenter
from monai_convformer.workflows.options import PredictOptions

logger = logging.getLogger(__name__)


class AttentionOptions(PredictOptions):
    point: tuple[int, ...] | None = None


def attention_picture(
    model: Segmenter, image: str | Path | Sequence[str | Path], point: Sequence[int] | None = None
) -> Image.Image:
    """Where `model` samples for a point of `image`, in the one patch around it.

    Args:
        model: as `load` returns it.
        image: a file, a DICOM series' folder, or one file per channel.
        point: an index into the image's mask: row and column, or a voxel. By default the predicted mask's middle.
    """
    case, task = model.preprocessing({"image": image}), model.task
    scan, grid, working = case["scan"], case["grid"], case["image"]
    if point is None:
        centre = _middle(best_classes(predict([working], model.network, model.inferer, amp=True)[0]))
    elif len(point) != len(scan.shape) or not all(0 <= at < side for at, side in zip(point, scan.shape, strict=True)):
        raise UserError(f"--point: {[*point]} is no index into {scan.source}, which is {dimensions(scan.shape)}.")
    else:
        share = (np.array(point) + 0.5) / scan.shape
        share[list(grid.axes.flips)] = 1 - share[list(grid.axes.flips)]
        centre = np.array(grid.axes.arrange(share.tolist())) * grid.shape

    shown = grid.image_to_working(scan.array)  # in its own colours, which normalising takes away
    if task.slice_axis is not None:
        working, shown, centre = working[:, int(centre[0])], shown[:, int(centre[0])], centre[1:]
    spare = np.subtract(working.shape[1:], task.patch)
    start = np.where(spare < 0, -(-spare // 2), np.clip(centre.astype(int) - np.array(task.patch) // 2, 0, spare))
    within = (centre - start) / task.patch
    blocks = record_samples(model.network, _patch(working, start, task.patch, 0), within)
    if not blocks:
        raise UserError("--model: its network has no deformable attention.")
    pixels = _patch(shown, start, task.patch, float(shown.min())).numpy()
    spacing = task.spacing or np.multiply(grid.axes.arrange(scan.spacing), grid.scan_shape) / grid.shape
    return draw_samples(Scene(pixels, [], [*spacing], scan.is_picture, window=task.window), within, blocks)


def save_attention(**typed: Any) -> None:
    """Write `attention_picture` for each scan in `input`, as NAME_attention.png in `output_dir`."""
    options = checked(AttentionOptions, typed, "--")
    model = Segmenter(options.model or OWN_BUNDLE, device=str(options.device))
    folder = OutputFolder(options.output_dir or Path("attention"))
    for item in find_inputs(options.input or (), channels=model.task.channels, exclude=folder.path):
        if not folder.wrote(item.images[0]):
            picture, name = attention_picture(model, item.images, options.point), f"{item.name}_attention.png"
            source = digest(str(item.images[0].resolve())), content_digest(item.images)
            with folder.writing(name, source=source) as partial:
                picture.save(partial)
            logger.info(f"Wrote {folder.path / name}.")


def _middle(classes: np.ndarray) -> np.ndarray:
    """The centre of the foreground voxel that is nearest to the middle of them all, or else the image's."""
    voxels = np.argwhere(classes)
    if not len(voxels):
        return np.array(classes.shape) / 2
    return voxels[np.linalg.norm(voxels - voxels.mean(axis=0), axis=1).argmin()] + 0.5


def _patch(image: torch.Tensor, start: np.ndarray, sides: Sequence[int], fill: float) -> torch.Tensor:
    """Negative padding crops."""
    ends = np.column_stack([-start, start + sides - image.shape[1:]])
    return torch.nn.functional.pad(image, ends[::-1].ravel().tolist(), value=fill)
