"""The files for 3D Slicer and for DICOM viewers, read back by other libraries."""

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
from scipy.spatial.transform import Rotation

from monai_convformer.data.files import read_scan
from monai_convformer.data.files.dicom_seg import save_dicom_seg
from monai_convformer.data.files.slicer import save_slicer
from monai_convformer.utils.errors import UserError
from tests.data.files.test_dicom import GREY, STORED, ct_slice, dicom, item, spect

NAMES, COLOURS = ["Läsion", "a\nb:=c", "absent"], [(255, 0, 0), (0, 51, 255), (9, 9, 9)]
STUDY = {"StudyInstanceUID": "1.3", "FrameOfReferenceUID": "1.4"}


def classes_of(values):
    return (values % 3).astype(np.uint8)


def test_slicer_gets_the_voxels_their_place_names_and_colours(tmp_path):
    affine = nib.affines.from_matvec(Rotation.from_rotvec([1, 2, 0.5]).as_matrix() * [1, 2, -3], [7, 8, 9])
    classes = np.zeros((5, 6, 7), np.uint8)
    classes[1:3, 2:6, 4], classes[4, 0, :2] = 1, 2
    nib.save(nib.Nifti1Image(classes, affine), tmp_path / "a.nii")
    save_slicer(tmp_path / "a.seg.nrrd", classes, read_scan(tmp_path / "a.nii"), NAMES, COLOURS)
    found = pytest.importorskip("slicerio").read_segmentation(str(tmp_path / "a.seg.nrrd"))
    np.testing.assert_array_equal(found["voxels"], classes)
    np.testing.assert_allclose(np.diag([-1, -1, 1, 1]) @ found["ijkToLPS"], affine, atol=1e-5)
    assert [(part["labelValue"], part["color"], part["extent"]) for part in found["segments"][:2]] == [
        (1, [1, 0, 0], [1, 2, 2, 5, 4, 4]),
        (2, [0, 0.2, 1], [4, 4, 0, 0, 0, 1]),
    ]
    assert [part["name"] for part in found["segments"][1:]] == ["a b:=c", "absent"]
    assert (
        "Segment0_Name:=Läsion\n".encode() in (tmp_path / "a.seg.nrrd").read_bytes()
    )  # slicerio drops what is not ASCII


def segmentation_of(source, path):
    """A SEG whose classes follow from the stored pixels, so that each frame can be checked against its source."""
    scan = read_scan(source)
    save_dicom_seg(path, classes_of(scan.array[0] + 1024 * (not scan.is_picture)), scan, NAMES, COLOURS)
    return hd.seg.segread(path)


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (4, 3, 2, 1, 0), (2, 0, 4, 1, 3)])
def test_each_frame_of_a_dicom_seg_lies_on_its_own_slice(order, tmp_path):
    person = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Zoë", "SpacingBetweenSlices": -1}
    files = {index: ct_slice(tmp_path / f"ct/{name}.dcm", index, **STUDY, **person) for name, index in enumerate(order)}
    found = segmentation_of(tmp_path / "ct", tmp_path / "seg.dcm")
    uids = [pydicom.dcmread(files[index]).SOPInstanceUID for index in range(5)]
    np.testing.assert_array_equal(found.get_pixels_by_source_instance(uids, combine_segments=True), classes_of(STORED))
    volume = found.get_volume(combine_segments=True).to_patient_orientation("HPL")
    np.testing.assert_array_equal(volume.array, classes_of(STORED))
    np.testing.assert_allclose([*volume.position, *volume.spacing], [1, 2, 0, 3, 0.5, 0.75])
    assert [part.SegmentLabel for part in found.SegmentSequence] == ["Läsion", "a b:=c", "absent"]
    assert (found.PatientName, found.StudyInstanceUID, found.FrameOfReferenceUID) == ("Müller^Zoë", "1.3", "1.4")


def test_the_frames_of_an_enhanced_file_keep_their_numbers(tmp_path):
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.75], SliceThickness=3)],
        PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024)],
    )
    frames = [item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, 3 * z])]) for z in (2, 0, 4, 1, 3)]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
    kind = pydicom.uid.EnhancedCTImageStorage
    source = dicom(tmp_path / "a.dcm", STORED, kind=kind, Modality="CT", NumberOfFrames=5, **groups, **STUDY)
    found, uid = segmentation_of(source, tmp_path / "seg.dcm"), pydicom.dcmread(source).SOPInstanceUID
    pixels = found.get_pixels_by_source_frame(uid, range(1, 6), combine_segments=True)
    np.testing.assert_array_equal(pixels, classes_of(STORED))


def test_a_single_frame_gets_a_seg_and_a_bare_header_is_named(tmp_path):
    source = dicom(tmp_path / "us.dcm", GREY, kind=pydicom.uid.UltrasoundImageStorage, Modality="US")
    found, uid = segmentation_of(source, tmp_path / "seg.dcm"), pydicom.dcmread(source).SOPInstanceUID
    np.testing.assert_array_equal(
        found.get_pixels_by_source_instance([uid], combine_segments=True)[0], classes_of(GREY)
    )
    with pytest.raises(UserError, match=r"bare\.dcm: its header lacks Modality"):
        segmentation_of(dicom(tmp_path / "bare.dcm", GREY), tmp_path / "seg.dcm")


def test_a_radiographs_seg_is_read_back(tmp_path):
    kind = pydicom.uid.DigitalXRayImageStorageForPresentation
    source = dicom(tmp_path / "a.dcm", GREY, kind=kind, Modality="DX", PixelSpacing=[0.1, 0.2])
    found, uid = segmentation_of(source, tmp_path / "seg.dcm"), pydicom.dcmread(source).SOPInstanceUID
    np.testing.assert_array_equal(
        found.get_pixels_by_source_instance([uid], combine_segments=True)[0], classes_of(GREY)
    )


def test_an_uneven_series_gets_the_planes_of_its_own_slices(tmp_path):
    places = enumerate([0, 2, 4, 8, 12])
    files = [ct_slice(tmp_path / f"ct/{i}.dcm", i, ImagePositionPatient=[0, 0, -z], **STUDY) for i, z in places]
    found = segmentation_of(tmp_path / "ct", tmp_path / "seg.dcm")
    uids = [pydicom.dcmread(file).SOPInstanceUID for file in files]
    np.testing.assert_array_equal(found.get_pixels_by_source_instance(uids, combine_segments=True), classes_of(STORED))


def test_spect_gets_a_seg_in_its_place(tmp_path):
    source = spect(tmp_path / "a.dcm", -4, RescaleIntercept=-1024, **STUDY)
    volume = (
        segmentation_of(source, tmp_path / "seg.dcm").get_volume(combine_segments=True).to_patient_orientation("FPL")
    )
    np.testing.assert_array_equal(volume.array, classes_of(STORED))
    np.testing.assert_allclose([*volume.position, *volume.spacing], [1, 2, 3, 4, 2, 3])


def test_an_empty_mask_of_an_anonymised_series_is_written_with_a_warning(tmp_path, caplog):
    for index in range(3):
        ct_slice(tmp_path / f"ct/{index}.dcm", index, SeriesInstanceUID="", PatientName=None)
    scan = read_scan(tmp_path / "ct")
    save_dicom_seg(tmp_path / "seg.dcm", np.zeros(scan.shape, np.uint8), scan, NAMES, COLOURS)
    assert not hd.seg.segread(tmp_path / "seg.dcm").pixel_array.any()
    assert "has no StudyInstanceUID, SeriesInstanceUID, FrameOfReferenceUID" in caplog.text
