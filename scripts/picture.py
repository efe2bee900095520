"""Draws a model's mask of one volume: three slices, and its surface from the front and from behind."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from monai_convformer import load
from monai_convformer.data.files import read_scan
from monai_convformer.data.files.values import translate
from monai_convformer.reports.overlay import COLOURS, SIDE, Scene, as_jpeg, joined, overlay

BLUR = 3  # pixels: hides the voxels' steps
LIGHT = np.array([-0.4, -0.4, 0.82])  # along rows, along columns, and towards the viewer


def surface(scene: Scene, from_behind: bool = False) -> Image.Image:
    """The first structure on each line of sight, shaded by its slope."""
    classes, extent = scene.maps[0], np.multiply(scene.maps[0].shape, scene.spacing)
    classes = ndimage.zoom(classes, np.multiply(scene.spacing, SIDE / extent.max()), order=0)
    seen = classes.transpose(2, 0, 1)[::-1]  # rows from the head, and depth last
    seen = seen if from_behind else seen[:, ::-1, ::-1]
    body = ndimage.gaussian_filter((seen > 0).astype(np.float32), BLUR)
    inside = body > 0.5
    first = (*np.indices(seen.shape[:2]), inside.argmax(axis=2))
    normals = np.stack([np.gradient(body, axis=axis)[first] for axis in range(3)], axis=-1) * [-1, -1, 1]
    light = (normals @ LIGHT / np.linalg.norm(normals, axis=-1).clip(1e-6)).clip(0)
    colours = np.array(COLOURS)[np.where(seen > 0, seen, ndimage.grey_dilation(seen, 2 * BLUR))[first]]
    return Image.fromarray((colours * ((0.25 + 0.75 * light) * inside.any(axis=2))[..., None]).astype(np.uint8))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m scripts.picture", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("scan", type=Path)
    parser.add_argument("jpeg", type=Path)
    given = parser.parse_args(arguments)
    model, scan = load(given.model), read_scan([given.scan])
    classes = translate(model(given.scan), {value: index for index, value in enumerate(model.task.labels.values())})
    scene = Scene.of(scan, [classes])
    panels = [overlay(scan, classes, model.task.display_window), surface(scene), surface(scene, from_behind=True)]
    given.jpeg.write_bytes(as_jpeg(joined(panels)))


if __name__ == "__main__":
    main()
