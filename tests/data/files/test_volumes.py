"""NIfTI, NRRD and MetaImage: geometry, values, and the masks written for them."""

import gzip
import zlib
from itertools import pairwise

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from monai_convformer.data.files import (
    Scan,
    content_digest,
    is_image_file,
    mask_suffix,
    read_labels,
    read_scan,
    write_mask,
)
from monai_convformer.utils.errors import UserError

VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
AFFINE = nib.affines.from_matvec(np.diag([1.5, 2.0, 3.0]), [10, -20, 30])
LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def nifti(path, voxels=VOXELS, sform=AFFINE, qform=None, kind=nib.Nifti1Header, **fields):
    """Written field by field, since nibabel's images would repair the faults under test."""
    header = kind(endianness=">" if voxels.dtype.byteorder == ">" else "<")
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(voxels.dtype)
    if sform is not None:
        header.set_sform(sform, 1)
        header["pixdim"][1:4] = nib.affines.voxel_sizes(sform)
    if qform is not None:
        header.set_qform(qform, 1)
    header["vox_offset"] = kind.single_vox_offset
    for name, value in fields.items():
        header[name] = value
    data = header.binaryblock + bytes(4) + voxels.tobytes("F")
    path.write_bytes(gzip.compress(data) if path.suffix.lower() == ".gz" else data)
    return path


def nrrd(path, voxels=VOXELS, affine=AFFINE, **fields):
    vectors = [f"({','.join(map(repr, column))})" for column in (LPS @ affine)[:3].T.tolist()]
    fields = {
        "type": "short",
        "dimension": voxels.ndim,
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, voxels.shape)),
        "space_directions": " ".join(vectors[:3]),
        "space_origin": vectors[3],
        "endian": "little",
        "encoding": "gzip",
    } | fields
    lines = [f"{name.replace('_', ' ')}: {value}\n" for name, value in fields.items() if value]
    path.write_bytes(f"NRRD0004\n{''.join(lines)}\n".encode() + gzip.compress(voxels.tobytes("F")))
    return path


def mha(path, voxels=VOXELS, affine=AFFINE, **fields):
    spacing, lps = nib.affines.voxel_sizes(affine), LPS @ affine
    data = zlib.compress(voxels.tobytes("F")) if fields.get("CompressedData") else voxels.tobytes("F")
    fields = {
        "NDims": [voxels.ndim],
        "BinaryData": [True],
        "TransformMatrix": (lps[:3, :3] / spacing).T.ravel(),
        "Offset": lps[:3, 3],
        "ElementSpacing": spacing,
        "DimSize": voxels.shape,
        "ElementType": ["MET_SHORT"],
        "CompressedDataSize": [len(data)],
    } | fields
    lines = [f"{name} = {' '.join(map(str, value))}\n" for name, value in fields.items() if value is not None]
    path.write_bytes(f"{''.join(lines)}ElementDataFile = LOCAL\n".encode() + data)
    return path


WRITERS = {"a.nii.gz": nifti, "a.nrrd": nrrd, "a.mha": mha}
TURNS = st.tuples(st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3)).map(np.transpose)


def triples(low, high):
    return st.tuples(*[st.floats(low, high, allow_subnormal=False)] * 3)


@pytest.mark.parametrize("name", WRITERS)
@given(turns=st.tuples(TURNS, TURNS), spacing=triples(0.2, 10), angles=triples(-40, 40), origin=triples(-500, 500))
def test_any_orientation_and_spacing_puts_the_mask_where_the_anatomy_is(tmp_path, name, turns, spacing, angles, origin):
    affine = nib.affines.from_matvec(Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * spacing, origin)
    anatomy = np.zeros_like(VOXELS)
    anatomy[1, 3, 4] = 300
    stored, label = (nib.Nifti2Image(anatomy, affine).as_reoriented(turn) for turn in turns)
    scan = read_scan(WRITERS[name](tmp_path / name, np.asarray(stored.dataobj), stored.affine))
    labels = read_labels(nifti(tmp_path / "label.nii", np.asarray(label.dataobj), label.affine), scan)
    assert (labels.values == scan.array[0]).all() and scan.oriented

    write_mask(tmp_path / "mask.nii.gz", labels.values, scan)
    mask = nib.load(tmp_path / "mask.nii.gz")
    found = nib.affines.apply_affine(mask.affine, np.argwhere(mask.get_fdata()))
    np.testing.assert_allclose(found, [nib.affines.apply_affine(affine, [1, 3, 4])], atol=0.01)


def pixdim(*spacing):
    return [1, *spacing, 1, 1, 1, 1]


@pytest.mark.parametrize(
    "fields",
    [
        {"sform": None, "qform": AFFINE},
        {"kind": nib.Nifti2Header},
        {"voxels": VOXELS.astype(">i2")},
        {"voxels": VOXELS[..., None, None]},
        {"pixdim": pixdim(1, 1, 1)},
        {"pixdim": pixdim(0, 0, 0)},
        {"pixdim": pixdim(-1.5, 2, 3)},
        {"sform": nib.affines.from_matvec(np.eye(3), [10, -20, 30]), "pixdim": pixdim(1.5, 2, 3)},
        {"sform": np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE, "xyzt_units": 1 + 8},
        {"sform": np.diag([1e3, 1e3, 1e3, 1]) @ AFFINE, "xyzt_units": 3},
        {"qform": np.diag([1.5, 2, 3, 1])},
    ],
)
def test_nifti_headers_give_true_millimetres_quietly(tmp_path, capfd, caplog, fields):
    scan = read_scan(nifti(tmp_path / "A.NII.GZ", **fields))
    np.testing.assert_allclose(scan.affine, AFFINE, atol=1e-4)
    assert scan.array.dtype == np.int16 and (scan.array == VOXELS[None]).all()
    assert (scan.unit, scan.oriented, capfd.readouterr().err, caplog.text) == ("mm", True, "", "")


def test_a_tilted_sform_may_state_the_gap_between_slices(tmp_path):
    tilted = AFFINE.copy()
    tilted[1, 2] = 1.2
    np.testing.assert_allclose(read_scan(nifti(tmp_path / "a.nii", sform=tilted, qform=AFFINE)).affine, tilted, 1e-6)


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("a.nii.gz", {"qform": LPS @ AFFINE}, r"qform \(LPS\) and sform \(RAS\)"),
        ("a.nii.gz", {"pixdim": pixdim(2, 2, 2)}, "two spacings"),
        ("a.nii.gz", {"srow_x": [0, 0, 0, 0]}, "geometry is damaged"),
        ("a.nii.gz", {"srow_x": [np.nan, 0, 0, 0]}, "geometry is damaged"),
        ("a.nii.gz", {"dim": [3, 4, 0, 6, 1, 1, 1, 1]}, "damaged"),
        ("a.nii.gz", {"voxels": VOXELS.astype(np.complex64)}, "complex"),
        ("a.nii.gz", {"voxels": VOXELS * np.nan}, "only NaN"),
        ("a.nii.gz", {"dim": [3, 2000, 2000, 2000, 1, 1, 1, 1]}, "too large: 2000 x 2000 x 2000"),
        ("a.nrrd", {"sizes": "2000 2000 2000"}, "too large: 2000 x 2000 x 2000"),
        ("a.mha", {"DimSize": [2000, 2000, 2000]}, "too large: 2000 x 2000 x 2000"),
    ],
)
def test_faulty_headers_are_refused(tmp_path, name, fields, cause):
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        read_scan(WRITERS[name](tmp_path / name, **fields))


@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: b"", lambda data: b"<html>Sign in</html>"])
@pytest.mark.parametrize(
    ("name", "fields"), [("a.nii.gz", {}), ("a.nrrd", {}), ("a.mha", {}), ("a.mha", {"CompressedData": [True]})]
)
def test_damaged_files_are_refused_quietly(tmp_path, capfd, name, fields, damage):
    path = WRITERS[name](tmp_path / name, **fields)
    assert (read_scan(path).array[0] == VOXELS).all()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"{name}: .*incomplete"):
        read_scan(path)
    assert capfd.readouterr() == ("", "")


def test_a_changed_byte_fails_the_checksum(tmp_path):
    data = bytearray(gzip.compress(nifti(tmp_path / "a.nii").read_bytes(), compresslevel=0))
    data[-20] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(data)
    with pytest.raises(UserError, match="damaged"):
        read_scan(tmp_path / "a.nii.gz")


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("a.nii.gz", {"sform": None, "pixdim": pixdim(1.5, 2, 3)}),
        ("a.nrrd", {"space": None, "space_directions": None, "space_origin": None, "spacings": "1.5 2 3"}),
        ("a.mha", {"TransformMatrix": None}),
    ],
)
def test_a_file_without_orientation_says_so_and_takes_its_own_mask_back(tmp_path, name, fields):
    scan = read_scan(WRITERS[name](tmp_path / name, **fields))
    assert not scan.oriented and scan.spacing == (1.5, 2, 3)
    write_mask(tmp_path / "mask.nii.gz", VOXELS, scan)
    assert (read_labels(tmp_path / "mask.nii.gz", scan).values == VOXELS).all()


def test_nrrd_spaces_and_units(tmp_path):
    path = nrrd(tmp_path / "a.nrrd", space="right-anterior-superior", space_units='"cm" "cm" "cm"')
    np.testing.assert_allclose(read_scan(path).affine, np.diag([-10, -10, 10, 1]) @ AFFINE)


def test_a_detached_header_needs_its_data(tmp_path):
    path = tmp_path / "a.mhd"
    path.write_text("NDims = 3\nDimSize = 4 5 6\nElementType = MET_SHORT\nElementDataFile = a.raw\n")
    with pytest.raises(UserError, match=r"data file .* not found"):
        read_scan(path)
    (tmp_path / "a.raw").write_bytes(VOXELS.tobytes("F"))
    assert (read_scan(path).array[0] == VOXELS).all()


@pytest.mark.parametrize(
    ("stored", "slope", "intercept", "dtype"),
    [(VOXELS, 0.5, -1024, "f4"), (VOXELS.astype("u2"), 1, -1024, "i2"), (VOXELS.astype("u2") * 500, 1, -1024, "f4")],
)
def test_slope_and_intercept_are_applied(tmp_path, stored, slope, intercept, dtype):
    scan = read_scan(nifti(tmp_path / "a.nii", stored, scl_slope=slope, scl_inter=intercept))
    assert scan.array.dtype == dtype and (scan.array[0] == stored.astype(float) * slope + intercept).all()


def test_nan_and_infinity_become_the_extremes(tmp_path):
    voxels = VOXELS - 50.0
    voxels[1, 1, :3] = np.nan, -np.inf, np.inf
    assert read_scan(nifti(tmp_path / "a.nii", voxels)).array[0, 1, 1, :3].tolist() == [-50, -50, 69]


def test_channels_come_from_a_fourth_axis_or_from_several_files(tmp_path):
    both = np.stack([VOXELS, -VOXELS])
    last, axes = np.moveaxis(both, 0, -1), "(-1.5,0,0) (0,-2,0) (0,0,3)"
    flipped = nib.Nifti1Image(-VOXELS, AFFINE).slicer[::-1]
    for paths in (
        nifti(tmp_path / "a.nii", last),
        nrrd(tmp_path / "a.nrrd", both, space_directions=f"none {axes}", kinds="list domain domain domain"),
        nrrd(tmp_path / "b.nrrd", last, space_directions=f"{axes} none", kinds="domain domain domain list"),
        [nifti(tmp_path / "0.nii"), nifti(tmp_path / "1.nii", np.asarray(flipped.dataobj), flipped.affine)],
    ):
        scan = read_scan(paths)
        assert np.array_equal(scan.array, both) and np.allclose(scan.affine, AFFINE)
    with pytest.raises(UserError, match=r"1\.nii: its grid .*0\.nii"):
        read_scan([tmp_path / "0.nii", nifti(tmp_path / "1.nii", sform=LPS @ AFFINE)])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("axis", range(3))
def test_one_slice_is_2d_and_its_mask_keeps_the_files_shape(tmp_path, name, axis):
    voxels = VOXELS.take([1], axis)
    scan = read_scan(WRITERS[name](tmp_path / name, voxels))
    assert np.array_equal(scan.array[0], voxels.squeeze()) and scan.spacing == tuple(np.delete([1.5, 2, 3], axis))
    write_mask(path := tmp_path / f"mask{mask_suffix(scan)}", scan.array[0], scan)
    assert np.array_equal(nib.load(path).get_fdata(), voxels) and np.allclose(nib.load(path).affine, AFFINE)
    assert np.array_equal(read_labels(path, scan).values, scan.array[0])


@pytest.mark.parametrize("axes", [[0, 1], [0, 2], [2, 1]])
def test_a_2d_nrrd_in_3d_space_keeps_its_place(tmp_path, axes):
    directions = " ".join(f"({','.join(map(str, (LPS @ AFFINE)[:3, axis]))})" for axis in axes)
    scan = read_scan(nrrd(tmp_path / "a.nrrd", VOXELS[..., 0], space_directions=directions))
    assert np.array_equal(scan.array[0], VOXELS[..., 0]) and scan.oriented
    np.testing.assert_allclose(scan.affine[:, [0, 1, 3]], AFFINE[:, [*axes, 3]])


@pytest.mark.parametrize(
    ("name", "kind", "oriented"),
    [
        ("a.hdr", nib.Nifti1Pair, True),
        ("a.img.gz", nib.Nifti2Pair, True),
        ("a.hdr", nib.AnalyzeImage, False),
        ("a.img", nib.Spm2AnalyzeImage, False),
        ("a.mgz", nib.MGHImage, True),
        ("a.mgh", nib.MGHImage, True),
    ],
)
def test_pairs_and_mgh_and_their_masks(tmp_path, name, kind, oriented):
    path, affine = tmp_path / name, AFFINE[:, [1, 2, 0, 3]] if oriented else None
    image = kind(VOXELS, affine)
    if not oriented:
        image.header.set_zooms((2, 3, 1.5))
    image.to_filename(path)
    scan = read_scan(path)
    assert np.array_equal(scan.array[0], VOXELS) and (scan.spacing, scan.oriented) == ((2, 3, 1.5), oriented)
    write_mask(mask := tmp_path / f"mask{mask_suffix(scan)}", read_labels(path, scan).values, scan)
    np.testing.assert_allclose(nib.load(mask).affine, nib.load(path).affine, atol=1e-4)
    assert np.array_equal(read_labels(mask, scan).values, VOXELS)


def test_a_pair_is_one_scan_with_its_scale_and_byte_order(tmp_path):
    header = nib.Spm2AnalyzeHeader(endianness=">")
    header.set_data_shape(VOXELS.shape)
    header.set_data_dtype("i2")
    header.set_slope_inter(0.5)
    (path := tmp_path / "A.HDR").write_bytes(header.binaryblock)
    with pytest.raises(UserError, match=r"A\.HDR: needs the \.img"):
        read_scan(path)
    (data := tmp_path / "A.IMG").write_bytes(VOXELS.astype(">i2").tobytes("F"))
    assert np.array_equal(read_scan(path).array[0], VOXELS / 2)
    assert is_image_file(path) and not is_image_file(data)
    before = content_digest(path)
    data.write_bytes(bytes(10))
    assert content_digest(path) != before
    with pytest.raises(UserError, match="incomplete"):
        read_scan(path)


def ramp(shape, affine):
    """A volume whose values follow from the place in the patient."""
    return (nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ [1.0, 2, 3]).astype("f4")


@given(turn=TURNS, is_first=st.booleans(), shift=triples(-1, 1))
def test_channels_on_different_grids_meet_on_the_finest(tmp_path, turn, is_first, shift):
    affine = nib.affines.from_matvec(np.diag([4.0, 4, 5]), AFFINE[:3, 3] - 4 + shift)
    pet = nib.Nifti1Image(ramp((5, 6, 7), affine), affine).as_reoriented(turn)
    paths = [nifti(tmp_path / "pet.nii", np.asarray(pet.dataobj), pet.affine), nifti(tmp_path / "ct.nii")]
    scan = read_scan(paths if is_first else paths[::-1])
    assert np.array_equal(scan.array[int(is_first)], VOXELS) and np.allclose(scan.affine, AFFINE)
    np.testing.assert_allclose(scan.array[int(not is_first)], ramp(VOXELS.shape, AFFINE), atol=1e-3)
    assert np.array_equal(read_labels(paths[1], scan).values, VOXELS)

    numbers = np.arange(pet.dataobj.size, dtype="i2").reshape(pet.shape)
    found = read_labels(nifti(tmp_path / "label.nii", numbers, pet.affine), scan).values
    assert (
        np.abs(np.ravel(pet.dataobj)[found] - ramp(VOXELS.shape, AFFINE)).max() <= np.dot([2, 2, 2.5], [1, 2, 3]) + 0.01
    )


@pytest.mark.parametrize("sform", [None, nib.affines.from_matvec(4 * np.eye(3), [500, 0, 0])])
def test_channels_that_share_no_space_are_refused(tmp_path, sform):
    with pytest.raises(UserError, match=r"pet\.nii: its grid"):
        read_scan([nifti(tmp_path / "ct.nii"), nifti(tmp_path / "pet.nii", VOXELS[1:], sform, pixdim=pixdim(4, 4, 4))])


def test_files_with_two_axes(tmp_path):
    plane = VOXELS[..., 0]
    for path in (
        nifti(tmp_path / "a.nii", plane, np.diag([1.5, 2, 0, 1])),
        nrrd(tmp_path / "a.nrrd", plane, space=None, space_origin=None, space_directions=None, spacings="1.5 2"),
        mha(tmp_path / "a.mha", plane, TransformMatrix=[1, 0, 0, 1], Offset=[0, 0], ElementSpacing=[1.5, 2]),
    ):
        scan = read_scan(path)
        assert np.array_equal(scan.array[0], plane) and scan.spacing == (1.5, 2)


@pytest.mark.parametrize(("value", "dtype"), [(255, "u1"), (850, "i2"), (-1, "i2"), (40000, "u2"), (70000, "i4")])
def test_a_mask_keeps_the_geometry_fields_and_nothing_else(tmp_path, value, dtype):
    private = dict.fromkeys(["descrip", "aux_file", "db_name", "intent_name"], b"DOE^JANE")
    path = nifti(tmp_path / "a.nii", sform=LPS, pixdim=pixdim(1.5, 1.5, 10), scl_slope=2, scl_inter=5, **private)
    write_mask(tmp_path / "out/mask.nii.gz", np.full(VOXELS.shape, value), read_scan(path))
    image, mask = nib.load(path), nib.load(tmp_path / "out/mask.nii.gz")
    assert mask.get_data_dtype() == dtype and (mask.get_fdata() == value).all()
    for name in ("pixdim", "sform_code", "qform_code", "srow_x", "srow_y", "srow_z"):
        assert np.array_equal(mask.header[name], image.header[name]), name
    assert b"DOE" not in gzip.decompress((tmp_path / "out/mask.nii.gz").read_bytes())


def test_a_mask_is_not_written_off_its_grid_or_to_an_impossible_place(tmp_path):
    scan = Scan(VOXELS[None], AFFINE, True, "mm", tmp_path / "a.nii")
    with pytest.raises(ValueError, match="not on the grid"):
        write_mask(tmp_path / "mask.nii.gz", VOXELS.T, scan)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"mask\.nii\.gz: cannot be written"):
        write_mask(tmp_path / "file/mask.nii.gz", VOXELS, scan)


@given(st.lists(st.integers(0, 600), max_size=3), st.sampled_from([b"", b"more"]))
def test_gzip_in_several_members_or_with_more_after_the_voxels_reads_the_same(tmp_path, cuts, after):
    data = nifti(tmp_path / "a.nii").read_bytes() + after
    members = (gzip.compress(data[start:stop]) for start, stop in pairwise([0, *sorted(cuts), len(data)]))
    (tmp_path / "a.nii.gz").write_bytes(b"".join(members))
    np.testing.assert_array_equal(read_scan(tmp_path / "a.nii.gz").array[0], VOXELS)
