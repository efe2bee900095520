"""Cine volumes and loops of pictures: their frames, and one mask for them all."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monai_convformer.data.files import conform, mask_suffix, read_labels, read_scan, split_frames, write_mask
from monai_convformer.utils.errors import UserError
from tests.data.files.test_dicom import HOUNSFIELD, STORED, ct_slice, ultrasound
from tests.data.files.test_volumes import AFFINE, VOXELS, nifti

LOOP = np.random.default_rng(0).integers(0, 256, (3, 8, 10, 3), dtype=np.uint8)


def test_a_4d_nifti_gives_volumes_and_gets_a_4d_mask(tmp_path):
    cine = np.stack([VOXELS, 2 * VOXELS, 3 * VOXELS], axis=-1)
    scan = read_scan(nifti(tmp_path / "a.nii", cine, pixdim=[1, 1.5, 2, 3, 0.04, 1, 1, 1]))
    frames = split_frames(scan)
    assert [frame.shape for frame in frames] == [VOXELS.shape] * 3 and split_frames(frames[0])[0] is frames[0]
    write_mask(path := tmp_path / f"mask{mask_suffix(scan)}", np.stack([frame.array[0] for frame in frames]), scan)
    mask = nib.load(path)
    assert np.array_equal(mask.dataobj, cine) and np.allclose(mask.affine, AFFINE)
    assert mask.header.get_zooms() == pytest.approx((1.5, 2, 3, 0.04))
    assert split_frames(scan, channels=3)[0] is scan


def test_each_channels_file_gives_its_frame(tmp_path):
    cine = np.stack([VOXELS, 2 * VOXELS, 3 * VOXELS], axis=-1)
    scan = read_scan([nifti(tmp_path / "a.nii", cine), nifti(tmp_path / "b.nii", -cine)])
    assert np.array_equal(split_frames(scan, channels=2)[1].array, [2 * VOXELS, -2 * VOXELS])


@given(order=st.permutations(range(6)), clock=st.sampled_from(["TriggerTime", "TemporalPositionIdentifier"]))
def test_a_cine_series_is_ordered_by_place_and_time(tmp_path, order, clock):
    for name, (time, index) in enumerate(divmod(number, 3) for number in order):
        ct_slice(tmp_path / f"{name}.dcm", index, RescaleIntercept=-1024 + time, **{clock: 9 + time})
    first, second = split_frames(read_scan(tmp_path))
    assert np.array_equal(first.array[0], HOUNSFIELD[..., :3]) and np.array_equal(second.array, first.array + 1)
    (tmp_path / "0.dcm").unlink()
    with pytest.raises(UserError, match="repeated"):
        read_scan(tmp_path)


def test_one_plane_over_time_gives_slices(tmp_path):
    for index in range(3):
        ct_slice(tmp_path / f"ct/{index}.dcm", index, ImagePositionPatient=[0, 0, 0], TriggerTime=30 * index)
    scan = read_scan(tmp_path / "ct")
    write_mask(tmp_path / "mask.nii.gz", np.stack([frame.array[0] for frame in split_frames(scan)]), scan)
    assert np.array_equal(nib.load(tmp_path / "mask.nii.gz").dataobj, HOUNSFIELD[:, :, None, :3])


@pytest.mark.parametrize("pixels", [LOOP, LOOP[..., 0], STORED[:3]])
def test_an_ultrasound_loop_gives_pictures_and_gets_a_tiff_of_masks(tmp_path, pixels):
    scan = read_scan(ultrasound(tmp_path / "a.dcm", pixels, NumberOfFrames=3, PixelSpacing=[0.2, 0.3]))
    frames = split_frames(scan, channels=3)
    for frame, expected in zip(frames, pixels, strict=True):
        assert frame.is_picture and frame.spacing == (0.2, 0.3)
        assert np.array_equal(np.moveaxis(frame.array, 0, -1), np.atleast_3d(expected))
    masks = np.stack([frame.array[0] % 2 for frame in frames])
    write_mask(path := tmp_path / f"mask{mask_suffix(scan)}", masks, scan)
    assert path.suffix == ".tif" and np.array_equal([mask.array[0] for mask in split_frames(read_scan(path))], masks)
    with pytest.raises(UserError, match=r"a\.dcm: is a loop of 3 frames"):
        conform(scan, spatial_dims=2, channels=3, hounsfield=False, oriented=False)
    with pytest.raises(UserError, match=r"mask\.tif: has 3 frame"):
        read_labels(path, frames[0])


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_an_animation_is_a_loop(tmp_path, name):
    first, *others = map(Image.fromarray, LOOP[..., 0])
    first.save(tmp_path / name, save_all=True, append_images=others, lossless=True)
    assert np.array_equal([frame.array[0] for frame in split_frames(read_scan(tmp_path / name))], LOOP[..., 0])
