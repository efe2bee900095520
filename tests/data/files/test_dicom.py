import io
import subprocess
import sys

import imagecodecs
import nibabel as nib
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from scipy.spatial.transform import Rotation

from monai_convformer.data.files import (
    conform,
    is_dicom_file,
    is_dicom_series,
    mask_suffix,
    read_labels,
    read_scan,
    write_mask,
)
from monai_convformer.utils.errors import UserError

STORED = np.random.default_rng(0).integers(0, 2000, (5, 32, 40), dtype=np.uint16)  # slices, rows, columns
HOUNSFIELD = STORED.T.astype(int) - 1024
GREY = (STORED[0] // 8).astype(np.uint8)


def item(dataset=None, **attributes):
    dataset = Dataset() if dataset is None else dataset
    dataset.update({name: value for name, value in attributes.items() if value is not None})
    return dataset


def dicom(path, pixels, syntax=uid.ExplicitVRLittleEndian, encoded=None, kind=uid.CTImageStorage, **attributes):
    meta = item(pydicom.dataset.FileMetaDataset(), TransferSyntaxUID=syntax, MediaStorageSOPClassUID=kind)
    dataset = pydicom.FileDataset(path, {}, bytes(128), meta, is_implicit_VR=False)
    item(dataset, SOPClassUID=kind, SOPInstanceUID=uid.generate_uid(), PatientName="DOE^JANE", SeriesInstanceUID="1.2")
    if pixels is not None:
        bits, colour = 8 * pixels.itemsize, pixels.shape[-1] == 3
        dataset.Rows, dataset.Columns = pixels.shape[-3:-1] if colour else pixels.shape[-2:]
        item(dataset, BitsAllocated=bits, BitsStored=bits, HighBit=bits - 1, PixelRepresentation=0)
        item(dataset, SamplesPerPixel=3 if colour else 1, PlanarConfiguration=0 if colour else None)
        item(dataset, PhotometricInterpretation="RGB" if colour else "MONOCHROME2")
        dataset.PixelData = (
            encapsulate(encoded if isinstance(encoded, list) else [encoded]) if encoded else pixels.tobytes()
        )
        dataset["PixelData"].is_undefined_length = bool(encoded)
    path.parent.mkdir(exist_ok=True)
    item(dataset, **attributes).save_as(path)
    return path


def ct_slice(path, index, **attributes):
    geometry = {"ImagePositionPatient": [1, 2, 3 * index], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    values = {"Modality": "CT", "PixelSpacing": [0.5, 0.75], "RescaleIntercept": -1024, "RescaleSlope": 1}
    return dicom(path, STORED[index], **geometry | values | attributes)


def encode(pixels, kind, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.fixture
def series(tmp_path):
    for index in range(5):
        ct_slice(tmp_path / f"series/IM{index}", index)
    return tmp_path / "series"


@given(order=st.permutations(range(5)), angles=st.tuples(*[st.integers(-180, 180)] * 3), tilt=st.floats(-0.5, 0.5))
def test_slices_are_placed_by_position_in_any_plane_and_order(tmp_path, order, angles, tilt):
    along, down, normal = Rotation.from_euler("xyz", angles, degrees=True).as_matrix().T
    step = 3 * normal + tilt * down
    for name, index in enumerate(order):
        position, cosines = (np.round(values, 6).tolist() for values in (7 + index * step, np.r_[along, down]))
        geometry = {"ImagePositionPatient": position, "ImageOrientationPatient": cosines}
        ct_slice(tmp_path / f"{name}.dcm", index, InstanceNumber=name, **geometry)
    scan = read_scan(tmp_path)
    assert np.array_equal(scan.array[0], HOUNSFIELD) and scan.array.dtype == np.int16
    lps = 7 + 30 * 0.75 * along + 20 * 0.5 * down + 4 * step
    np.testing.assert_allclose((scan.affine @ [30, 20, 4, 1])[:3], lps * [-1, -1, 1], atol=1e-3)


def test_each_slice_has_its_own_rescaling(series):
    ct_slice(series / "IM2", 2, RescaleSlope=0.5, RescaleIntercept=10)
    array = read_scan(series).array[0]
    assert (array[..., 2] == STORED[2].T / 2 + 10).all() and (array[..., 3] == HOUNSFIELD[..., 3]).all()


def test_what_is_not_a_slice_is_left_out(series):
    (series / "notes.txt").write_text("notes")
    (series / "._IM0.dcm").write_bytes(b"resource fork")
    dicom(series / "A_report", None, kind=uid.BasicTextSRStorage, SeriesInstanceUID="1.3")
    ct_slice(series / "scout", 0, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    capture = {"kind": uid.SecondaryCaptureImageStorage, "pixels": np.zeros((9, 9, 3), np.uint8)}
    dicom(series / "dose", SeriesInstanceUID="1.4", **capture)
    dicom(series / "key_image", ImagePositionPatient=[0, 0, 0], **capture)
    ct_slice(series / "topogram", 0, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], SeriesInstanceUID="1.5")
    assert is_dicom_series(series) and np.array_equal(read_scan(series).array[0], HOUNSFIELD)


@pytest.mark.parametrize(
    ("index", "attributes", "cause"),
    [
        (2, {"ImagePositionPatient": [1, 2, 90]}, "unevenly spaced"),
        (2, {"ImagePositionPatient": [9, 2, 6]}, "shifted against"),
        (2, {"ImagePositionPatient": [1, 2, 3]}, "repeated"),
        (2, {"ImagePositionPatient": None}, "no positions"),
        (2, {"ImageOrientationPatient": [0, 1, 0, 0, 0, 1]}, "differ in orientation"),
        (2, {"PixelSpacing": None}, "do not state"),
        (2, {"SeriesInstanceUID": "1.3"}, "2 DICOM series"),
        (0, {"Rows": 30000, "Columns": 30000}, "too large"),
    ],
)
def test_faulty_series_are_refused(series, index, attributes, cause):
    ct_slice(series / f"IM{index}", index, **attributes)
    assert is_dicom_series(series)
    with pytest.raises(UserError, match=f"series: .*{cause}"):
        read_scan(series)


@pytest.mark.parametrize("length", [300, -500])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_cut_off_slice_is_named(series, capfd, length, compressed):
    options = {"syntax": uid.JPEG2000Lossless, "encoded": encode(STORED[4], "JPEG2000", no_jp2=True)}
    path = ct_slice(series / "IM4", 4, **(options if compressed else {}))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match="IM4: the file is damaged"):
        read_scan(series)
    assert capfd.readouterr() == ("", "")


def test_jpeg_2000_and_run_length_slices(series):
    ct_slice(series / "IM1", 1, syntax=uid.JPEG2000Lossless, encoded=encode(STORED[1], "JPEG2000", no_jp2=True))
    dataset = pydicom.dcmread(series / "IM2")
    dataset.compress(uid.RLELossless)
    dataset.save_as(series / "IM2")
    assert np.array_equal(read_scan(series).array[0], HOUNSFIELD)


def test_lossless_jpeg(tmp_path):
    import itk

    writer = itk.GDCMImageIO.New()
    writer.SetCompressor("JPEG")
    itk.imwrite(itk.image_from_array(STORED[0]), tmp_path / "a.dcm", compression=True, imageio=writer)
    assert "JPEG Lossless" in pydicom.dcmread(tmp_path / "a.dcm").file_meta.TransferSyntaxUID.name
    assert np.array_equal(read_scan(tmp_path / "a.dcm").array[0], STORED[0])


def test_an_enhanced_multi_frame_file_is_a_volume(tmp_path):
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.75])],
        PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024)],
    )
    frames = [item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, -3 * index])]) for index in range(5)]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
    scan = read_scan(dicom(tmp_path / "a.dcm", STORED[::-1], NumberOfFrames=5, **groups))
    assert np.array_equal(scan.array[0], HOUNSFIELD) and scan.spacing == (0.75, 0.5, 3)


@pytest.mark.parametrize(
    ("syntax", "encoder"),
    [
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda plane: encode(plane, "JPEG2000", no_jp2=True)),
        (uid.JPEGLosslessSV1, lambda plane: imagecodecs.jpeg8_encode(plane, lossless=True, bitspersample=16)),
    ],
)
def test_compressed_frames_have_their_own_rescaling_and_their_sign(tmp_path, syntax, encoder):
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.75])],
    )
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, index])],
            PixelValueTransformationSequence=[item(RescaleSlope=1 + index, RescaleIntercept=-index)],
        )
        for index in range(5)
    ]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
    encoded = [bytes(encoder(plane.astype(np.uint16) & 0xFFF)) for plane in HOUNSFIELD.T.copy()]
    signed = {"PixelRepresentation": 1, "BitsStored": 12, "HighBit": 11}
    path = dicom(tmp_path / "a.dcm", STORED, syntax, encoded, NumberOfFrames=5, **groups, **signed)
    assert np.array_equal(read_scan(path).array[0], HOUNSFIELD * np.arange(1, 6) - np.arange(5))


def test_monochrome1_inverts_a_radiograph_but_not_hounsfield_units(tmp_path):
    inverse = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12, "HighBit": 11}
    assert np.array_equal(read_scan(ct_slice(tmp_path / "a.dcm", 0, **inverse)).array[0], HOUNSFIELD[..., 0].T)
    assert np.array_equal(
        read_scan(dicom(tmp_path / "b.dcm", STORED[0], Modality="CR", **inverse)).array[0], 4095 - STORED[0]
    )


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_modality_lut_is_applied_and_holds_its_ends(tmp_path, as_bytes):
    entries = (np.arange(1000) ** 1.5).astype("<u2")
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [1000, 500, 16])
    table.add_new("LUTData", *(("OW", entries.tobytes()) if as_bytes else ("US", entries.tolist())))
    scan = read_scan(dicom(tmp_path / "a.dcm", STORED[0], Modality="XA", ModalityLUTSequence=[table]))
    assert np.array_equal(scan.array[0], entries[STORED[0].clip(500, 1499) - 500])


def test_the_aspect_ratio_shapes_pixels_that_have_no_spacing(tmp_path):
    scan = read_scan(dicom(tmp_path / "a.dcm", GREY, PixelAspectRatio=[3, 2]))
    assert (scan.spacing, scan.unit) == ((1.5, 1), "pixel")


@given(gaps=st.lists(st.sampled_from([1, 2, 2.5, 3]), min_size=4, max_size=4), tilt=st.floats(0, 0.5))
def test_uneven_slices_are_interpolated_in_their_places(tmp_path, gaps, tilt):
    heights = np.cumsum([0, *gaps])
    for index, height in enumerate(heights.tolist()):
        plane = {"PixelData": np.full((32, 40), 1024 + 100 * height, np.uint16).tobytes()}
        ct_slice(tmp_path / f"{index}.dcm", index, ImagePositionPatient=[0, round(tilt * height, 6), height], **plane)
    scan = read_scan(tmp_path)
    places = np.arange(scan.shape[2]) * scan.affine[2, 2]
    # Slices within rounding of an even stack stay as they are.
    np.testing.assert_allclose(scan.array[0, 0, 0], 100 * places, atol=4 if scan.slice_positions else 50)
    assert places[-1] == pytest.approx(heights[-1]) and scan.affine[1, 2] == pytest.approx(-tilt * places[1], abs=1e-4)


@pytest.mark.parametrize("step", [2, 3])
def test_labels_with_a_plane_for_each_uneven_slice_follow_the_slices(tmp_path, step):
    for index, height in enumerate([0, 2, 4, 8, 12]):
        ct_slice(tmp_path / f"ct/{index}.dcm", index, ImagePositionPatient=[0, 0, height])
    scan, own = read_scan(tmp_path / "ct"), [0, 1, 2, 4, 6]
    assert scan.spacing[2] == 2 and np.array_equal(scan.array[0][..., own], HOUNSFIELD)
    drawn = (STORED.T % 3).astype(np.uint8)
    nib.save(nib.Nifti1Image(drawn, np.diag([-0.75, -0.5, step, 1])), tmp_path / "label.nii")
    values = read_labels(tmp_path / "label.nii", scan).values
    assert np.array_equal(values[..., own], drawn)
    write_mask(tmp_path / "mask.nii.gz", values, scan)
    assert np.array_equal(read_labels(tmp_path / "mask.nii.gz", scan).values, values)


def spect(path, step, kind="RECON TOMO", **attributes):
    detector = item(ImagePositionPatient=[1, 2, 3], ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
    stated = {"ImageType": ["ORIGINAL", "PRIMARY", kind, "EMISSION"], "DetectorInformationSequence": [detector]}
    stated |= {"PixelSpacing": [2, 3], "SpacingBetweenSlices": step, "SliceVector": [1, 2, 3, 4, 5]}
    return dicom(
        path, STORED, kind=uid.NuclearMedicineImageStorage, Modality="NM", NumberOfFrames=5, **stated, **attributes
    )


@pytest.mark.parametrize("step", [4, -4])
def test_spect_is_stacked_by_the_sign_of_its_step(tmp_path, step):
    scan = read_scan(spect(tmp_path / "a.dcm", step))
    plane = round((np.linalg.inv(scan.affine) @ [-1, -2, 3 + 3 * step, 1])[2])
    assert np.array_equal(scan.array[0, ..., plane], STORED[3].T) and scan.spacing == (3, 2, 4)
    with pytest.raises(UserError, match="projections"):
        read_scan(spect(tmp_path / "b.dcm", step, "TOMO"))


def test_one_slice_is_a_thin_volume_for_a_model_that_works_by_slices(series):
    model = {"spatial_dims": 3, "channels": 1, "hounsfield": False, "oriented": True}
    volume, slice_file = read_scan(series), series.parent / "slice.nii"
    nib.save(nib.Nifti1Image(volume.array[0, ..., :1], volume.affine), slice_file)
    for path in (ct_slice(series / "IM0", 0, SliceThickness=3), slice_file):
        scan = conform(read_scan(path), **model, by_slices=True)
        assert np.array_equal(scan.array, volume.array[..., :1]) and np.allclose(scan.affine, volume.affine)
        write_mask(mask := series.parent / f"mask{mask_suffix(scan)}", scan.array[0], scan)
        assert np.array_equal(read_labels(mask, scan).values, scan.array[0])
        with pytest.raises(UserError, match="is a 2D image"):
            conform(read_scan(path), **model)


def ultrasound(path, pixels=GREY, **attributes):
    return dicom(path, pixels, kind=uid.UltrasoundImageStorage, Modality="US", **attributes)


def test_ultrasound_is_a_picture_with_its_regions_spacing(tmp_path):
    def region(unit, x, y):
        return item(PhysicalUnitsXDirection=unit, PhysicalUnitsYDirection=3, PhysicalDeltaX=x, PhysicalDeltaY=y)

    scan = read_scan(ultrasound(tmp_path / "a", SequenceOfUltrasoundRegions=[region(3, 0.02, 0.01), region(4, 1, 1)]))
    assert np.array_equal(scan.array[0], GREY) and (scan.spacing, scan.unit) == ((0.1, 0.2), "mm")
    assert mask_suffix(scan) == ".png" and is_dicom_file(tmp_path / "a")
    assert read_scan(ultrasound(tmp_path / "b")).unit == "pixel"
    assert not is_dicom_series(tmp_path)


def test_colour_encodings_are_read_as_displayed(tmp_path):
    colour = np.full((32, 40, 3), (200, 90, 30), np.uint8)
    jpeg = {"syntax": uid.JPEGBaseline8Bit, "encoded": encode(colour, "JPEG", quality=100, subsampling="4:2:2")}
    palette = {}
    for name, level in zip(("Red", "Green", "Blue"), colour[0, 0].tolist(), strict=True):
        palette[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        palette[f"{name}PaletteColorLookupTableData"] = np.full(256, level * 257, "<u2").tobytes()
    luma = np.array(Image.fromarray(colour).convert("YCbCr"))
    for pixels, attributes, displayed in [
        (colour, {}, colour),
        (luma, {"PhotometricInterpretation": "YBR_FULL"}, colour),
        (colour, {"PhotometricInterpretation": "YBR_FULL_422", **jpeg}, colour),
        (GREY, {"PhotometricInterpretation": "PALETTE COLOR", **palette}, colour),
        (GREY, {"PhotometricInterpretation": "MONOCHROME1"}, 255 - GREY[..., None]),
    ]:
        scan = read_scan(ultrasound(tmp_path / "a.dcm", pixels, **attributes))
        np.testing.assert_allclose(np.moveaxis(scan.array, 0, -1).astype(int), displayed, atol=3)


def test_segmentation_objects_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"b\.dcm: is DICOM, but not an image"):
        read_scan(dicom(tmp_path / "b.dcm", GREY, Modality="SEG"))


def test_slices_of_different_series_are_independent_images(tmp_path):
    for index in range(3):
        ct_slice(tmp_path / f"{index}.dcm", index, SeriesInstanceUID=f"1.{index}")
    assert not is_dicom_series(tmp_path)


def test_threads_read_at_once_and_no_header_value_is_printed(series):
    for index in range(5):
        options = {"syntax": uid.JPEG2000Lossless, "encoded": encode(STORED[index], "JPEG2000", no_jp2=True)}
        path = ct_slice(series / f"IM{index}", index, SeriesInstanceUID="1.2.3.44", **options)
        path.write_bytes(path.read_bytes().replace(b"1.2.3.44", b"DOE^JANE"))  # an invalid value, which pydicom quotes
    script = f"""
import logging
from concurrent.futures import ThreadPoolExecutor
from monai_convformer.data.files import read_scan
logging.basicConfig(level=logging.INFO)
print({{scan.shape for scan in ThreadPoolExecutor(4).map(read_scan, [{str(series)!r}] * 8)}})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("{(40, 32, 5)}\n", "")
