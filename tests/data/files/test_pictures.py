import struct
import subprocess
import sys
import zlib

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from monai_convformer.data.files import is_dicom_file, is_image_file, read_labels, read_scan, split_suffix, write_mask
from monai_convformer.utils.errors import UserError

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]
# What a camera stores for each EXIF orientation, given what is to be displayed.
STORE = {
    2: np.fliplr,
    3: lambda pixels: pixels[::-1, ::-1],
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda pixels: pixels[::-1, ::-1].T,
    8: lambda pixels: np.rot90(pixels, -1),
}


def save(path, pixels, mode=None, orientation=1):
    exif = Image.Exif()
    exif[274] = orientation
    picture = Image.fromarray(pixels)
    (picture.convert(mode) if mode else picture).save(path, exif=exif)
    return path


@pytest.mark.parametrize(
    ("name", "pixels", "mode"),
    [
        *[(name, RGB, None) for name in ("a.png", "a.TIF", "a.bmp")],
        *[("a.png", GREY, mode) for mode in ("L", "LA", "RGB", "RGBA", "P")],
        ("a.png", RGB, "RGBA"),
        ("a.tiff", RGB, "CMYK"),
        *[(name, GREY.astype(np.uint16) * 257, None) for name in ("a.png", "a.tif")],
        ("a.tif", GREY.astype(">u2") * np.array(3, ">u2"), None),
        ("a.tif", GREY / np.float32(7), None),
    ],
)
def test_colour_modes_and_bit_depths(tmp_path, name, pixels, mode):
    scan = read_scan(save(tmp_path / name, pixels, mode))
    assert np.array_equal(np.moveaxis(scan.array, 0, -1), np.atleast_3d(pixels))
    assert (scan.array.dtype, scan.unit, scan.spacing) == (pixels.dtype.name, "pixel", (1, 1))


def test_one_coloured_pixel_keeps_three_channels(tmp_path):
    pixels = np.dstack([GREY] * 3)
    pixels[3, 3] = 255, 0, 0
    assert len(read_scan(save(tmp_path / "a.png", pixels)).array) == 3


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", STORE)
def test_exif_orientation_is_obeyed_and_masks_follow_or_are_refused(tmp_path, name, orientation):
    store, mask = STORE[orientation], (GREY > 128).astype(np.uint8)
    scan = read_scan(save(tmp_path / name, store(GREY), orientation=orientation))
    assert np.array_equal(scan.array[0], GREY)
    tagged = save(tmp_path / "tagged.png", store(mask), orientation=orientation)
    assert np.array_equal(read_labels(tagged, scan).values, mask)
    for drawn in (mask, store(mask)):
        path = save(tmp_path / "mask.png", drawn)
        if orientation >= 5:
            assert np.array_equal(read_labels(path, scan).values, mask)
        else:
            with pytest.raises(UserError, match=r"mask\.png: .*EXIF"):
                read_labels(path, scan)


def test_a_square_photographs_quarter_turn_is_ambiguous(tmp_path):
    scan = read_scan(save(tmp_path / "a.jpg", GREY[:, :6], orientation=6))
    with pytest.raises(UserError, match="EXIF"):
        read_labels(save(tmp_path / "mask.png", GREY[:, :6] > 128), scan)


@pytest.mark.parametrize("levels", [(0, 1), (0, 128, 255), (0, 205, 850), (0, 255, 0x1FF0000, 0x10000FF)])
def test_a_written_mask_reads_back(tmp_path, levels):
    scan = read_scan(save(tmp_path / "a.png", RGB))
    values = np.array(levels)[GREY % len(levels)]
    write_mask(tmp_path / "mask.png", values, scan)
    assert np.array_equal(read_labels(tmp_path / "mask.png", scan).values, values)


@pytest.mark.parametrize("side", [13_000, 50_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    data = bytearray(save(tmp_path / "a.png", GREY).read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(UserError, match=r"a\.png: too large.*150,000,000"):
        read_scan(tmp_path / "a.png")


def test_what_cannot_be_read_is_named_with_its_cause(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "stack.tif", save_all=True, append_images=[Image.fromarray(GREY)])
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "empty").mkdir()
    causes = {
        "stack.tif": "several frames",
        "notes.txt": "not a supported",
        "gone": "no such",
        "empty": "without DICOM",
    }
    for name in ("a.png", "a.jpg", "a.bmp", "a.tif"):
        data = save(tmp_path / name, np.tile(RGB, (9, 9, 1))).read_bytes()
        (tmp_path / name).write_bytes(data[: len(data) // 2])
        causes[name] = "incomplete"
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}: .*{cause}"):
            read_scan(tmp_path / name)


@pytest.mark.parametrize(
    ("stem", "suffix"), [("Zoë 1.5 mm.v2", ".NII.GZ"), ("a", ".seg.nrrd"), ("a.b", ".JPG"), ("CT.1.2.840", "")]
)
def test_names(stem, suffix):
    assert split_suffix(stem + suffix) == (stem, suffix)
    assert is_image_file(stem + suffix) == bool(suffix) and not is_dicom_file(stem + suffix)


def test_nifti_and_pictures_need_neither_itk_nor_pydicom(tmp_path):
    save(tmp_path / "a.png", RGB)
    nib.save(nib.Nifti1Image(RGB, np.eye(4)), tmp_path / "a.nii")
    (tmp_path / "a.nrrd").touch()
    script = """
import sys
sys.modules.update(itk=None, pydicom=None)
from monai_convformer.data.files import is_dicom_series, read_scan
print(read_scan("a.png").shape, read_scan("a.nii").shape, is_dicom_series("."))
read_scan("a.nrrd")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout == "(6, 8) (6, 8, 3) False\n" and "a.nrrd: this format needs the itk package" in result.stderr
