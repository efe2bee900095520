"""Class maps drawn over their images."""

import colorsys
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from monai_convformer.data.files import Scan
from monai_convformer.data.grid import Axes, thick_axis
from monai_convformer.data.task import MOST_CLASSES, Task
from monai_convformer.reports.planes import Plane, cut_across, fullest_slice

_CHOSEN = "000000 1fb8a6 f2a33c 5b8def e8608a 9d7bea 8cc63f e85d3f 3cc7ee d9c83a c76bc9"
# By class, from the background. Beyond the chosen ones, hues a golden angle apart.
COLOURS = [tuple(bytes.fromhex(colour)) for colour in _CHOSEN.split()]
COLOURS += [
    tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.5 + index % 3 / 6, 0.9))
    for index in range(len(COLOURS), MOST_CLASSES)
]
_PALETTE = bytes(part for colour in COLOURS for part in colour)
TINT = 64  # of 255: the opacity within an outline
SIDE = 384  # pixels along the longest side of a plane
LARGEST_PICTURE = 512


def css_colour(index: int) -> str:
    return f"#{bytes(COLOURS[index]).hex()}"


@dataclass(frozen=True)
class Scene:
    """An image and class maps on its grid. A volume's axes run towards RAS, and `main_axis` crosses its slices."""

    image: np.ndarray  # (channels, *spatial)
    maps: Sequence[np.ndarray]
    spacing: Sequence[float]
    is_picture: bool
    main_axis: int = 2
    window: Sequence[float] | None = None

    @classmethod
    def of(cls, scan: Scan, maps: Sequence[np.ndarray], window: Sequence[float] | None = None) -> "Scene":
        if scan.is_picture:
            return cls(scan.array, maps, scan.spacing, True)
        axes = Axes.of(scan)
        spacing, arranged = axes.arrange(scan.spacing), [axes.apply(classes[None])[0] for classes in maps]
        return cls(axes.apply(scan.array), arranged, spacing, False, thick_axis(spacing, 2) or 0, window)

    @classmethod
    def working(cls, image: np.ndarray, maps: Sequence[np.ndarray], task: Task) -> "Scene":
        """Of arrays on the task's working grid, where a stack's slices come first."""
        if task.spacing is None:
            return cls(image, maps, (1, 1), task.intensity == "photo")
        if task.slice_axis is not None:
            return cls(image, maps, (0, *task.spacing), False, 0)
        return cls(image, maps, task.spacing, False, thick_axis(task.spacing, 2) or 0)

    def plane(self, side: int = SIDE, axis: int | None = None) -> Plane:
        """The fullest main plane, `side` pixels long. Planes across a given `axis` share the whole volume's scale."""
        extent = [count * step for count, step in zip(self.image.shape[1:], self.spacing, strict=True)]
        across = self.main_axis if axis is None else axis
        cut = cut_across(across, fullest_slice(self.maps, across)) if len(extent) == 3 else [None, None]
        longest = max(length for length, at in zip(extent, cut, strict=True) if at is None or axis is not None)
        return Plane.of(cut, extent, side / longest, self.is_picture)


def overlay(scan: Scan, classes: np.ndarray, window: Sequence[float] | None = None) -> Image.Image:
    """A class map in the scan's shape, over the scan. Of a volume: an axial, a coronal and a sagittal slice."""
    scene = Scene.of(scan, [classes], window)
    if classes.ndim == 2:
        planes = [scene.plane(min(max(scan.shape), LARGEST_PICTURE) if scan.is_picture else SIDE)]
    else:
        planes = [scene.plane(axis=axis) for axis in (2, 1, 0)]
    panels = [painted(plane.picture(scene.image, scene.window), plane.classes(scene.maps[0])) for plane in planes]
    return panels[0] if len(panels) == 1 else joined(panels)


def comparison(scene: Scene) -> Image.Image:
    """The scene's two maps, a reference above a prediction. On the prediction, the reference's outline is white.

    The reference chooses the slice unless it is empty, so that every method's picture of a case shows the same one.
    """
    plane = (replace(scene, maps=scene.maps[:1]) if scene.maps[0].any() else scene).plane()
    picture, (reference, prediction) = plane.picture(scene.image, scene.window), map(plane.classes, scene.maps)
    above, below = painted(picture.copy(), reference), painted(picture, prediction)
    below.paste("white", mask=Image.fromarray(_outline(np.asarray(reference)) * np.uint8(200)))
    return joined([above, below], vertical=True)


def painted(picture: Image.Image, classes: Image.Image) -> Image.Image:
    """Tint and outline each class, in place."""
    values, colours = np.asarray(classes), classes.copy()
    colours.putpalette(_PALETTE)
    opacity = (values > 0) * np.uint8(TINT) | _outline(values) * np.uint8(255)
    picture.paste(colours.convert("RGB"), mask=Image.fromarray(opacity))
    return picture


def joined(panels: Sequence[Image.Image], vertical: bool = False, gap: int = 4) -> Image.Image:
    """The panels in a row or a column, centred on black."""
    sizes, along = np.array([panel.size for panel in panels]), int(vertical)
    whole = sizes.max(axis=0)
    corners = (whole - sizes) // 2
    corners[:, along] = np.cumsum(sizes[:, along] + gap) - sizes[:, along] - gap
    whole[along] = corners[-1, along] + sizes[-1, along]
    sheet = Image.new("RGB", tuple(whole.tolist()))
    for panel, corner in zip(panels, corners.tolist(), strict=True):
        sheet.paste(panel, tuple(corner))
    return sheet


def as_jpeg(picture: Image.Image) -> bytes:
    """With colour at full resolution, which thin outlines need. A PNG takes twenty times as long."""
    picture.save(buffer := io.BytesIO(), format="JPEG", quality=85, subsampling=0)
    return buffer.getvalue()


def _outline(values: np.ndarray) -> np.ndarray:
    """The pixels of a class that touch another."""
    edge = np.zeros(values.shape, bool)
    for lines, marks in ((values, edge), (values.T, edge.T)):
        differs = lines[1:] != lines[:-1]
        marks[1:] |= differs
        marks[:-1] |= differs
    return edge & (values > 0)
