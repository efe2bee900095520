"""The image objects of other libraries give the scan of their file."""

import nibabel as nib
import numpy as np
import pytest
from monai.transforms import LoadImage, Spacing
from PIL import Image
from scipy.spatial.transform import Rotation

from monai_convformer.data.files import read_scan
from monai_convformer.data.files.arrays import array_scan, as_given
from monai_convformer.utils.errors import UserError
from tests.data.files.test_dicom import GREY, ultrasound
from tests.data.files.test_pictures import RGB, save
from tests.data.files.test_volumes import VOXELS, nifti, pixdim


def scan_of(image, dims, **geometry):
    return array_scan(image, dims, 3 if dims == 2 else 1, True, **geometry)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("pixels", [RGB, RGB[:, :6], RGB[:, :6, 0]], ids=["wide", "square", "grey"])
@pytest.mark.parametrize("options", [{}, {"ensure_channel_first": True}, {"reverse_indexing": False}])
def test_a_loaded_picture_is_seen_as_its_file_and_its_mask_lies_on_the_tensor(tmp_path, orientation, pixels, options):
    path = save(tmp_path / "a.png", pixels, orientation=orientation)
    tensor = LoadImage(reader="PILReader", **options)(path)
    scan = scan_of(tensor, 2)
    assert np.array_equal(scan.array, read_scan(path).array)
    first = tensor[0] if "ensure_channel_first" in options else np.atleast_3d(tensor)[..., 0]
    assert np.array_equal(as_given(scan.array[0], scan), first)


def test_a_loaded_picture_may_be_rescaled_transparent_or_gone(tmp_path):
    path = save(tmp_path / "a.png", RGB, "RGBA")
    tensor = LoadImage()(path) / 255
    np.testing.assert_allclose(255 * scan_of(tensor, 2).array, np.moveaxis(RGB, -1, 0), atol=1e-3)
    path.unlink()
    np.testing.assert_allclose(255 * scan_of(tensor, 2).array, np.moveaxis(RGB, -1, 0), atol=1e-3)
    with pytest.raises(UserError, match="not its colours"):
        scan_of(LoadImage()(save(path, RGB, "P")), 2)


def test_a_loaded_dicom_picture_and_a_pillow_image(tmp_path):
    path = ultrasound(tmp_path / "a.dcm")
    assert np.array_equal(scan_of(LoadImage(reader="ITKReader")(path), 2).array[0], GREY)
    path = save(tmp_path / "a.png", RGB, "P", orientation=6)
    assert np.array_equal(scan_of(Image.open(path), 2).array, read_scan(path).array)


@pytest.mark.parametrize("load", [nib.load, LoadImage(), LoadImage(ensure_channel_first=True)])
@pytest.mark.parametrize(
    "fields",
    [
        {"scl_slope": 2, "scl_inter": -5},
        {"sform": np.diag([-1.0, -1, 1, 1]), "pixdim": pixdim(1.5, 1.5, 10)},
        {"sform": None, "pixdim": pixdim(1.5, 2, 3)},
        {"sform": np.diag([1e-3, 2e-3, 3e-3, 1]), "xyzt_units": 1},
        {"voxels": VOXELS[..., 0]},
        {"voxels": np.stack([VOXELS, -VOXELS], axis=-1)},
    ],
    ids=["scaled", "spacing only in pixdim", "no orientation", "metres", "2D", "channels"],
)
def test_a_loaded_nifti_is_read_as_its_file(tmp_path, load, fields):
    expected = read_scan(path := nifti(tmp_path / "a.nii", **fields))
    scan = scan_of(load(path), len(expected.shape))
    assert np.array_equal(scan.array, expected.array) and scan.oriented == expected.oriented
    np.testing.assert_allclose(scan.affine, expected.affine, atol=1e-5)


def test_a_changed_grid_is_taken_from_the_object(tmp_path):
    tensor = Spacing((3, 2, 3))(LoadImage(ensure_channel_first=True)(nifti(tmp_path / "a.nii")))
    assert scan_of(tensor, 3).spacing == (3, 2, 3)
    assert scan_of(nib.MGHImage(VOXELS, np.diag([2, 3, 4, 1])), 3).spacing == (2, 3, 4)
    with pytest.raises(UserError, match="its own geometry"):
        scan_of(nib.load(tmp_path / "a.nii"), 3, affine=np.eye(4))


@pytest.mark.parametrize(("library", "reader"), [("SimpleITK", "ReadImage"), ("itk", "imread")])
def test_an_itk_image_has_the_axes_of_its_array(tmp_path, library, reader):
    affine = nib.affines.from_matvec(Rotation.from_rotvec([1, 2, 0.5]).as_matrix() * [1, 2, 3], [7, 8, 9])
    path = nifti(tmp_path / "a.nii", sform=affine, qform=affine)
    scan = scan_of(getattr(pytest.importorskip(library), reader)(str(path)), 3)
    assert np.array_equal(scan.array[0], VOXELS.T)
    np.testing.assert_allclose(scan.affine, affine[:, [2, 1, 0, 3]], atol=1e-4)
