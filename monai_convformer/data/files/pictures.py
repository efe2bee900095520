"""PNG, JPEG, TIFF and BMP, as a viewer displays them."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from monai_convformer.data.files.guards import MAX_PIXELS, check_size
from monai_convformer.data.files.scan import Scan, picture_scan
from monai_convformer.utils.errors import UserError


def read_picture(path: Path, *, as_mask: bool = False) -> Scan:
    """Read a picture. As a mask, it gives a palette's indices instead of their colours."""
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned by a quarter.
    with path.open("rb") as file, _open(file, path) as picture:
        check_size(picture.size, MAX_PIXELS, path)
        # A camera's JPEG may carry a preview or a depth map as a further frame.
        if picture.format != "MPO" and getattr(picture, "is_animated", False):
            raise UserError(f"{path}: holds several frames. Save one to a file, or a stack as NIfTI with its spacing.")
        orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
        ImageOps.exif_transpose(picture, in_place=True)
        pixels = np.array(picture) if as_mask and _indices_are_labels(picture) else _displayed(picture, as_mask)
    return picture_scan(pixels, path, exif_orientation=orientation if orientation in range(2, 9) else 1)


def _open(file: BinaryIO, path: Path) -> Image.Image:
    try:
        return Image.open(file, formats=("PNG", "JPEG", "TIFF", "BMP"))
    except Image.DecompressionBombError:
        raise UserError(f"{path}: too large: over the limit of {MAX_PIXELS:,} pixels. Crop or downsample it.") from None


def _displayed(picture: Image.Image, as_mask: bool) -> np.ndarray:
    if picture.mode.startswith(("I", "F")):
        return np.array(picture)  # converting would clip it to 8 bits
    if picture.has_transparency_data:
        layer = picture.convert("RGBA")
        alpha = layer.getchannel("A")
        picture = Image.new("RGB", layer.size)
        picture.paste(layer, mask=alpha)
        if as_mask and picture.getbbox() is None and alpha.histogram()[0]:
            picture = alpha  # painted in black on a transparent ground
    mode = "L" if picture.mode in ("1", "L") else "RGB"
    return np.array(picture if picture.mode == mode else picture.convert(mode))


def _indices_are_labels(picture: Image.Image) -> bool:
    """Annotation tools put the background first; an optimiser orders the palette as it likes."""
    if picture.mode != "P":
        return False
    palette = np.reshape(picture.getpalette() or [0, 0, 0], (-1, 3))
    used = palette[np.flatnonzero(picture.histogram()[: len(palette)])]
    shows_black, all_grey = not used.any(axis=1).all(), (palette == palette[:, :1]).all()
    return not (palette[0].any() and (shows_black or all_grey))
