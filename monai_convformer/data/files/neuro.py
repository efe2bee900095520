"""The formats of neuroimaging before NIfTI's single file: pairs of .hdr and .img, and FreeSurfer's MGH."""

from dataclasses import replace
from pathlib import Path

from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader

from monai_convformer.data.files.guards import MAX_VOXELS, check_size
from monai_convformer.data.files.names import pair_of
from monai_convformer.data.files.nifti import geometry_header, nifti_scan, read_header, read_voxels, unzipped
from monai_convformer.data.files.scan import Scan
from monai_convformer.utils.errors import UserError


def read_pair(path: Path) -> Scan:
    """NIfTI or Analyze 7.5, by either of its two files."""
    header_file, data_file = pair_of(path)
    if not (header_file and data_file):
        raise UserError(f"{path}: needs the {'.img' if header_file else '.hdr'} file of the same name beside it.")
    with unzipped(header_file) as file:
        header = read_header(file)
    scan = nifti_scan(header, lambda: read_voxels(data_file, header, header.get_data_offset()), path)
    return replace(scan, unit="mm")  # Analyze never has an orientation to vouch for a spacing of 1


def read_mgh(path: Path) -> Scan:
    with unzipped(path) as file:
        stated = MGHHeader(file.read(DATA_OFFSET))
    shape = tuple(map(int, stated.get_data_shape()))
    check_size(shape, MAX_VOXELS, path)
    header = geometry_header(stated.get_affine(), shape)
    return nifti_scan(header, lambda: read_voxels(path, stated, DATA_OFFSET), path)
