from pathlib import Path

import numpy as np
import pytest

from monai_convformer.data.files import Scan, conform, is_hounsfield
from monai_convformer.utils.errors import UserError

CT_MODEL = {"spatial_dims": 3, "channels": 1, "hounsfield": True, "oriented": True}


def tissues(shares, noise=10):
    """A (1, 30, 30, 30) volume with the given share of each intensity."""
    random = np.random.default_rng(0)
    return random.normal(random.choice(list(shares), (1, 30, 30, 30), p=list(shares.values())), noise)


def scan_of(array, oriented=True):
    return Scan(array, np.eye(4), oriented, "mm", Path("scan.nii"))


CHEST = tissues({-1000: 0.5, -100: 0.15, 40: 0.3, 700: 0.05})
OUTSIDE = np.arange(30) < 6
MRI = np.abs(tissues({0: 0.4, 300: 0.4, 700: 0.2}))


@pytest.mark.parametrize(
    "array",
    [
        CHEST,
        np.where(OUTSIDE, -3024, CHEST),
        CHEST.clip(-160, 240),
        CHEST.clip(-17, 201),
        tissues({-80: 0.02, 100: 0.38, 450: 0.59, 3000: 0.01}),
    ],
    ids=["chest", "padded", "soft-tissue window", "liver window", "heart with a pacemaker lead"],
)
def test_ct_is_recognised(array):
    scan = scan_of(array)
    assert is_hounsfield(scan) and conform(scan, **CT_MODEL) is scan


@pytest.mark.parametrize(
    "array",
    [
        MRI,
        MRI - 15,
        (CHEST - CHEST.mean()) / CHEST.std(),
        (CHEST - CHEST.min()) / np.ptp(CHEST),
        (CHEST + 1024).clip(0),
        np.where(OUTSIDE, -2000, CHEST + 1000),
        0 * CHEST,
    ],
    ids=["MRI", "MRI with ringing", "z-scores", "0 to 1", "no intercept", "no intercept, padded", "blank"],
)
def test_other_intensities_are_refused(array):
    assert not is_hounsfield(scan_of(array))
    with pytest.raises(UserError, match=r"scan\.nii: .*Hounsfield"):
        conform(scan_of(array), **CT_MODEL)


def test_a_crop_with_hardly_any_fat_is_served():
    scan = scan_of(tissues({-90: 0.001, 100: 0.4, 450: 0.599}))
    assert conform(scan, **CT_MODEL) is scan


@pytest.mark.parametrize(
    ("scan", "model", "cause"),
    [
        (scan_of(CHEST[..., 0]), {}, "is a 2D image"),
        (scan_of(CHEST), {"spatial_dims": 2}, "is a 3D volume"),
        (scan_of(CHEST.repeat(3, axis=0)), {}, "has 3 channel.*4D"),
        (scan_of(CHEST), {"channels": 3}, "has 1 channel.*every channel"),
        (scan_of(CHEST, oriented=False), {}, "no orientation"),
    ],
)
def test_what_a_model_cannot_serve_is_refused(scan, model, cause):
    with pytest.raises(UserError, match=rf"scan\.nii: .*{cause}"):
        conform(scan, **CT_MODEL | model)


def test_a_model_that_never_saw_an_orientation_needs_none():
    scan = scan_of(MRI, oriented=False)
    assert conform(scan, spatial_dims=3, channels=1, hounsfield=False, oriented=False) is scan


def test_pictures_are_converted_between_grey_and_rgb():
    model = {"spatial_dims": 2, "hounsfield": False, "oriented": False}
    primaries = scan_of(255 * np.eye(3, dtype=np.uint8)[:, None], oriented=False)
    grey = conform(primaries, channels=1, **model)
    assert grey.array.dtype == np.uint8 and grey.array.tolist() == [[[76, 150, 29]]]
    assert conform(grey, channels=3, **model).array.tolist() == [[[76, 150, 29]]] * 3
