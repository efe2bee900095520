"""RT Structure Sets and DICOM SEG, against files that other libraries write and read."""

import sys
from pathlib import Path

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydicom import uid
from pydicom.data import get_testdata_file
from scipy.spatial import Delaunay
from scipy.spatial.transform import Rotation

from monai_convformer.data.files import read_scan
from monai_convformer.data.files.annotations.contours import fill, trace
from monai_convformer.data.files.dicom_rtstruct import save_rtstruct
from monai_convformer.data.files.dicom_seg import _segment, save_dicom_seg
from monai_convformer.data.files.layers import read_layers
from monai_convformer.utils.errors import UserError
from tests.data.files.test_annotations import areas, masks_of
from tests.data.files.test_dicom import GREY, ct_slice, dicom, item

STUDY = {"StudyInstanceUID": "1.3", "FrameOfReferenceUID": "1.4", "PatientID": "7", "StudyID": "1"}
STUDY |= {"StudyDate": "20200101", "StudyTime": "1200", "SliceThickness": 3, "PatientSex": "", "PatientBirthDate": ""}
STUDY |= {"AccessionNumber": ""}
COLOURS = [(255, 0, 0)] * 3
GEOMETRIES = {"even": ((0, 0, 0), (0, 3, 6, 9, 12)), "oblique": ((1, 2, 0.5), (0, 3, 6, 9, 12))}
GEOMETRIES |= {"uneven": ((0.3, 0, 0), (0, 2, 4, 8, 12))}

RING = np.zeros((40, 32, 5), bool)  # columns, rows, slices: with a hole, an island in it, and a second piece
RING[4:24, 6:22, 1:4], RING[8:18, 10:18, 2:4], RING[11:14, 13:15, 3], RING[30:, :4, :2] = True, False, True, True
CORE = np.zeros_like(RING)
CORE[20:28, 8:12, 3:] = True
MASKS = {"Läsion": RING, "core": CORE}


def series(folder, geometry="even", spacing=(0.5, 0.75), **attributes):
    turn, heights = GEOMETRIES[geometry]
    axes = Rotation.from_rotvec(turn).as_matrix().T
    folder.mkdir(parents=True, exist_ok=True)
    for index, height in enumerate(heights):
        place = {"ImagePositionPatient": ([1, 2, 3] + height * axes[2]).round(6).tolist(), "PixelSpacing": [*spacing]}
        place["ImageOrientationPatient"] = axes[:2].ravel().round(9).tolist()
        ct_slice(folder / f"{4 - index}.dcm", index, **STUDY | place | attributes)
    return read_scan(folder)


def on_planes(mask, scan):
    positions = np.array(scan.slice_positions or range(5))
    return mask[..., np.rint(np.interp(range(scan.shape[2]), positions, range(5))).astype(int)]


def assert_drawn(source, scan, masks=MASKS):
    found = masks_of(source, scan)
    assert list(found) == list(masks) and all(layer.partial for layer in read_layers(source, scan))
    for name, mask in masks.items():
        np.testing.assert_array_equal(found[name], on_planes(mask, scan))


def structure_set(path, **structures):
    """Each structure is a list of contours: their kind, and their points."""
    rois = [item(ROINumber=n, ROIName=name) for n, name in enumerate(structures)]
    drawn = [
        item(ReferencedROINumber=n, ContourSequence=[item(ContourGeometricType=k, ContourData=p) for k, p in contours])
        for n, contours in enumerate(structures.values())
    ]
    parts = {"StructureSetROISequence": rois, "ROIContourSequence": drawn[::-1]}
    return dicom(path, None, kind=uid.RTStructureSetStorage, Modality="RTSTRUCT", **parts)


def square(z, low=5, high=11):
    return "CLOSED_PLANAR", [low, low, z, high, low, z, high, high, z, low, high, z]


@given(arrays(bool, st.tuples(st.integers(1, 12), st.integers(1, 12)), fill=st.nothing()).filter(np.any))
def test_traced_contours_fill_to_the_same_mask(mask):
    np.testing.assert_array_equal(fill(trace(mask), mask.shape), mask)


@given(st.integers(0, 10**6), st.sampled_from([0, 4]))
def test_a_triangle_holds_the_centres_inside_it_or_on_it(seed, decimals):
    random = np.random.default_rng(seed)
    corners = np.array([[-4, -3], [0, 9], [9, 2]]) + random.integers(0, 4, (3, 2))
    corners = corners + random.uniform(0.05, 0.95, (3, 2)).round(decimals)
    inside = Delaunay(corners).find_simplex(np.moveaxis(np.indices((9, 11)), 0, -1), tol=1e-9) >= 0
    np.testing.assert_array_equal(fill([corners], (9, 11)), inside)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_written_structure_set_is_read_back(tmp_path, geometry):
    scan, masks = series(tmp_path / "ct", geometry), MASKS | {"absent": np.zeros_like(RING)}
    save_rtstruct(path := tmp_path / "rs.dcm", (on_planes(m, scan) for m in masks.values()), scan, [*masks], COLOURS)
    assert_drawn(path, scan, masks)
    file, slices = pydicom.dcmread(path), {h.SOPInstanceUID: h for h in map(pydicom.dcmread, scan.source.iterdir())}
    assert (file.PatientName, file.StudyInstanceUID, file.FrameOfReferenceUID) == ("DOE^JANE", "1.3", "1.4")
    for contour in file.ROIContourSequence[0].ContourSequence:
        own = slices[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        normal = np.cross(*np.reshape(own.ImageOrientationPatient, (2, 3)))
        assert np.abs((np.reshape(contour.ContourData, (-1, 3)) - own.ImagePositionPatient) @ normal).max() < 1e-3


@pytest.mark.parametrize("geometry", ["even", "oblique"])
def test_rt_utils_reads_ours_and_we_read_its(tmp_path, monkeypatch, geometry):
    monkeypatch.syspath_prepend(Path(sys.prefix, "rt-utils"))  # where scripts/test.sh puts it
    builder = pytest.importorskip("rt_utils").RTStructBuilder
    scan = series(tmp_path / "ct", geometry, spacing=(0.7, 0.7))  # it takes rows for columns where they differ
    for file in scan.source.iterdir():  # and needs square slices
        header = pydicom.dcmread(file)
        item(header, PixelData=bytes(2 * 40 * 40), Rows=40).save_as(file)
    scan, masks = read_scan(scan.source), {"ring": np.pad(RING, [(0, 0), (0, 8), (0, 0)])}
    save_rtstruct(tmp_path / "ours.dcm", masks.values(), scan, [*masks], COLOURS)
    found = builder.create_from(str(scan.source), str(tmp_path / "ours.dcm")).get_roi_mask_by_name("ring")
    np.testing.assert_array_equal(found.swapaxes(0, 1), masks["ring"])
    theirs = builder.create_new(str(scan.source))
    theirs.add_roi(masks["ring"].swapaxes(0, 1), name="ring")
    theirs.save(str(tmp_path / "theirs.dcm"))
    assert_drawn(tmp_path / "theirs.dcm", scan, masks)


def test_contours_lie_on_a_converted_volume_and_on_one_slice(tmp_path):
    scan = series(tmp_path / "ct")
    save_rtstruct(path := tmp_path / "rs.dcm", MASKS.values(), scan, [*MASKS], COLOURS)
    turn = np.array([[2, 1], [0, -1], [1, 1]])
    nib.save(nib.Nifti1Image(RING.astype("u1"), scan.affine).as_reoriented(turn), tmp_path / "ct.nii")
    volume = read_scan(tmp_path / "ct.nii")
    np.testing.assert_array_equal(masks_of(path, volume)["Läsion"], volume.array[0])
    np.testing.assert_array_equal(masks_of(path, read_scan(tmp_path / "ct/1.dcm"))["Läsion"], RING[..., 3].T)


def test_points_are_no_structures_and_each_slice_has_one_plane(tmp_path):
    scan = series(tmp_path / "ct", spacing=(1, 1))
    fine = [square(z) for z in (5, 6, 6, 7, 9, 99)]
    keyhole = [5, 5, 11, 5, 11, 11, 5, 11, 5, 5, 6.5, 6.5, 6.5, 9.5, 9.5, 9.5, 9.5, 6.5, 6.5, 6.5]
    keyhole = ("CLOSED_PLANAR", np.c_[np.reshape(keyhole, (-1, 2)), [3] * 10].ravel().tolist())
    path = structure_set(tmp_path / "rs.dcm", fine=fine, centre=[("POINT", [5, 5, 6])], keyhole=[keyhole], empty=[])
    assert areas(masks_of(path, scan)) == {"fine": 2 * 49, "keyhole": 49 - 9, "empty": 0}


@pytest.mark.parametrize(
    "contours",
    [[square(300)], [square(z) for z in (3, 7.5, 12)], [("CLOSED_PLANAR", [5, 5, 3, 9, 9, 3, 9, 5, 12])]],
    ids=["beyond", "thicker slices", "tilted"],
)
def test_contours_of_another_series_are_refused(tmp_path, contours):
    with pytest.raises(UserError, match=r"rs\.dcm: does not lie on the slices of"):
        masks_of(structure_set(tmp_path / "rs.dcm", a=contours), series(tmp_path / "ct"))


def test_a_planning_systems_file_without_a_preamble(tmp_path):
    affine = nib.affines.from_matvec(np.diag([-10.0, -10, 10]), [245, 245, -200])
    nib.save(nib.Nifti1Image(np.zeros((50, 50, 4), "u1"), affine), tmp_path / "ct.nii")
    assert areas(masks_of(Path(get_testdata_file("rtstruct.dcm", download=False)), read_scan(tmp_path / "ct.nii"))) == {
        "patient": 40 * 30 * 3
    }


def test_a_picture_without_a_position_gets_no_structure_set(tmp_path):
    scan = read_scan(dicom(tmp_path / "us.dcm", GREY, kind=uid.UltrasoundImageStorage, Modality="US"))
    with pytest.raises(UserError, match=r"us\.dcm: states no position"):
        save_rtstruct(tmp_path / "rs.dcm", [GREY > 9], scan, ["a"], COLOURS)
    save_dicom_seg(tmp_path / "seg.dcm", (GREY > 99).astype("u1"), scan, ["a"], COLOURS)
    np.testing.assert_array_equal(masks_of(tmp_path / "seg.dcm", scan)["a"], GREY > 99)


def segmentation(path, scan, pixels, kind="BINARY", names=tuple(MASKS), **options):
    sources = [pydicom.dcmread(file) for file in sorted(scan.source.iterdir(), reverse=True) if file.stem.isdigit()]
    parts = [_segment(number, name, COLOURS[0]) for number, name in enumerate(names, 1)]
    made = (hd.UID(), 1, hd.UID(), 1, "a", "b", "c", "d")
    hd.seg.Segmentation(sources, pixels, kind, parts, *made, specific_character_set="ISO_IR 192", **options).save_as(
        path
    )
    return path


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_segmentations_that_highdicom_wrote(tmp_path, geometry, kind):
    scan = series(tmp_path / "ct", geometry)
    masks = MASKS | ({"core": CORE & ~RING} if kind == "LABELMAP" else {})
    pixels = np.stack([mask.T for mask in masks.values()], axis=-1)
    pixels = 0.3 + 0.4 * pixels if kind == "FRACTIONAL" else pixels
    syntax = uid.RLELossless if kind == "LABELMAP" else uid.ExplicitVRLittleEndian
    assert_drawn(segmentation(tmp_path / "seg.dcm", scan, pixels, kind, transfer_syntax_uid=syntax), scan, masks)


def test_a_segmentation_may_be_cropped_and_turned_but_not_resampled(tmp_path):
    scan = series(tmp_path / "ct")
    volume = hd.Volume(CORE.astype("u1"), np.diag([-1, -1, 1, 1]) @ scan.affine, "PATIENT", "1.4")
    part = volume[19:30, 7:14].permute_spatial_axes([2, 0, 1]).flip_spatial(1)
    path = segmentation(tmp_path / "seg.dcm", scan, part.ensure_handedness("LEFT_HANDED", flip_axis=0), names=["core"])
    assert_drawn(path, scan, {"core": CORE})
    with pytest.raises(UserError, match=r"seg\.dcm: does not lie on the slices of"):
        masks_of(path, series(tmp_path / "other", spacing=(0.6, 0.6)))


@given(st.sampled_from(["rs.dcm", "seg.dcm"]), st.floats(0.3, 0.99))
def test_a_cut_off_file_is_never_read_as_fewer_contours(whole_files, name, share):
    scan, folder = whole_files
    content = (folder / name).read_bytes()
    (path := folder / "cut.dcm").write_bytes(content[: int(share * len(content))])
    try:
        assert_drawn(path, scan)
    except UserError as error:
        assert "cut.dcm: " in str(error)


@pytest.fixture(scope="module")
def whole_files(tmp_path_factory):
    scan = series((folder := tmp_path_factory.mktemp("whole")) / "ct")
    save_rtstruct(folder / "rs.dcm", MASKS.values(), scan, [*MASKS], COLOURS)
    segmentation(folder / "seg.dcm", scan, np.stack([RING.T, CORE.T], axis=-1))
    return scan, folder
