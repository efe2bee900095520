"""Files that may be images or labels, in a format that is not read."""

from collections.abc import Sequence
from pathlib import Path

from monai_convformer.data.layouts.entries import Entry, describe, pieces
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.layouts.walk import Tree

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_DATA = (
    *(".npy", ".npz", ".h5", ".hdf5", ".mat", ".pt", ".pkl", ".parquet", ".mnc", ".vtk", ".vti", ".stl", ".roi"),
    *(".svs", ".ndpi", ".czi", ".lif", ".nd2", ".mrc", ".jp2", ".heic", ".avif", ".psd", ".svg", ".geojson"),
    *(".mp4", ".avi", ".mov"),
)
_PART_OF_AN_IMAGE = (".img", ".raw", ".zraw", ".bval", ".bvec")


def passed_over(tree: Tree, unpaired: Sequence[Entry], findings: Findings) -> list[str]:
    """A sentence for each format of data, and for any other in which files are named as `unpaired` ones or as masks."""
    names = {pieces(entry.stem) for entry in unpaired}
    stems = describe([*(path.with_suffix("") for path in tree.others), *tree.scans], tree.root)

    def may_be_data(path: Path, entry: Entry) -> bool:
        if (suffix := path.suffix.lower()) in (*_DATA, *_ARCHIVES):
            return True
        is_sidecar = suffix == ".json" and not entry.is_mask
        return suffix not in _PART_OF_AN_IMAGE and not is_sidecar and (entry.is_mask or pieces(entry.stem) in names)

    found = [path for path, entry in zip(tree.others, stems, strict=False) if may_be_data(path, entry)]
    sentences = []
    for suffix, paths in grouped(found, lambda path: path.suffix.lower()).items():
        files = findings.show(paths[0]) + f" and {len(paths) - 1} more" * (len(paths) > 1)
        cure = "Unpack archives first." if suffix in _ARCHIVES else "Save images and masks as NIfTI, NRRD, TIFF or PNG."
        kind = (
            "JSON other than LabelMe's and COCO's" if suffix == ".json" else f"the format {suffix or 'without suffix'}"
        )
        sentences.append(f"{files}: passed over, as {kind} is not read. {cure}")
    return sentences
