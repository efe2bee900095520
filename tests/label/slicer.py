"""What 3D Slicer's plugin does with files: it reads them with ITK, and saves a label on the image's grid."""

import nibabel as nib
import nrrd
import numpy as np

from monai_convformer.data.files.itk_io import read_with_itk

READERS = {"gz": "Nifti", "nii": "Nifti", "nrrd": "Nrrd", "jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "tif": "TIFF"}


def load(path):
    """The first channel as (i, j, k), and the voxel-to-RAS affine."""
    array, affine = read_with_itk(path, f"{READERS[path.suffix[1:].lower()]}ImageIO")
    return array[0], affine


def save(path, values, affine, **fields):
    values = values.astype(np.int16)
    if path.suffix == ".nrrd":
        *directions, origin = (np.diag([-1, -1, 1, 1]) @ affine)[:3].T
        place = {"space": "left-posterior-superior", "space directions": directions, "space origin": origin}
        nrrd.write(str(path), values, place | fields)
    else:
        volume = nib.Nifti1Image(values, affine)
        volume.set_qform(affine, 1)
        nib.save(volume, path)
    return path


def export(segments):
    """The label map and `label_info` of masks by name. A segment named background is counted in `idx` alone."""
    values, info = np.zeros_like(next(iter(segments.values())), np.int16), []
    for place, (name, mask) in enumerate(segments.items(), 1):
        if name != "background":
            info.append({"name": name, "idx": place})
            values[mask] = len(info)
    return values, info
