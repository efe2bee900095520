import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer.data.layouts import find_dataset
from monai_convformer.data.outputs import OutputFolder
from monai_convformer.utils.errors import UserError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def files(case, root):
    return tuple("+".join(Path(p).relative_to(root).as_posix() for p in paths) for paths in (case.images, case.labels))


def build(root, cases):
    return touch(root, *(name for case in cases for text in case[:2] for name in text.split("+")))


ISIC = "ISIC-2017_{0}_Data/ISIC_{1}.jpg", "ISIC-2017_{0}_Part1_GroundTruth/ISIC_{1}_segmentation.png"
BRATS = "+".join(f"{{0}}/{{1}}/{{1}}_{modality}.nii.gz" for modality in ("flair", "t1", "t1ce", "t2"))

# layout, cases as (images, masks, name, split, group), files that belong to no case
LAYOUTS = {
    "mmwhs": (
        "mmwhs",
        [
            (
                "ct_train/ct_train_1001_image.nii.gz",
                "ct_train/ct_train_1001_label.nii.gz",
                "ct_train_1001",
                "train",
                None,
            )
        ],
        [
            "ct_test/ct_test_2001_image.nii.gz",
            "ct_test/ct_test_2001_label_encrypt_1mm.nii.gz",
            "mr_train/mr_train_1001_image.nii.gz",
            "mr_train/mr_train_1001_label.nii.gz",
        ],
    ),
    "mmwhs without its CT": (
        "mmwhs-mr",
        [
            (
                "mr_train/mr_train_1001_image.nii.gz",
                "mr_train/mr_train_1001_label.nii.gz",
                "mr_train_1001",
                "train",
                None,
            )
        ],
        ["mr_test/mr_test_2001_image.nii.gz"],
    ),
    "isic 2017": (
        "isic",
        [
            (*(name.format(folder, number) for name in ISIC), f"ISIC_{number}", split, None)
            for folder, number, split in [
                ("Training", "0000000", "train"),
                ("Validation", "0000001", "val"),
                ("Test_v2", "0000002", "test"),
            ]
        ],
        ["ISIC-2017_Training_Data/ISIC_0000000_superpixels.png", "ISIC-2017_Training_Data/metadata.csv"],
    ),
    "isic 2018, one archive unpacked inside a folder of its own name": (
        "isic",
        [
            (
                "ISIC2018_Task1-2_Training_Input/ISIC2018_Task1-2_Training_Input/ISIC_0000000.jpg",
                "ISIC2018_Task1_Training_GroundTruth/ISIC_0000000_segmentation.png",
                "ISIC_0000000",
                "train",
                None,
            )
        ],
        ["ISIC2018_Task1_Training_GroundTruth/LICENSE.txt"],
    ),
    "decathlon": (
        "decathlon",
        [
            ("imagesTr/la_003.nii.gz", "labelsTr/la_003.nii.gz", "la_003", "train", None),
            ("imagesTr/seg_004.nii.gz", "labelsTr/seg_004.nii.gz", "seg_004", "train", None),
        ],
        ["imagesTr/._la_003.nii.gz", "imagesTs/la_001.nii.gz"],
    ),
    "nnunet": (
        "nnunet",
        [("imagesTr/a_0001_0000.nrrd+imagesTr/a_0001_0001.nrrd", "labelsTr/a_0001.nrrd", "a_0001", "train", None)],
        [],
    ),
    "busi": (
        "busi",
        [
            ("benign/benign (1).png", "benign/benign (1)_mask.png", "benign/benign (1)", None, None),
            (
                "normal/normal (1).png",
                "normal/normal (1)_mask.png+normal/normal (1)_mask_1.png",
                "normal/normal (1)",
                None,
                None,
            ),
        ],
        ["benign/Thumbs.db"],
    ),
    "acdc": (
        "folders",
        [
            (f"{folder}/{p}/{p}_{f}.nii.gz", f"{folder}/{p}/{p}_{f}_gt.nii.gz", f"{p}/{p}_{f}", split, p)
            for folder, split, p in [("training", "train", "patient001"), ("testing", "test", "patient101")]
            for f in ("frame01", "frame12")
        ],
        ["training/patient001/patient001_4d.nii.gz", "training/patient001/Info.cfg"],
    ),
    "brats": (
        "folders",
        [
            (BRATS.format(grade, p), f"{grade}/{p}/{p}_seg.nii.gz", f"{grade}/{p}", None, p.lower())
            for grade, p in [("HGG", "Brats18_2013_2_1"), ("LGG", "Brats18_2013_0_1")]
        ],
        [],
    ),
    "a folder per patient": (
        "folders",
        [
            ("p1/image.nii.gz", "p1/label.nii.gz", "p1", None, "p1"),
            ("p2/ct.nii.gz", "p2/p2_seg.nii.gz", "p2", None, "p2"),
            ("p3/venous.nrrd", "p3/Segmentation.seg.nrrd", "p3/venous", None, "p3"),
            ("p4/visit1/imaging.mha", "p4/visit1/mask.mha", "p4/visit1", None, "p4"),
            ("scan_5/image.nii", "scan_5/gt.nii", "scan_5", None, "scan_5"),
        ],
        [],
    ),
    "numbers that start again in each split": (
        "folders",
        [
            (f"{s}/{n}/image.nii", f"{s}/{n}/label.nii", f"{s}/{n}", s, f"{s}/{n}")
            for s in ("test", "train")
            for n in range(5)
        ],
        [],
    ),
    "image sizes and classes are not patients": (
        "folders",
        [
            (f"{s}/px256/{c}/{s}.png", f"{s}/px256/{c}/{s}_gt.png", f"px256/{c}/{s}", s, None)
            for s in ("test", "train")
            for c in "01"
        ],
        [],
    ),
    "sites are not patients": (
        "folders",
        [(f"{s}/images/a.png", f"{s}/masks/a.png", f"{s}/a", None, None) for s in map("site{}".format, range(5))],
        [],
    ),
    "splits inside roles, upper case": (
        "folders",
        [
            ("Images/Train/a.JPG", "Masks/Train/A.PNG", "a", "train", None),
            ("Images/Valid/b.TIF", "Masks/Valid/b_MASK.PNG", "b", "val", None),
        ],
        ["unlabeled/c.png"],
    ),
    "role words in front": (
        "folders",
        [
            ("img/img0001.nii.gz", "label/label0001.nii.gz", "img0001", None, None),
            ("volume-1.nii", "segmentation-1.nii", "volume-1", None, None),
        ],
        [],
    ),
    "role words in the middle": (
        "folders",
        [(f"us_img_{n}.png", f"us_mask_{n}.png", f"us_img_{n}", None, None) for n in (1, 2)],
        [],
    ),
    "an image folder of any name": ("folders", [("CXR_png/a.png", "masks/a_mask.png", "CXR_png/a", None, None)], []),
    "a mask folder named for its structure": ("folders", [("images/a.png", "lung_masks/a.png", "a", None, None)], []),
    "one mask folder for all splits": (
        "folders",
        [("train/a.png", "masks/a.png", "a", "train", None), ("test/b.png", "masks/b.png", "b", "test", None)],
        [],
    ),
}


@pytest.mark.parametrize("wrapping", [".", "my_test_data/Dataset_with_GT"])
@pytest.mark.parametrize("kind", LAYOUTS)
def test_layouts_pair_as_downloaded(tmp_path, kind, wrapping):
    layout, cases, others = LAYOUTS[kind]
    root = touch(build(tmp_path / wrapping, cases), *others)
    touch(tmp_path, ".DS_Store", "__MACOSX/images/a.png")
    listing = find_dataset(tmp_path)
    assert (listing.layout, listing.problems) == (layout, ())
    assert [(*files(c, root), c.name, c.split, c.group) for c in listing.cases] == sorted(cases, key=lambda c: c[2])


def test_notes_say_what_was_left_out_or_joined(tmp_path):
    notes = []
    for kind in ("mmwhs", "acdc", "busi"):
        _, cases, others = LAYOUTS[kind]
        notes += find_dataset(touch(build(tmp_path / kind, cases), *others)).notes
    for name in ("ct_test_2001_image", "mr_train_1001_image", "patient001_4d", "normal (1)_mask_1"):
        assert name in " ".join(notes)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("images/a.png masks/a.png", "images/b.png masks/c.png"),
        ("images/a.png masks/a.png", "images/b.png images/b.jpg masks/b.png"),
        ("images/a.png masks/a.png", "images/b.png masks/b.png masks/b.tif"),
        ("a.png a_mask.png", "b.png b_mask.png b_seg.png"),
        ("a.png a_mask.png", "b.png b_mask.png b_kidney_mask.png"),
        ("a.png a_mask.png", "b.png b_mask_rater1.png b_mask_rater2.png"),
        ("", "images/a.png images/b.png liver_masks/a.png kidney_masks/b.png"),
        ("", "images/a.png masks/reader_1/a.png masks/reader_2/a.png"),
        ("p0/image.nii p0/label.nii", "p1/image.nii p1/label_1.nii p1/label_2.nii"),
        ("p0/image.nii p0/label.nii", "p1/ed.nii p1/es.nii p1/label.nii"),
        ("", "p1/ct.nii p1/label.nii p1/ct_seg.nii"),
        ("", "p1/frame.png p2/frame_mask.png"),
        ("", "train/images/a.png val/masks/a.png"),
        ("train/a.png train/a_mask.png test/b.png test/b_mask.png", "test/c.png"),
        ("a/t1.nii a/t2.nii a/seg.nii b/t1.nii b/t2.nii b/seg.nii c/seg.nii", "c/t1.nii c/flair.nii"),
        ("images/a_0000.nii images/a_0001.nii labels/a.nii labels/b.nii", "images/b_0001.nii"),
        ("train/patient1_a_gt.png test/patient1_b_gt.png", "train/patient1_a.png test/patient1_b.png"),
    ],
)
def test_every_doubtful_file_is_named_and_no_other(tmp_path, good, bad):
    listing = find_dataset(touch(tmp_path, *good.split(), *bad.split()))
    words = {word.strip(",.:;()") for problem in listing.problems for word in problem.split()}
    assert words & {*good.split(), *bad.split()} == set(bad.split())


@given(
    st.dictionaries(st.text("ab01_", min_size=1, max_size=4), st.sampled_from(["image", "mask", "both"]), max_size=8),
    st.sampled_from([("images/{}.png", "masks/{}.png"), ("{}.jpg", "{}_gt.png"), ("{}/image.nii", "{}/label.nii")]),
)
def test_missing_files_never_shift_the_pairs(tmp_path_factory, present, patterns):
    root = tmp_path_factory.mktemp("pairs")
    present = {f"x{name}x": has for name, has in present.items()} | {"y": "both", "z": "both"}
    for name, has in present.items():
        touch(
            root,
            *(p.format(name) for p, role in zip(patterns, ("image", "mask"), strict=True) if has in (role, "both")),
        )
    listing = find_dataset(root)
    whole = {name: tuple(p.format(name) for p in patterns) for name, has in present.items() if has == "both"}
    assert {case.name: files(case, root) for case in listing.cases} == whole
    assert all(name in " ".join(listing.problems) for name in present.keys() - whole)
    assert bool(listing.problems) == (len(whole) < len(present))


def labelled(root, stems):
    return find_dataset(touch(root, *(f"{stem}{ending}.png" for stem in stems.split() for ending in ("", "_mask"))))


def each(pattern, numbers):
    return "".join(f"{pattern.format(number)} " for number in numbers)


@pytest.mark.parametrize(
    ("stems", "groups"),
    [
        ("ED_patient01 ES_Patient01 ES_patient02", "patient01 patient01 patient02"),
        ("slice003_patient01 slice004_patient01", "patient01 patient01"),
        ("cohort1/p001/a cohort1/p001/b cohort2/p002/a", "p001 p001 p002"),
        (each("ward1/k{}/a", range(5)) + "ward2/k5/a", each("k{}", range(6))),
        ("case0005_slice012 case0005_slice013 case0006_slice012", "case0005 case0005 case0006"),
        ("P001_ED P001_ES P002_ED", "p001 p001 p002"),
        ("case2001/a case2001/b case2002/a", "case2001 case2001 case2002"),
        (each("k{}/a", range(1978, 1983)), each("k{}", range(1978, 1983))),
        (each("k{0}/case_{0}", range(5)), each("k{}", range(5))),
        (each("ISIC{}/a", range(2016, 2021)), "- - - - -"),
        ("p53_1 p53_2", "- -"),
        ("ID_0a1 ID_1b2 a_p1 a_p2", "- - - -"),
    ],
)
def test_patients_are_read_from_names(tmp_path, stems, groups):
    assert [case.group or "-" for case in labelled(tmp_path, stems).cases] == groups.split()


@pytest.mark.parametrize(
    ("train", "test", "leaks"),
    [
        ("patient1/a patient2/a patient4/a", "patient1/a patient2/a", 0),
        ("case1 case2", "case1", 0),
        (each("p{}/a", range(1, 7)), "p1/b p2/b", 0),
        ("cohort1/p007/a", "cohort2/p007/a", 0),
        ("leeds_patient7", "york_patient7", 0),
        ("patient7_siteA", "patient7_siteB", 0),
        ("patient1/a patient2/a patient3/a", "patient2/a", 1),
        ("patient1/a patient2/a patient3/a", "patient1/a patient9/a", 1),
        ("ED_patient7", "ES_patient7", 1),
        (each("slice1_case{}", range(3)), each("slice2_case{}", range(3)), 3),
    ],
)
@pytest.mark.parametrize("separator", "/_")
def test_a_number_in_two_splits_is_refused_unless_it_may_be_two_people(tmp_path, train, test, leaks, separator):
    separator = "/" if "/" in train else separator
    stems = each(f"train{separator}{{}}", train.split()) + each(f"test{separator}{{}}", test.split())
    listing = labelled(tmp_path, stems)
    assert len(listing.problems) == leaks
    assert "'patient' column" in (listing.problems or listing.notes)[-1]


@pytest.mark.parametrize(
    ("stems", "splits"),
    [
        ("other test_001 train_001 val001", [None, "test", "train", "val"]),
        ("contest_1 test_1 test_2", [None, None, None]),
        ("train/test_1 val/train_1", ["train", "val"]),
    ],
)
def test_file_names_give_the_splits_where_folders_do_not(tmp_path, stems, splits):
    assert [case.split for case in labelled(tmp_path, stems).cases] == splits


def test_images_named_for_a_split_without_masks_are_left_out(tmp_path):
    listing = find_dataset(touch(tmp_path, "images/train_1.png", "masks/train_1.png", "images/test_1.png"))
    assert ([case.name for case in listing.cases], listing.problems) == (["train_1"], ())


@pytest.mark.parametrize(("output", "inside"), [("scans", ""), (".", "scans/")])
def test_predictions_are_masks_only_once_corrected(tmp_path, output, inside):
    root = touch(tmp_path / "scans", "a.png", "b.png", "c.png")
    for name in "abc":
        with OutputFolder(tmp_path / output).writing(f"{inside}{name}_seg.png") as partial:
            partial.write_text("predicted")
    with pytest.raises(UserError, match=r"no masks.*a_seg.png and 2 more"):
        find_dataset(root)
    (root / "b_seg.png").write_text("corrected")
    listing = find_dataset(touch(root, "a_mask.png"))
    assert [files(case, root) for case in listing.cases] == [("a.png", "a_mask.png"), ("b.png", "b_seg.png")]
    assert listing.problems == ()
    assert [note.split(":")[0] for note in listing.notes] == ["Left out a_seg.png and 1 more", "Left out c.png"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    store = touch(tmp_path / "store", "pictures/a.png", "blob")
    root = touch(tmp_path / "data", "masks/.keep")
    (root / "images").symlink_to(store / "pictures")
    (root / "masks/a.png").symlink_to(store / "blob")
    (root / "masks/loop").symlink_to(root)
    listing = find_dataset(root)
    assert ([files(case, root) for case in listing.cases], listing.problems) == ([("images/a.png", "masks/a.png")], ())
    (store / "blob").unlink()
    assert find_dataset(root).problems == ("masks/a.png: a link to a missing file.",)


@pytest.mark.parametrize(
    ("names", "words"),
    [([], "does not exist"), (["notes.txt"], "no images"), (["a.png"], "no masks"), (["a_mask.png"], "only masks")],
)
def test_a_folder_without_a_dataset_is_named_with_what_was_looked_for(tmp_path, names, words):
    with pytest.raises(UserError, match=words) as error:
        find_dataset(touch(tmp_path / "mine", *names))
    assert str(tmp_path / "mine") in str(error.value) and "_mask" in str(error.value)


def described(root, **description):
    (root / "dataset.json").write_text(json.dumps(description))
    return root


def test_the_decathlon_list_decides_training_but_not_labelled_tests(tmp_path):
    root = touch(
        tmp_path / "Task",
        *(f"{role}{name}.nii.gz" for role in ("images", "labels") for name in ("Tr/a", "Tr/b", "Ts/c")),
    )
    training = [{"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"} for name in ("a", "gone")]
    labels = {"1": "liver", "0": "background"}
    described(root, modality={"0": "CT"}, labels=labels, training=training, test=["./imagesTs/c.nii.gz"])
    listing = find_dataset(tmp_path)
    assert [(case.name, case.split) for case in listing.cases] == [("a", "train"), ("c", "test")]
    assert (listing.layout, listing.modalities, listing.label_names) == (
        "decathlon",
        ("CT",),
        {0: "background", 1: "liver"},
    )
    assert len(listing.problems) == 2 and all("gone.nii.gz does not exist" in problem for problem in listing.problems)
    assert "imagesTr/b.nii.gz" in listing.notes[0]
    assert find_dataset(root / "dataset.json").cases == listing.cases


V1 = {
    "modality": {"1": "ADC", "0": "T2"},
    "labels": {"0": "background", "1": "gland"},
    "training": [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}],
}
V2 = {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "gland": 1}, "numTraining": 1}
CHANNELS = ("imagesTr/a_0000.nii.gz+imagesTr/a_0001.nii.gz", "labelsTr/a.nii.gz")


@pytest.mark.parametrize("description", [V1, V2])
def test_both_versions_of_nnunet(tmp_path, description):
    listing = find_dataset(described(build(tmp_path, [CHANNELS]), **description))
    assert [(case.name, files(case, tmp_path)) for case in listing.cases] == [("a", CHANNELS)]
    assert (listing.layout, listing.modalities, listing.problems) == ("nnunet", ("T2", "ADC"), ())
    assert listing.label_names == {0: "background", 1: "gland"}
    (tmp_path / "imagesTr/a_0001.nii.gz").unlink()
    assert "a_0000.nii.gz" in find_dataset(tmp_path).problems[0]


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ({"background": 0, "whole tumour": [1, 2], "ignore": 2}, "'whole tumour' holds the value of 'ignore'"),
        ({"a": 1, "b": 1}, "'b' needs a whole number"),
        ("liver", "should be an object"),
    ],
)
def test_labels_that_cannot_be_trained_on_are_refused(tmp_path, labels, words):
    with pytest.raises(UserError, match=f"dataset.json.*{words}"):
        find_dataset(described(build(tmp_path, [CHANNELS]), labels=labels))


@pytest.mark.parametrize("order", [{"regions_class_order": [1, 2, 3]}, {}])
def test_regions_and_the_ignore_label_are_listed(tmp_path, order):
    labels = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3, "ignore": 4}
    listing = find_dataset(described(build(tmp_path, [CHANNELS]), labels=labels, **order))
    assert listing.regions == {"whole": (1, 2, 3), "core": (2, 3), "enhancing": (3,)}
    assert (listing.label_names, listing.ignore) == ({0: "background", 1: "whole", 2: "core", 3: "enhancing"}, (4,))
    listing = find_dataset(described(tmp_path, labels={"background": 0, "a": [1], "ignore": 2}))
    assert (listing.label_names, listing.regions, listing.ignore) == ({0: "background", 1: "a"}, {}, (2,))


def test_a_folder_of_several_datasets_is_refused(tmp_path):
    for name in ("Dataset001_A", "Dataset002_B"):
        described(build(tmp_path / name, [CHANNELS]), **V2)
    with pytest.raises(UserError, match=r"several datasets.*Dataset002_B"):
        find_dataset(tmp_path)


def test_a_dicom_series_is_one_image(tmp_path, shared):
    for folder in ("p1/DICOM", "p2", "p3/1.2.840.1"):
        shutil.copytree(shared / "cases/dicom_clean/series", tmp_path / folder, copy_function=shutil.copyfile)
        (tmp_path / folder).chmod(0o755)
    listing = find_dataset(touch(tmp_path, "p1/label.nii.gz", "p2/label.nii.gz", "p3/label.nii.gz"))
    assert listing.problems == ()
    assert [files(case, tmp_path)[0] for case in listing.cases] == ["p1/DICOM", "p2", "p3/1.2.840.1"]


@pytest.mark.parametrize(
    ("name", "layout", "counts"),
    [
        ("isic2017", "isic", {"train": 2000, "val": 150, "test": 600}),
        ("isic2017-full-size", "isic", {"train": 11}),
        ("acdc", "folders", {"train": 80, "test": 19}),
        ("hippocampus", "decathlon", {"train": 168, "test": 39}),
        ("busi", "busi", {"train": 137, "test": 100}),
    ],
)
def test_real_datasets(shared, name, layout, counts):
    listing = find_dataset(shared / "data" / name)
    assert (listing.layout, Counter(case.split for case in listing.cases), listing.problems) == (layout, counts, ())
    assert all(label.name.startswith(case.name) for case in listing.cases for label in case.labels)
