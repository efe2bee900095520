"""TIFF stacks, and the TIFF pictures whose depth or channels Pillow would lose."""

import math
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from monai_convformer.data.files.guards import MAX_PIXELS, MAX_VOXELS, check_size
from monai_convformer.data.files.names import spacing_file
from monai_convformer.data.files.nifti import bare_header
from monai_convformer.data.files.pictures import deep_picture, read_picture
from monai_convformer.data.files.scan import MILLIMETRES, Scan, loop_scan, volume_scan
from monai_convformer.data.files.values import COLOUR, to_colours
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import read_json

_SIGNATURES = (b"II", b"MM")


def read_tiff(path: Path, *, as_mask: bool = False) -> Scan:
    with path.open("rb") as file:
        if file.read(2) not in _SIGNATURES:
            return read_picture(path, as_mask=as_mask)
    with tifffile.TiffFile(path) as tiff:
        parts = _parts(tiff, path)
        page, shape, axes = parts[0].keyframe, (len(parts), *parts[0].shape), "I" + parts[0].axes
        kept = [(size, axis) for size, axis in zip(shape, axes, strict=True) if size > 1 or axis in "YX"]
        shape, axes = tuple(size for size, _ in kept), "".join(axis for _, axis in kept)
        check_size(shape, MAX_VOXELS, path)
        check_size((page.imagewidth, page.imagelength), MAX_PIXELS, path)
        stated = _stated_spacing(path) if axes not in ("YX", "YXS") else None
        if stated and len(shape) == 3:
            axes = "ZYX"  # writers take three or four slices for colours, and ImageJ's any number for channels
        if axes.replace("S", "") == "YX" and _suits_pillow(page):
            return read_picture(path, as_mask=as_mask)
        arrays = [part.asarray(maxworkers=1) for part in parts]
        stored = arrays[0] if len(parts) == 1 else np.stack(arrays)
        array = _arranged(_values(stored, page, path).reshape(shape), axes, path)
        spacing = stated or _own_spacing(tiff, page)
        has_alpha = any(page.extrasamples) and axes.replace("S", "") == "YX"
        orientation = int(page.tags.valueof("Orientation", 1))

    channels, frames, depth = array.shape[:3]
    if depth > 1:
        affine, volume = np.diag([*spacing, 1.0]), array.transpose(0, 1, 4, 3, 2)
        volume = volume.reshape(channels * frames, *volume.shape[2:])
        scan = volume_scan(volume, affine, path, bare_header(spacing, volume.shape[1:]), oriented=False)
        return replace(scan, frames=frames)
    pixels = np.moveaxis(array[:, :, 0], 0, -1)
    return loop_scan(pixels, path) if frames > 1 else deep_picture(pixels[0], path, has_alpha, orientation, as_mask)


def save_tiff(path: Path, values: np.ndarray, image: Scan) -> None:
    """A mask of a stack or a loop, (*spatial) or (frames, *spatial), as ImageJ has them."""
    is_stack, has_frames = len(image.shape) == 3, values.ndim > len(image.shape)
    metadata: dict[str, Any] = {"axes": "T" * has_frames + "Z" * is_stack + "YX"}
    resolution = None
    if is_stack and image.unit == "mm":
        metadata |= {"spacing": image.spacing[2], "unit": "mm"}
        resolution = (1 / image.spacing[0], 1 / image.spacing[1])
    pages = values.swapaxes(-1, -3) if is_stack else values
    if pages.max() >= COLOUR:
        pages, metadata["axes"] = to_colours(pages).astype(np.uint8), metadata["axes"] + "S"
    elif pages.itemsize > 2:
        pages = pages.astype(np.float32)  # ImageJ has no integers of 32 bits
    tifffile.imwrite(
        path, pages, imagej=True, metadata=metadata, resolution=resolution, compression="zlib", maxworkers=1
    )


def _parts(tiff: tifffile.TiffFile, path: Path) -> list[Any]:
    """The one image of a file, without its thumbnails; or its slices, if they were saved one after another."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))[0]:
        raise EOFError  # tifffile would give the pages before a cut
    parts = [part for part in tiff.series if not part.keyframe.is_reduced] or tiff.series
    if any(part.is_multifile for part in parts):
        raise UserError(f"{path}: is one part of an image in several files. Save the image as one file.")
    are_slices = not tiff.is_ome and all(part.shape == parts[0].keyframe.shape for part in parts)
    if len(parts) > 1 and not are_slices:
        raise UserError(f"{path}: holds {len(parts)} separate images. Save each to a file of its own.")
    if tiff.is_ome and any(page is None for page in parts[0].pages):
        raise EOFError  # or the planes that it lacks would be zeros
    return parts


def _suits_pillow(page: Any) -> bool:
    """Pillow shows colours, palettes and transparency of up to 8 bits as a viewer does."""
    if page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE):
        return page.dtype.name in ("bool", "uint8") and page.samplesperpixel == 1 + any(page.extrasamples)
    return page.dtype.name in ("bool", "uint8")


def _values(stored: np.ndarray, page: Any, path: Path) -> np.ndarray:
    if stored.dtype.kind == "c":
        raise UserError(f"{path}: holds complex numbers. Save their magnitude.")
    if page.photometric == PHOTOMETRIC.SEPARATED:
        raise UserError(f"{path}: is CMYK, with several pages or more than 8 bits. Save it as RGB.")
    stored = stored.astype(np.uint8) if stored.dtype == bool else stored
    if page.photometric != PHOTOMETRIC.MINISWHITE:
        return stored
    if stored.dtype.kind == "f":
        return np.nanmax(stored) - stored
    return ~stored if stored.dtype.kind == "i" else (1 << page.bitspersample) - 1 - stored


def _arranged(stored: np.ndarray, axes: str, path: Path) -> np.ndarray:
    """(channels, times, slices, rows, columns). Pages that are not said to be anything else are slices."""
    unnamed = [axis for axis in axes if axis not in "CSTZYX"]
    if len(unnamed) + ("Z" in axes) > 1:
        raise UserError(
            f"{path}: does not say which of its {len(axes)} axes are slices and which are channels. "
            "Save it as an ImageJ hyperstack or as OME-TIFF."
        )
    axes = axes.replace(unnamed[0], "Z") if unnamed else axes
    sizes = dict.fromkeys("CSTZYX", 1) | dict(zip(axes, stored.shape, strict=True))
    ordered = stored.transpose([axes.index(axis) for axis in sizes if axis in axes])
    return ordered.reshape(-1, *(sizes[axis] for axis in "TZYX"))


def _stated_spacing(path: Path) -> tuple[float, ...] | None:
    """nnU-Net's sidecar, which lists the spacing of slices, rows and columns."""
    file = spacing_file(path)
    content = read_json(file) if file else None
    if not isinstance(content, dict) or "spacing" not in content:
        return None
    sizes = content["spacing"]
    if not isinstance(sizes, list) or not all(type(size) in (int, float) and 0 < size < math.inf for size in sizes):
        sizes = []
    if len(sizes) not in (2, 3):
        raise UserError(f'{file}: "spacing" must be three numbers above zero: between slices, rows and columns.')
    return tuple(map(float, sizes[::-1])) if len(sizes) == 3 else None


def _own_spacing(tiff: tifffile.TiffFile, page: Any) -> tuple[float, ...]:
    """Between columns, rows and slices, as OME or ImageJ states it: in millimetres if the unit is known."""
    sizes: list[float] = []
    if tiff.is_ome:
        pixels = ElementTree.fromstring(tiff.ome_metadata or "").findall(".//{*}Pixels")[0].attrib
        if stated := [axis for axis in "XYZ" if f"PhysicalSize{axis}" in pixels]:
            names = [f"PhysicalSize{axis if axis in stated else stated[0]}" for axis in "XYZ"]
            sizes = [float(pixels[name]) * MILLIMETRES.get(pixels.get(f"{name}Unit", "µm"), 1) for name in names]
    elif fields := tiff.imagej_metadata:
        across, down = (page.tags.valueof(f"{axis}Resolution", (1, 1)) for axis in "XY")
        steps = (across[1] / (across[0] or 1), down[1] / (down[0] or 1), abs(float(fields.get("spacing", 1))))
        units = (str(fields.get(f"{axis}unit", fields.get("unit"))) for axis in ("", "y", "z"))
        sizes = [
            step * MILLIMETRES.get(unit.replace("\\u00B5", "µ"), 1) for step, unit in zip(steps, units, strict=True)
        ]
    return tuple(sizes) if sizes and all(0 < size < math.inf for size in sizes) else (1.0, 1.0, 1.0)
