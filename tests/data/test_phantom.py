import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from monai_convformer.data.layouts import find_dataset
from monai_convformer.data.phantom import write_phantom

VALUES = [205, 420, 500, 550, 600, 820, 850]


@pytest.fixture(scope="module")
def listing(tmp_path_factory):
    return find_dataset(write_phantom(tmp_path_factory.mktemp("phantom")))


@pytest.fixture(scope="module")
def scans(listing):
    volumes = [(nib.load(case.images[0]), nib.load(case.labels[0])) for case in listing.cases]
    assert all(np.array_equal(image.affine, label.affine) for image, label in volumes)
    return [(np.asarray(image.dataobj), np.asarray(label.dataobj), image.affine) for image, label in volumes]


def test_it_is_recognised_as_mmwhs(listing):
    assert (listing.layout, listing.problems) == ("mmwhs", ())
    assert [case.name for case in listing.cases] == [f"ct_train_{number}" for number in range(1001, 1021)]


def test_every_scan_has_hounsfield_units_and_seven_thick_structures(scans):
    for image, label, _ in scans:
        assert image.dtype == np.int16
        assert -1024 <= image.min() < -900 and image.max() > 300
        assert np.unique(label).tolist() == [0, *VALUES]
        assert all(ndimage.binary_erosion(label == value).sum() > 50 for value in VALUES)


def test_the_affine_puts_the_chambers_where_a_patient_has_them(scans):
    for _, label, affine in scans:
        at = {value: nib.affines.apply_affine(affine, np.argwhere(label == value).mean(0)) for value in VALUES}
        assert at[550][0] > at[500][0] + 30  # the right atrium is right of the left ventricle
        assert at[600][1] > at[420][1] + 20  # the right ventricle is in front of the left atrium
        assert at[820][2] > at[500][2] + 20  # the aorta is above the left ventricle


def test_scans_differ_in_grid_size_and_contrast(scans):
    assert len({image.shape for image, _, _ in scans}) > 5
    volumes = [(label == 500).sum() * abs(np.linalg.det(affine)) for _, label, affine in scans]
    assert max(volumes) > 1.3 * min(volumes)
    assert np.ptp([image[label == 500].mean() for image, label, _ in scans]) > 100


def test_no_intensity_interval_finds_a_structure(scans):
    image, label = (np.concatenate([scan[index].ravel() for scan in scans]) for index in (0, 1))
    edges = np.arange(-1030, 1000, 10)
    below = np.cumsum(np.histogram(image, edges)[0])
    for value in VALUES:
        hits = np.cumsum(np.histogram(image[label == value], edges)[0])
        dice = 2 * abs(hits - hits[:, None]) / (abs(below - below[:, None]) + hits[-1])
        assert dice.max() < (0.5 if value == 205 else 0.3)


def test_the_seed_alone_decides_a_case(tmp_path, scans):
    same, other = (write_phantom(tmp_path / str(seed), cases=1, seed=seed) for seed in (0, 1))
    name = "ct_train/ct_train_1001_image.nii.gz"
    assert np.array_equal(nib.load(same / name).dataobj, scans[0][0])
    assert not np.array_equal(nib.load(other / name).dataobj, scans[0][0])
