"""Knowing a scan by what its files hold."""

from pathlib import Path

from monai_convformer.data.files.guards import reading
from monai_convformer.data.files.names import META, NRRD, PAIR_DATA, PAIR_HEADER, TIFF, pair_of, spacing_file, suffix_of
from monai_convformer.data.files.sources import Annotation, Sources, as_sources
from monai_convformer.data.files.text_headers import text_header
from monai_convformer.utils.storage import digest, files_digest


def content_digest(sources: Sources) -> str:
    """A digest of the files and of the data that they point to: two scans' .mhd or .nhdr headers can be identical."""
    items = as_sources(sources)
    files = files_digest(file for item in items for file in _files_of(Path(item)))
    said = [(n, item.structure, item.names, item.item) for n, item in enumerate(items) if isinstance(item, Annotation)]
    return digest(files, ascii(said)) if said else files


def _files_of(path: Path) -> list[Path]:
    if suffix_of(path) in PAIR_HEADER + PAIR_DATA and all(pair := pair_of(path)):
        return [*filter(None, pair)]
    if suffix_of(path) in TIFF and (sidecar := spacing_file(path)) and b'"spacing"' in _bytes_of(sidecar):
        return [path, sidecar]  # other JSON files, such as LabelMe's, are not part of the image
    return [path, *_detached_data(path)]


def _bytes_of(file: Path) -> bytes:
    with reading(file):
        return file.read_bytes()


def _detached_data(path: Path) -> list[Path]:
    if suffix_of(path) not in NRRD + META or not path.is_file():
        return []
    with reading(path):
        fields, _ = text_header(path)
        name = fields.get("elementdatafile") or fields.get("data file") or fields.get("datafile") or "LOCAL"
        if name.upper() == "LOCAL":
            return []
        return [path.parent / name if (path.parent / name).is_file() else path.parent]  # a list or a pattern of files
