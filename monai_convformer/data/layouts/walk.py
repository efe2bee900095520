"""Every image file and DICOM series under a folder."""

from collections.abc import Iterator
from pathlib import Path

from monai_convformer.data.files import is_dicom_file, is_dicom_series, is_image_file, split_suffix
from monai_convformer.utils.errors import UserError

JUNK = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "dicomdir"}


def stem_of(path: Path) -> str:
    """The name without its image suffix. A series' folder keeps all of it: it may be a UID, full of dots."""
    return path.name if path.is_dir() else split_suffix(path.name)[0]


def walk(folder: Path, exclude: Path | None = None) -> list[Path]:
    """The scans under `folder` in a fixed order, following links. A broken link is listed, for its reader to name."""
    return list(_walk(folder, frozenset([exclude.resolve()] if exclude else [])))


def _walk(folder: Path, closed: frozenset[Path]) -> Iterator[Path]:
    closed |= {folder.resolve()}  # a link back to a folder above would never end
    try:
        children = sorted((path for path in folder.iterdir() if not _is_junk(path.name)), key=lambda path: path.name)
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    series = is_dicom_series(folder)
    if series:
        yield folder
    for path in children:
        if path.is_dir():
            if path.resolve() not in closed:
                yield from _walk(path, closed)
        elif series:
            if is_image_file(path) and not is_dicom_file(path):
                yield path
        elif is_image_file(path) or is_dicom_file(path):
            yield path


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in JUNK or "_superpixels." in name.lower()
