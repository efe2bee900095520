"""Every image file, DICOM series and other file under a folder."""

from dataclasses import dataclass, field
from pathlib import Path

from monai_convformer.data.files import is_dicom_file, is_dicom_series, is_image_file, split_suffix
from monai_convformer.data.files.names import dicom_object
from monai_convformer.utils.errors import UserError

JUNK = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "dicomdir"}


def stem_of(path: Path) -> str:
    """The name without its image suffix. A series' folder keeps all of it: it may be a UID, full of dots."""
    return path.name if path.is_dir() else split_suffix(path.name)[0]


@dataclass(frozen=True)
class Tree:
    """What lies under `root`, in a fixed order."""

    root: Path
    scans: list[Path] = field(default_factory=list)  # image files and DICOM series, masks among them
    objects: list[Path] = field(default_factory=list)  # DICOM files that are not images
    others: list[Path] = field(default_factory=list)


def walk(folder: Path, exclude: Path | None = None) -> list[Path]:
    return list_tree(folder, exclude).scans


def list_tree(folder: Path, exclude: Path | None = None) -> Tree:
    """Links are followed. A broken one is listed, for its reader to name."""
    _walk(folder, frozenset([exclude.resolve()] if exclude else []), tree := Tree(folder))
    return tree


def _walk(folder: Path, closed: frozenset[Path], tree: Tree) -> None:
    closed |= {folder.resolve()}  # a link back to a folder above would never end
    try:
        children = sorted((path for path in folder.iterdir() if not _is_junk(path.name)), key=lambda path: path.name)
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    series = is_dicom_series(folder)
    if series:
        tree.scans.append(folder)
    for path in children:
        if path.is_dir():
            if path.resolve() not in closed:
                _walk(path, closed, tree)
        elif not is_dicom_file(path):
            (tree.scans if is_image_file(path) else tree.others).append(path)
        elif dicom_object(path):
            tree.objects.append(path)
        elif not series:
            tree.scans.append(path)


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in JUNK or "_superpixels." in name.lower()
