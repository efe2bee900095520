import json

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monai_convformer.data.files import content_digest, mask_suffix, read_labels, read_scan, write_mask
from monai_convformer.utils.errors import UserError

STACK = np.random.default_rng(0).integers(0, 3000, (5, 6, 8), dtype=np.uint16)  # slices, rows, columns


@pytest.mark.parametrize("dtype", ["u2", "i2", "f4", "f8"])
@pytest.mark.parametrize("options", [{"compression": "lzw"}, {"planarconfig": "separate", "byteorder": ">"}])
def test_deep_colour_keeps_its_values(tmp_path, dtype, options):
    colours = STACK[:3].astype(dtype)
    stored = colours if "planarconfig" in options else np.moveaxis(colours, 0, -1)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **options)
    scan = read_scan(tmp_path / "a.tif")
    assert scan.is_picture and np.array_equal(scan.array, colours)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_is_zero_at_any_depth(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", STACK[0].astype(dtype), photometric="miniswhite")
    assert np.array_equal(read_scan(tmp_path / "a.tif").array[0], np.iinfo(dtype).max - STACK[0].astype(dtype))


def test_a_deep_picture_is_turned_by_its_tag_and_its_thumbnail_left_out(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(np.rot90(STACK[0]), extratags=[(274, "H", 1, 6)], metadata=None)
        file.write(STACK[0, :3, :3], subfiletype=1, metadata=None)
    assert np.array_equal(read_scan(tmp_path / "a.tif").array, STACK[:1])


def by_pillow(path):
    first, *others = map(Image.fromarray, STACK)
    first.save(path, save_all=True, append_images=others)


def by_appending(path):
    for plane in STACK:
        tifffile.imwrite(path, plane, append=True)


def by_imagej(path):
    metadata = {"axes": "ZYX", "spacing": 2000, "unit": "\\u00B5m"}
    tifffile.imwrite(path, STACK, imagej=True, resolution=(1 / 250, 1 / 500), metadata=metadata)


def by_ome(path):
    sizes = {"PhysicalSizeX": 250, "PhysicalSizeY": 500, "PhysicalSizeZ": 2, "PhysicalSizeZUnit": "mm"}
    tifffile.imwrite(path, STACK, ome=True, compression="zlib", metadata={"axes": "ZYX", **sizes})


WRITERS = [by_pillow, by_appending, by_imagej, by_ome]


@pytest.mark.parametrize("write", WRITERS)
def test_a_stack_has_its_spacing_and_a_mask_like_itself(tmp_path, write):
    write(tmp_path / "a.tif")
    scan = read_scan(tmp_path / "a.tif")
    spacing, unit = ((0.25, 0.5, 2), "mm") if write in (by_imagej, by_ome) else ((1, 1, 1), "pixel")
    assert np.array_equal(scan.array[0], STACK.T) and not scan.oriented
    assert scan.spacing == pytest.approx(spacing) and scan.unit == unit
    write_mask(mask := tmp_path / f"mask{mask_suffix(scan)}", scan.array[0], scan)
    assert np.array_equal(tifffile.imread(mask), STACK) and read_scan(mask).spacing == pytest.approx(spacing)
    assert np.array_equal(read_labels(mask, scan).values, STACK.T)


@pytest.mark.parametrize("write", WRITERS)
@given(share=st.floats(0, 1))
def test_a_cut_off_stack_never_gives_part_of_itself(tmp_path, write, share):
    (path := tmp_path / "a.tif").unlink(missing_ok=True)
    write(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    try:
        assert np.array_equal(read_scan(path).array[0], STACK.T)
    except UserError as error:
        assert "incomplete" in str(error)


@pytest.mark.filterwarnings("ignore:.*stored as RGB")
@pytest.mark.parametrize("slices", [3, 5])
def test_the_sidecar_gives_the_spacing_and_counts_as_content(tmp_path, slices):
    tifffile.imwrite(path := tmp_path / "case_0000.tif", STACK[:slices])
    digests = {content_digest(path)}
    for step in (2, 3):
        (tmp_path / "case.json").write_text(json.dumps({"spacing": [step, 0.5, 0.25]}))
        scan = read_scan(path)
        assert scan.spacing == (0.25, 0.5, step) and np.array_equal(scan.array[0], STACK[:slices].T)
        digests.add(content_digest(path))
    assert len(digests) == 3


@given(st.recursive(st.none() | st.floats() | st.integers(-2, 2) | st.text(max_size=2), st.lists, max_leaves=4))
def test_any_sidecar_gives_a_true_spacing_or_is_named(tmp_path, spacing):
    by_pillow(tmp_path / "a.tif")
    (tmp_path / "a.json").write_text(json.dumps({"spacing": spacing}))
    try:
        assert read_scan(tmp_path / "a.tif").spacing == pytest.approx(spacing[::-1])
    except UserError as error:
        assert "a.json" in str(error)


def test_a_hyperstacks_channels_and_times(tmp_path):
    data = np.arange(2 * 5 * 3 * 6 * 8, dtype=np.uint16).reshape(2, 5, 3, 6, 8)
    tifffile.imwrite(tmp_path / "a.tif", data, imagej=True, metadata={"axes": "TZCYX"})
    scan = read_scan(tmp_path / "a.tif")
    assert scan.frames == 2 and np.array_equal(scan.array[1::2], data[1].transpose(1, 3, 2, 0))
    tifffile.imwrite(tmp_path / "b.tif", data[:, :, 0])
    with pytest.raises(UserError, match=r"b\.tif: does not say which"):
        read_scan(tmp_path / "b.tif")


def test_too_large_a_stack_is_refused_from_its_header(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", shape=(11, 10_000, 10_000), dtype="u1")  # a sparse file
    with pytest.raises(UserError, match=r"a\.tif: too large"):
        read_scan(tmp_path / "a.tif")
