import struct
import subprocess
import sys
import zlib

import imagecodecs
import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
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
        *[(name, RGB, None) for name in ("a.png", "a.TIF", "a.bmp", "a.gif", "a.ppm")],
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


def test_webp(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.webp", lossless=True)
    assert np.array_equal(np.moveaxis(read_scan(tmp_path / "a.webp").array, 0, -1), RGB)


@pytest.mark.parametrize("levels", [(0, 255), (0, 128, 255), (0, 2)])
def test_a_gif_mask_has_its_levels_whatever_its_palettes_order(tmp_path, levels):
    values = np.array(levels, np.uint8)[GREY % len(levels)]
    scan = read_scan(save(tmp_path / "a.png", RGB))
    assert np.array_equal(read_labels(save(tmp_path / "mask.gif", values), scan).values, values)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_a_png_keeps_16_bits_in_every_channel(tmp_path, channels, has_alpha):
    deep = RGB[..., :channels].astype(np.uint16) + 100
    alpha = np.where(GREY > 50, 65535, 0).astype(np.uint16)[..., None]
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.dstack([deep, alpha]) if has_alpha else deep))
    shown = deep * (alpha > 0) if has_alpha else deep
    assert np.array_equal(np.moveaxis(read_scan(tmp_path / "a.png").array, 0, -1), shown)


def test_a_mask_in_deep_colour_has_the_values_of_its_8_bit_twin(tmp_path):
    paint = np.array([(0, 0, 0), (255, 0, 0), (255, 255, 255)], np.uint8)[GREY % 3]
    (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(paint * np.uint16(257)))
    scan = read_scan(save(tmp_path / "a.png", paint))
    assert np.array_equal(read_labels(tmp_path / "deep.png", scan).values, read_labels(scan.source, scan).values)


@given(
    values=arrays(np.uint16, st.tuples(st.integers(1, 5), st.integers(1, 5), st.sampled_from([1, 3]))),
    top=st.sampled_from([2, 255, 4095, 65535]),
    is_text=st.booleans(),
    gap=st.sampled_from([" ", "\n", "\r\n", "\n# 12 34\n"]),
)
def test_pgm_and_ppm_give_their_stored_values_or_are_refused_if_cut(tmp_path, values, top, is_text, gap):
    values, (rows, columns, channels), path = values.clip(0, top), values.shape, tmp_path / "a.pnm"
    header = gap.join(map(str, [f"P{(2 if is_text else 5) + (channels == 3)}", columns, rows, top])).encode() + b"\n"
    data = (
        " ".join(map(str, values.ravel())).encode()
        if is_text
        else values.astype(">u2" if top > 255 else "u1").tobytes()
    )
    path.write_bytes(header + data)
    assert (np.moveaxis(read_scan(path).array, 0, -1) == values).all()
    path.write_bytes(header + (data.rpartition(b" ")[0] if is_text else data[:-1]))
    with pytest.raises(UserError, match="incomplete"):
        read_scan(path)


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
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "empty").mkdir()
    causes = {
        "notes.txt": "not a supported",
        "gone": "no such",
        "empty": "without DICOM",
    }
    for name in ("a.png", "a.jpg", "a.bmp", "a.tif", "a.gif", "a.webp", "a.ppm"):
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
