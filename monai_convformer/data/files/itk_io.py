"""The one door to ITK, which takes seconds to load."""

import threading
from pathlib import Path

import itk
import numpy as np

from monai_convformer.data.files.guards import MAX_VOXELS, check_size
from monai_convformer.data.files.scan import LPS_TO_RAS

_LOADING = threading.Lock()  # ITK loads a module when a name is first used, and another thread can see half of it
_PIXEL_TYPES = {"unsigned_char": "UC", "char": "SS", "short": "SS", "unsigned_short": "US"}


def read_with_itk(path: Path, io_name: str) -> tuple[np.ndarray, np.ndarray]:
    """The file's (channels, i, j, k) array and its voxel-to-RAS affine, read by the named `ImageIO`."""
    with _LOADING:
        io, readers, images, buffers = getattr(itk, io_name).New(), itk.ImageFileReader, itk.VectorImage, itk.PyBuffer
    io.SetFileName(str(path))
    io.ReadImageInformation()
    shape = tuple(io.GetDimensions(axis) for axis in range(io.GetNumberOfDimensions()))
    check_size((*shape, io.GetNumberOfComponents()), MAX_VOXELS, path)

    pixel_type = getattr(itk, _PIXEL_TYPES.get(io.GetComponentTypeAsString(io.GetComponentType()), "F"))
    image_type = images[pixel_type, len(shape)]
    reader = readers[image_type].New()
    reader.SetImageIO(io)
    reader.SetFileName(str(path))
    reader.Update()
    image = reader.GetOutput()
    array = buffers[image_type].GetArrayFromImage(image).reshape(-1, *(*shape, 1)[2::-1], io.GetNumberOfComponents())

    dims = min(len(shape), 3)
    affine = np.eye(4)
    for axis in range(dims):
        affine[:dims, axis] = np.multiply(io.GetDirection(axis)[:dims], io.GetSpacing(axis))
        affine[axis, 3] = io.GetOrigin(axis)
    channels = array.transpose(0, 4, 3, 2, 1)  # from ITK's (time, k, j, i, component)
    return channels.reshape(-1, *channels.shape[2:]), LPS_TO_RAS @ affine
