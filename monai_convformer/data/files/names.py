"""Telling kinds of file apart."""

import re
from collections.abc import Iterator
from pathlib import Path

NIFTI = (".nii.gz", ".nii")
NRRD = (".seg.nrrd", ".nrrd", ".nhdr")
META = (".mha", ".mhd")
PAIR_HEADER = (".hdr", ".hdr.gz")
PAIR_DATA = (".img", ".img.gz")
MGH = (".mgz", ".mgh")
TIFF = (".tif", ".tiff")
PICTURE = (".png", ".jpg", ".jpeg", *TIFF, ".bmp", ".gif", ".webp", ".ppm", ".pgm", ".pbm", ".pnm")
DICOM = (".dcm", ".dicom", ".ima")
_STORAGE_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.([\d.]+)")
# By the end of the class's UID. The others are doses, plans, registrations, reports, presentation states and documents.
_OBJECTS = {"RTSTRUCT": rb"481\.3", "SEG": rb"66\.[47]", "OTHER": rb"(481\.(?!1$|2[34]$)|66|88\.|11\.|104\.).*"}
SUFFIXES = NIFTI + NRRD + META + PAIR_HEADER + PAIR_DATA + MGH + PICTURE + DICOM


def split_suffix(name: str) -> tuple[str, str]:
    """`"a.v2.NII.GZ"` gives `("a.v2", ".NII.GZ")`. Only an image's suffix is split off, as names hold dots too."""
    for suffix in SUFFIXES:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], name[-len(suffix) :]
    return name, ""


def suffix_of(path: str | Path) -> str:
    return split_suffix(Path(path).name)[1].lower()


def is_image_file(path: str | Path) -> bool:
    """Whether the name has a supported suffix. The file is not opened. Of a pair, only the .hdr counts."""
    return suffix_of(path) not in ("", *PAIR_DATA)


def pair_of(path: Path) -> tuple[Path | None, Path | None]:
    """The .hdr and the .img file of either's name."""
    stem, own = split_suffix(path.name)

    def find(suffixes: tuple[str, ...]) -> Path | None:
        spellings = [own] if own.lower() in suffixes else [*suffixes, *map(str.upper, suffixes)]
        return next(filter(Path.is_file, (path.with_name(stem + suffix) for suffix in spellings)), None)

    return find(PAIR_HEADER), find(PAIR_DATA)


def spacing_file(tiff: Path) -> Path | None:
    """The JSON file beside a TIFF stack. nnU-Net's has the case's name, without the channel's number."""
    stem = split_suffix(tiff.name)[0]
    names = (f"{stem}.json", re.sub(r"_\d{4}$", "", stem) + ".json")
    return next(filter(Path.is_file, map(tiff.with_name, names)), None)


def is_dicom_file(path: str | Path) -> bool:
    """Whether this is a DICOM file: by its suffix or, as scanners often give it none, by its signature."""
    path = Path(path)
    if is_image_file(path):
        return suffix_of(path) in DICOM
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def dicom_object(path: Path) -> str | None:
    """RTSTRUCT, SEG or OTHER for a DICOM file that is no image, by a look that is quick enough for every slice."""
    try:
        with path.open("rb") as file:
            found = _STORAGE_CLASS.search(file.read(1024)) if suffix_of(path) in ("", *DICOM) else None
    except OSError:
        return None
    return next((kind for kind, ending in _OBJECTS.items() if found and re.fullmatch(ending, found[1])), None)


def dicom_files(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and is_dicom_file(path))
