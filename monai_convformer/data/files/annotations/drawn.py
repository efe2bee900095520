"""What the readers of annotations share."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
from pydantic import BaseModel, StringConstraints, ValidationError

from monai_convformer.data.files.scan import Scan, dimensions
from monai_convformer.utils.errors import UserError

Structures = Iterator[tuple[str, np.ndarray | None]]  # None for one that is declared and empty
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Model = TypeVar("Model", bound=BaseModel)

IGNORE = "ignore"  # the name of a region that nobody labelled
MAX_JSON_BYTES = 2**30


def is_background(name: str) -> bool:
    return name.strip("_ ").lower() == "background"


def is_void(name: str) -> bool:
    return name.strip("_ ").lower() in (IGNORE, "void")


def read_json(path: Path, model: type[Model], kind: str) -> Model:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path}: too large: over the limit of {MAX_JSON_BYTES:,} bytes. Split it into several files.")
    try:
        return model.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = f"{'.'.join(map(str, first['loc']))}: " if first["loc"] else ""
        raise UserError(f"{path}: is not {kind} JSON. {place}{first['msg']}.") from None


def check_picture(image: Scan, source: Path) -> None:
    if not image.is_picture or image.frames > 1:
        raise UserError(f"{source}: holds shapes on one picture, but {image.source} is a volume or has several frames.")


def check_points(points: np.ndarray, shape: tuple[int, ...], source: Path) -> None:
    """A shape may pass the picture's edge, but drawing takes as long as its outline is."""
    if not (np.abs(points) <= 4 * max(shape)).all():
        raise UserError(f"{source}: has a point far outside its picture of {dimensions(shape[::-1])} pixels.")
