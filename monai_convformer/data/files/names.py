"""Telling kinds of file apart."""

from collections.abc import Iterator
from pathlib import Path

NIFTI = (".nii.gz", ".nii")
NRRD = (".seg.nrrd", ".nrrd", ".nhdr")
META = (".mha", ".mhd")
PICTURE = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
DICOM = (".dcm", ".dicom", ".ima")
SUFFIXES = NIFTI + NRRD + META + PICTURE + DICOM


def split_suffix(name: str) -> tuple[str, str]:
    """`"a.v2.NII.GZ"` gives `("a.v2", ".NII.GZ")`. Only an image's suffix is split off, as names hold dots too."""
    for suffix in SUFFIXES:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], name[-len(suffix) :]
    return name, ""


def suffix_of(path: str | Path) -> str:
    return split_suffix(Path(path).name)[1].lower()


def is_image_file(path: str | Path) -> bool:
    """Whether the name has a supported suffix. The file is not opened."""
    return bool(suffix_of(path))


def is_dicom_file(path: str | Path) -> bool:
    """Whether this is a DICOM file: by its suffix or, as scanners often give it none, by its signature."""
    path = Path(path)
    if suffix := suffix_of(path):
        return suffix in DICOM
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def dicom_files(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and is_dicom_file(path))
