import tracemalloc
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageFilter

from monai_convformer.data.files import Labels, Scan, read_labels, read_scan, to_classes
from monai_convformer.utils.errors import UserError

AFFINE = np.diag([-1.0, -2.0, 3.0, 1.0])
CLASSES = np.zeros((6, 7, 8), np.uint8)
CLASSES[1:3, 2:4, 3:6], CLASSES[4, 4, 2:5] = 1, 2
VOLUME = Scan(CLASSES[None], AFFINE, True, "mm", Path("ct.nii"))
DISC = np.hypot(*np.ogrid[-30:34, -45:35]) < 20
PICTURE = Scan(DISC[None], np.eye(4), False, "pixel", Path("photo.png"))
RINGS = DISC.astype(np.uint8) + (np.hypot(*np.ogrid[-30:34, -45:35]) < 10)


def nifti(path, values, affine=AFFINE):
    nib.save(nib.Nifti1Image(values, affine, dtype=values.dtype), path)
    return path


def picture(path, pixels, **options):
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels.astype(np.uint8))).save(path, **options)
    return path


def slicer(path, layers, segments):
    """`segments` holds (name, layer, value); without the last two, as older versions of Slicer write them."""
    lines = [
        *("NRRD0004", "type: uchar", "dimension: 4", "space: left-posterior-superior", "encoding: raw"),
        f"sizes: {len(layers)} 6 7 8",
        *("space directions: none (1,0,0) (0,2,0) (0,0,3)", "kinds: list domain domain domain"),
        "space origin: (0,0,0)",
    ]
    for index, segment in enumerate(segments):
        lines += [f"Segment{index}_{k}:={v}" for k, v in zip(("Name", "Layer", "LabelValue"), segment, strict=False)]
    path.write_bytes("\n".join([*lines, "\n"]).encode() + np.array(layers, np.uint8).tobytes("F"))
    return path


def binary(path):
    return to_classes(read_labels(path, PICTURE), [0, 255], ["background", "lesion"], {}, True)


@given(
    stored=st.lists(st.integers(-300, 70000), min_size=4, max_size=4, unique=True),
    classes=arrays(np.uint8, CLASSES.shape, elements=st.integers(0, 3)),
    dtype=st.sampled_from(["i4", "i8", "f4", "f8"]),
)
def test_any_stored_values_give_their_classes_and_counts(tmp_path, stored, classes, dtype):
    values = np.array(stored)[classes]
    labels = read_labels(nifti(tmp_path / "a.nii", values.astype(dtype)), VOLUME)
    assert labels.counts == dict(zip(*np.unique(values, return_counts=True), strict=True))
    result = to_classes(labels, stored, "abcd", {}, False)
    assert result.dtype == np.uint8 and np.array_equal(result, classes)


def test_floats_are_rounded_only_when_nearly_whole(tmp_path):
    labels = read_labels(nifti(tmp_path / "a.nii", np.where(CLASSES, CLASSES - 0.004, np.nan)), VOLUME)
    assert labels.values.dtype == np.uint8 and np.array_equal(labels.values, CLASSES)
    with pytest.raises(UserError, match=r"a\.nii: .*not whole numbers, such as 0\.500"):
        read_labels(nifti(tmp_path / "a.nii", CLASSES / 2), VOLUME)


def test_aliases_and_unknown_values(tmp_path):
    labels = read_labels(nifti(tmp_path / "a.nii", np.array([0, 420, 421], np.int16)[CLASSES]), VOLUME)
    assert np.array_equal(to_classes(labels, [0, 420], "ab", {421: 420}, False), CLASSES > 0)
    for is_binary in (False, True):
        with pytest.raises(UserError, match=r"a\.nii: .*420, 421"):
            to_classes(labels, [0, 1], "ab", {}, is_binary)


def test_translating_makes_no_wide_copy():
    labels = Labels(np.zeros((200, 200, 100), np.int16, order="F"), {}, {0: 4_000_000}, Path("a.nii"))
    tracemalloc.start()
    to_classes(labels, [0, 850], "ab", {}, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * labels.values.size


def test_either_file_may_be_a_crop_of_the_other(tmp_path):
    whole = nib.Nifti1Image(CLASSES, AFFINE)
    nib.save(whole.slicer[1:5, 4:1:-1, 2:6], tmp_path / "crop.nii")
    nib.save(whole.slicer[:, :, 4:5], tmp_path / "slice.nii")
    assert np.array_equal(read_labels(tmp_path / "crop.nii", VOLUME).values, CLASSES)
    assert np.array_equal(read_labels(tmp_path / "slice.nii", VOLUME).values, CLASSES * (np.arange(8) == 4))
    crop = read_scan(tmp_path / "crop.nii")
    assert np.array_equal(read_labels(nifti(tmp_path / "whole.nii", CLASSES), crop).values, crop.array[0])


@pytest.mark.parametrize(
    "change",
    [
        nib.affines.from_matvec(np.eye(3), [1, 0, 0]),
        nib.affines.from_matvec(np.eye(3), [0, 0.5, 0]),
        np.diag([1, 1, 0.9, 1]),
        np.diag([-1, 1, 1, 1]),
        nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1)),
    ],
)
def test_another_geometry_is_refused(tmp_path, change):
    with pytest.raises(UserError, match=r"a\.nii: its grid .* is not that of ct\.nii"):
        read_labels(nifti(tmp_path / "a.nii", CLASSES, AFFINE @ change), VOLUME)


def test_a_label_saved_with_only_its_images_affine_fits(tmp_path):
    image = nib.Nifti1Image(CLASSES, np.eye(4))
    image.header.set_zooms((1.5, 1.5, 10))
    nib.save(image, tmp_path / "mri.nii")
    scan = read_scan(tmp_path / "mri.nii")
    assert scan.spacing == (1.5, 1.5, 10)
    assert np.array_equal(read_labels(nifti(tmp_path / "a.nii", CLASSES, np.eye(4)), scan).values, CLASSES)


def test_one_hot_volumes_and_mixed_formats_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.nii: holds 3 volumes"):
        read_labels(nifti(tmp_path / "a.nii", np.eye(3)[CLASSES]), VOLUME)
    with pytest.raises(UserError, match=r"a\.nii: cannot be laid on photo\.png"):
        read_labels(nifti(tmp_path / "a.nii", RINGS), PICTURE)


def test_masks_are_joined(tmp_path):
    paths = [nifti(tmp_path / f"{value}.nii", np.where(value == CLASSES, CLASSES, 0)) for value in (1, 2)]
    assert np.array_equal(read_labels([*paths, paths[0]], VOLUME).values, CLASSES)
    assert [*read_labels([paths[0], nifti(tmp_path / "3.nii", CLASSES * 3)], VOLUME).overlaps.values()] == [{1, 3}]
    masks = [picture(tmp_path / "a.png", DISC * 255), picture(tmp_path / "b.png", DISC[::-1, ::-1])]
    assert np.array_equal(binary(masks), DISC | DISC[::-1, ::-1])


def test_segments_are_matched_by_name_however_slicer_numbered_them(tmp_path):
    liver, spleen = CLASSES == 1, CLASSES == 2
    for paths in (
        slicer(tmp_path / "a.seg.nrrd", [liver * 2 + spleen], [("Milz ü", 0, 1), ("liver", 0, 2), ("unused", 0, 3)]),
        slicer(tmp_path / "layers.seg.nrrd", [spleen, liver], [("Milz ü", 0, 1), ("Liver", 1, 1)]),
        slicer(tmp_path / "old.seg.nrrd", [spleen, liver], [("Milz ü",), ("liver",)]),
        slicer(tmp_path / "unnamed.seg.nrrd", [CLASSES], [("Segment_1", 0, 1), ("Segment_2", 0, 2)]),
        [
            slicer(tmp_path / "b.seg.nrrd", [spleen], [("Milz ü", 0, 1)]),
            slicer(tmp_path / "c.seg.nrrd", [CLASSES], [("liver", 0, 1), ("Milz ü", 0, 2)]),
        ],
    ):
        classes = to_classes(read_labels(paths, VOLUME), [0, 1, 2], ["background", "liver", "Milz ü"], {}, False)
        assert np.array_equal(classes, CLASSES)


def test_segments_of_one_name_are_one_label(tmp_path):
    labels = read_labels(slicer(tmp_path / "a.seg.nrrd", [CLASSES], [("node", 0, 1), ("node", 0, 2)]), VOLUME)
    assert labels.names == {1: "node"} and np.array_equal(labels.values, CLASSES > 0)


def test_unknown_and_overlapping_segments_are_named(tmp_path):
    labels = read_labels(slicer(tmp_path / "a.seg.nrrd", [CLASSES == 1], [("spleen", 0, 1)]), VOLUME)
    with pytest.raises(UserError, match=r"a\.seg\.nrrd: has the segments 'spleen', but the task's are liver"):
        to_classes(labels, [0, 1], ["background", "liver"], {}, False)
    path = slicer(tmp_path / "b.seg.nrrd", [CLASSES > 0, CLASSES == 2], [("liver", 0, 1), ("tumour", 1, 1)])
    with pytest.raises(UserError, match=r"b\.seg\.nrrd: the labels 'liver' and 'tumour' overlap"):
        to_classes(read_labels(path, VOLUME), [0, 1, 2], ["background", "liver", "tumour"], {}, False)


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


@pytest.mark.parametrize(
    "pixels",
    [
        DISC,
        DISC * 128,
        Image.fromarray(DISC),
        DISC[..., None] * [0, 0, 255],
        DISC[..., None] * [0, 0, 0, 255],
        np.where(DISC[..., None], [255, 0, 0, 255], [255, 255, 255, 0]),
        paletted(DISC, [(0, 0, 0), (128, 0, 0)]),
        paletted(DISC, [(68, 1, 84), (253, 231, 37)]),
        paletted(~DISC, [(255, 255, 255), (0, 0, 0)]),
    ],
)
def test_every_spelling_of_a_binary_mask(tmp_path, pixels):
    assert np.array_equal(binary(picture(tmp_path / "a.png", pixels)), DISC)


@pytest.mark.parametrize("colour", [(255, 255, 255), (128, 128, 128), (255, 0, 0)])
@pytest.mark.parametrize("smear", ["jpeg 30", "jpeg 95", "jpeg as png", "blur", "halved"])
def test_smeared_masks_are_resolved_to_two_levels(tmp_path, smear, colour):
    mask = Image.fromarray((DISC[..., None] * colour).astype(np.uint8))
    path = tmp_path / "a.png"
    if smear == "blur":
        picture(path, mask.filter(ImageFilter.GaussianBlur(2)))
    elif smear == "halved":
        fine = np.hypot(*np.ogrid[-30.25:33.5:0.5, -45.25:34.5:0.5]) < 20
        picture(path, Image.fromarray((fine[..., None] * colour).astype(np.uint8)).reduce(2))
    elif smear == "jpeg as png":
        picture(path, Image.open(picture(tmp_path / "a.jpg", mask)))
    else:
        path = picture(tmp_path / "a.jpg", mask, quality=int(smear[-2:]))
    assert np.count_nonzero(binary(path) != DISC) < 0.03 * DISC.sum()


@pytest.mark.parametrize("levels", [(0, 1, 2), (0, 128, 255), (0, 1, 255), (0, 254, 255)])
def test_masks_of_several_classes_are_kept(tmp_path, levels):
    pixels = np.array(levels)[RINGS]
    assert np.array_equal(read_labels(picture(tmp_path / "a.png", pixels), PICTURE).values, pixels)


def test_thin_classes_are_not_taken_for_a_soft_edge(tmp_path):
    pixels = DISC * 255
    pixels[:, 2], pixels[:, 6], pixels[:, 10] = 60, 120, 180
    assert np.array_equal(read_labels(picture(tmp_path / "a.png", pixels), PICTURE).values, pixels)


def test_palette_and_colour_masks_keep_their_classes(tmp_path):
    colours = np.array([(0, 0, 0), (0, 0, 255), (255, 255, 255)])
    assert np.array_equal(read_labels(picture(tmp_path / "a.png", paletted(RINGS, colours)), PICTURE).values, RINGS)
    labels = read_labels(picture(tmp_path / "a.png", colours[RINGS]), PICTURE)
    assert np.array_equal(to_classes(labels, [0, 0x10000FF, 255], "abc", {}, False), RINGS)
    with pytest.raises(UserError, match="#0000ff"):
        to_classes(labels, [0, 255], "ab", {}, False)


@pytest.mark.parametrize(
    ("name", "pixels", "cause"),
    [
        ("a.jpg", np.array([0, 128, 255])[RINGS], "neither a binary mask nor flat classes"),
        ("a.jpg", np.random.default_rng(0).normal((200, 160, 140), 6, (*DISC.shape, 3)), "neither a binary mask"),
        ("a.png", np.random.default_rng(0).integers(0, 256, DISC.shape), "neither a binary mask nor flat classes"),
        ("a.png", np.kron(np.arange(128).reshape(8, 16), np.ones((8, 5)))[..., None] * [1, 0, 0], "superpixel"),
    ],
)
def test_pictures_that_are_not_masks_are_refused(tmp_path, name, pixels, cause):
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        read_labels(picture(tmp_path / name, pixels), PICTURE)
