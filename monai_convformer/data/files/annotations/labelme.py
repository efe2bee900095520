"""LabelMe's JSON, drawn as LabelMe's own export draws it."""

import base64
import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, ConfigDict

from monai_convformer.data.files.annotations.drawn import (
    Name,
    Structures,
    check_picture,
    check_points,
    is_background,
    is_void,
    read_json,
)
from monai_convformer.data.files.guards import MAX_PIXELS, check_size
from monai_convformer.data.files.scan import Scan, dimensions
from monai_convformer.utils.errors import UserError

_LINE_WIDTH, _POINT_RADIUS = 10, 5


class Shape(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    label: Name
    points: list[tuple[float, float]]
    shape_type: str | None = None
    mask: str | None = None  # a PNG in base 64, which fills the box of `points`


class LabelMe(BaseModel):
    shapes: list[Shape]
    imagePath: str | None = None
    imageHeight: int | None = None
    imageWidth: int | None = None


def read_labelme(path: Path) -> LabelMe:
    return read_json(path, LabelMe, "LabelMe's")


def labelme_structures(path: Path, image: Scan) -> Structures:
    """LabelMe shows a photograph as its EXIF tag has it turned. A `_background_` shape cuts those before it."""
    file = read_labelme(path)
    check_picture(image, path)
    if (stated := (file.imageHeight or image.shape[0], file.imageWidth or image.shape[1])) != image.shape:
        raise UserError(
            f"{path}: was drawn on {dimensions(stated[::-1])} pixels, but {image.source} has "
            f"{dimensions(image.shape[::-1])}."
        )
    names = {shape.label for shape in file.shapes if not is_background(shape.label)}
    for name in sorted(names, key=lambda name: (is_void(name), name)):
        canvas = Image.new("L", image.shape[::-1])
        for shape in file.shapes:
            if shape.label == name or is_background(shape.label):
                check_points(np.array(shape.points), image.shape, path)
                _draw(canvas, shape, int(shape.label == name), path)
        yield name, np.array(canvas, bool)


def _draw(canvas: Image.Image, shape: Shape, ink: int, source: Path) -> None:
    draw, points = ImageDraw.Draw(canvas), shape.points
    match shape.shape_type or "polygon", len(points):
        case "polygon" | "oriented_rectangle" | "rotation", count if count >= 2:
            draw.polygon(points, fill=ink, outline=ink)
        case "rectangle", 2 | 4:
            xs, ys = zip(*points, strict=True)
            draw.rectangle((min(xs), min(ys), max(xs), max(ys)), fill=ink, outline=ink)
        case "line" | "linestrip", _:
            draw.line(points, fill=ink, width=_LINE_WIDTH)
        case ("circle", 2) | ("point", 1):
            (x, y), radius = points[0], math.dist(*points) if len(points) == 2 else _POINT_RADIUS
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=ink, outline=ink)
        case "mask", 2 if shape.mask:
            with Image.open(io.BytesIO(base64.b64decode(shape.mask)), formats=["PNG"]) as patch:
                check_size(patch.size, MAX_PIXELS, source)
                inside = Image.fromarray(np.array(patch.convert("L"), bool))
            canvas.paste(ink, (int(points[0][0]), int(points[0][1])), inside)
        case kind, count:
            raise UserError(f"{source}: its {shape.label!r} is a {kind!r} of {count} point(s), which cannot be drawn.")
