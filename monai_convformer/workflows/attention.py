"""A picture of where a trained model's deformable attention samples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from monai_convformer.data.files.scan import dimensions
from monai_convformer.data.steps import has_moved
from monai_convformer.reports.overlay import Scene
from monai_convformer.reports.sampling import draw_samples, record_samples
from monai_convformer.utils.errors import UserError
from monai_convformer.workflows.infer.predictor import Predictor


def attention_picture(
    model: Predictor, image: str | Path | Sequence[str | Path], point: Sequence[int] | None = None
) -> Image.Image:
    """Where `model` samples for a point of `image`, in the one patch around it.

    Args:
        model: as `load` returns it.
        image: a file, a DICOM series' folder, or one file per channel.
        point: an index into the image's mask: row and column, or a voxel. By default the predicted mask's middle.
    """
    case, task = model.case(image), model.task
    scan, grid, working = case["scan"], case["grid"], case["image"].as_subclass(torch.Tensor)
    if has_moved(case["image"]):
        raise UserError("--model: its own preprocessing moves voxels, so a point cannot be followed into the network.")
    if point is None:
        centre = _middle(model.space.decide(case["logits"]))
    elif len(point) != len(scan.shape) or not all(0 <= at < side for at, side in zip(point, scan.shape, strict=True)):
        raise UserError(f"--point: {[*point]} is no index into {scan.source}, which is {dimensions(scan.shape)}.")
    else:
        share = (np.array(point) + 0.5) / scan.shape
        share[list(grid.axes.flips)] = 1 - share[list(grid.axes.flips)]
        centre = np.array(grid.axes.arrange((share * scan.shape).tolist())) - grid.corner
        centre = centre.clip(0.5, np.subtract(grid.scan_shape, 0.5)) * grid.shape / grid.scan_shape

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
    return draw_samples(Scene(pixels, [], [*spacing], scan.is_picture, window=task.display_window), within, blocks)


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
