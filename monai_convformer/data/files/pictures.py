"""Pictures, as a viewer displays them, and at their full depth."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from monai_convformer.data.files.guards import MAX_PIXELS, MAX_VOXELS, check_size
from monai_convformer.data.files.netpbm import netpbm_pixels
from monai_convformer.data.files.scan import Scan, loop_scan, picture_scan, turned
from monai_convformer.utils.errors import UserError

_ANIMATED = ("GIF", "PNG", "WEBP")  # a further frame of a camera's JPEG is a preview or a depth map
_PNG_DEPTH = 24  # the byte of the file that states it


def read_picture(path: Path, *, as_mask: bool = False) -> Scan:
    """Read a picture or an animation. As a mask, it gives a palette's indices instead of their colours."""
    if (stored := netpbm_pixels(path)) is not None:
        return deep_picture(stored, path, False, 1, as_mask)
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned by a quarter.
    with path.open("rb") as file, _open(file, path) as picture:
        check_size(picture.size, MAX_PIXELS, path)
        if picture.format in _ANIMATED and (count := getattr(picture, "n_frames", 1)) > 1:
            check_size((*picture.size, count, 3), MAX_VOXELS, path)
            frames = [np.atleast_3d(displayed(frame, as_mask)) for frame in ImageSequence.Iterator(picture)]
            return loop_scan(np.stack(np.broadcast_arrays(*frames)), path)
        is_deep = picture.format == "PNG" and not picture.mode.startswith("I") and _byte(file, _PNG_DEPTH) == 16
        orientation = exif_orientation(picture)
        if is_deep:
            from imagecodecs import png_decode

            stored = png_decode(path.read_bytes())
            return deep_picture(stored, path, stored.shape[-1] in (2, 4), orientation, as_mask)
        ImageOps.exif_transpose(picture, in_place=True)
        pixels = np.array(picture) if as_mask and _indices_are_labels(picture) else displayed(picture, as_mask)
    return picture_scan(pixels, path, exif_orientation=orientation)


def deep_picture(pixels: np.ndarray, source: Path, has_alpha: bool, orientation: int, as_mask: bool) -> Scan:
    """A scan from stored (rows, columns, channels) of any depth."""
    pixels = over_black(pixels) if has_alpha else pixels
    if as_mask and pixels.shape[-1] == 3 and pixels.dtype.name == "uint16" and pixels.max() > 255:
        is_paint = (pixels != pixels[..., :1]).any() or not (pixels % 257).any()
        pixels = (pixels >> 8).astype(np.uint8) if is_paint else pixels  # a label's colour has 8 bits
    orientation = orientation if orientation in range(2, 9) else 1
    shown = np.ascontiguousarray(np.moveaxis(turned(np.moveaxis(pixels, -1, 0), orientation), 0, -1))
    return picture_scan(shown, source, exif_orientation=orientation)


def over_black(pixels: np.ndarray, opaque: float | None = None) -> np.ndarray:
    """Pixels without their last channel, which is their opacity."""
    is_float = pixels.dtype.kind == "f"
    opacity = pixels[..., -1:] / np.float32(opaque or (1 if is_float else np.iinfo(pixels.dtype).max))
    shown = pixels[..., :-1] * opacity
    return shown if is_float else np.rint(shown).astype(pixels.dtype)


def _open(file: BinaryIO, path: Path) -> Image.Image:
    try:
        return Image.open(file, formats=("PNG", "JPEG", "TIFF", "BMP", "GIF", "PPM", "WEBP"))
    except Image.DecompressionBombError:
        raise UserError(f"{path}: too large: over the limit of {MAX_PIXELS:,} pixels. Crop or downsample it.") from None


def exif_orientation(picture: Image.Image) -> int:
    orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in range(2, 9) else 1


def _byte(file: BinaryIO, offset: int) -> int:
    file.seek(offset)  # Pillow finds its own place again
    return file.read(1)[0]


def displayed(picture: Image.Image, as_mask: bool) -> np.ndarray:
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
    """Annotation tools put the background first; an optimiser orders the palette as it likes, as GIF writers do."""
    if picture.mode != "P" or picture.format == "GIF":
        return False
    palette = np.reshape(picture.getpalette() or [0, 0, 0], (-1, 3))
    used = palette[np.flatnonzero(picture.histogram()[: len(palette)])]
    shows_black, all_grey = not used.any(axis=1).all(), (palette == palette[:, :1]).all()
    return not (palette[0].any() and (shows_black or all_grey))
