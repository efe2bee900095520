"""Who is who, and the folds that a dataset gives, from names and lists alone."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer.data.layouts import find_dataset
from monai_convformer.data.layouts.series import series_by_name
from tests.data.test_layouts import described, labelled, touch

PEOPLE = ["anna", "ben", "cleo", "dev", "eli", "fay"]
NAMINGS = [
    "liver_{scan}_slice_{part:03}",
    "volume-{scan}_slice_{part}",
    "video{scan:02}_frame{part:04}",
    "scan{scan}_z{part:03}",
    "img_{scan}_{part}",
    "{scan}-{part}",
    "{scan}({part})",
    "{scan:03}_{part}HC",
    "slice{part}_liver{scan}",
    "slide{scan}_x{part}00_y{scan}{part}0",
    "slide{scan}_p{part:02}",
    "TCGA_CS_49{scan}1_1996090{scan}_{part}",
    "site1_{scan}_visit{part}",
    "{person}_{part:03}",
    "{person}/{part:03}",
    "{person}Tile{part}",
    "seq_{scan}/{scan}{part}",
    "{person}_jpg.rf.{part:031}{scan}",
    "{scan}_rot{part}0_flipped",
    "1.2.840.{scan}7.{scan}{part}",
]


@pytest.mark.parametrize("naming", NAMINGS)
def test_the_parts_of_a_scan_are_one_group(tmp_path, naming):
    scans = [[naming.format(scan=n, person=person, part=part) for part in range(4)] for n, person in enumerate(PEOPLE)]
    group = {case.name: case.group for case in labelled(tmp_path, " ".join(" ".join(scan) for scan in scans)).cases}
    groups = [{group[name] for name in scan} for scan in scans]
    assert [*map(len, groups)] == [1] * 6 and len(set.union(*groups) - {None}) == 6


def test_a_single_repeat_is_found_among_many_scans():
    series = series_by_name([*(f"{number:03}_HC" for number in range(20)), "010_2HC"], pictures=True)
    assert series[10] == series[-1] and len(set(series)) == 20


@pytest.mark.parametrize(
    "naming",
    [
        "ISIC_{0:07}",
        "{2}_{0}",
        "{1}_{0}",
        "site{3}_{0}",
        "frame_{0}",
        "201{3}_{0}",
        "CHNCXR_{0:04}_{1}",
        "x{3}k{0}q{0}",
    ],
)
def test_classes_sites_and_counters_are_no_scans(naming):
    names = [naming.format(n, n % 2, ["benign", "malignant", "normal"][n % 3], n % 6) for n in range(60)]
    keys = [series.key for series in series_by_name(names, pictures=True) if series]
    assert len(keys) == len(set(keys))


@given(st.lists(st.text("ab01_/xz (", max_size=8), max_size=12), st.booleans())
def test_groups_do_not_depend_on_the_order_of_names(names, pictures):
    assert series_by_name(names[::-1], pictures) == series_by_name(names, pictures)[::-1]


def test_a_given_split_that_deals_out_slices_is_refused_and_one_of_classes_is_not(tmp_path):
    def dealt(folder, naming):
        stems = [
            f"{'test' if part else 'train'}/{naming.format(n, part, name)}"
            for n, name in enumerate(PEOPLE)
            for part in range(2)
        ]
        return labelled(tmp_path / folder, " ".join(stems)).problems

    assert "same holds for 5 more" in dealt("slices", "liver_{0}_slice_{1}")[0] and not dealt("classes", "{2}_{1}")


def listed(root, header, *cells):
    touch(root, *(f"{folder}/{name}.png" for folder in "xy" for name in "abcdef"))
    lines = [f"x/{name}.png,y/{name}.png,{own}" for name, own in zip("abcdef", cells, strict=False)]
    (root / "list.csv").write_text("\n".join([f"image,label,{header}", *lines]))
    return find_dataset(root / "list.csv")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("P017", "p017"),
        ("P-017", "p 17"),
        ("017", "17.0"),
        ("1017", "1,017"),
        ("1017", "1.017E+03"),
        ("Zoë", "ZOE\u0308"),
    ],
)
def test_spellings_of_a_patient_are_one(tmp_path, one, other):
    assert "One patient" in listed(tmp_path, "split,patient", f"train,{one}", f'test,"{other}"').problems[0]
    assert not listed(tmp_path, "split,patient", f"train,{one}1", f'test,"{other}"').problems


@pytest.mark.parametrize("cell", ["NaN", "n/a", "#N/A", "#DIV/0!"])
def test_a_missing_value_is_no_patient(tmp_path, cell):
    listing = listed(tmp_path, "split,patient", f"train,{cell}", f"test,{cell}", "test,1")
    assert not listing.problems and "no patient is given" in listing.notes[0]


def validated(listing):
    assert listing.problems == listing.folds.problems == ()
    return {number: "".join(sorted(fold.val)) for number, fold in listing.folds.by_number.items()}


@pytest.mark.parametrize("header", ["fold", "Fold ID", "kfold", "cv_fold"])
def test_a_fold_column_keeps_its_own_numbers(tmp_path, header):
    listing = listed(tmp_path, header, "1", "2.0", "Fold 1", "-1", "", "test")
    assert validated(listing) == {1: "ac", 2: "b"}
    assert listing.folds.by_number[1].train == {*"bde"}
    assert "line 2: the fold 'first'" in listed(tmp_path, header, "first").problems[0]


def test_folds_that_split_a_patient_are_named(tmp_path):
    problems = listed(tmp_path, "fold,patient", "0,P1", "1,p1", "1,p2").folds.problems
    assert "list.csv: fold 0 has one patient in train (x/b.png) and val (x/a.png)" in problems[0]


def test_a_datalists_folds(tmp_path):
    touch(tmp_path, *(f"{folder}/{name}.png" for folder in "xy" for name in "abc"))
    rows = [{"image": f"x/{name}.png", "label": f"y/{name}.png", "fold": n % 2} for n, name in enumerate("abc")]
    (tmp_path / "list.json").write_text(json.dumps({"training": rows}))
    assert validated(find_dataset(tmp_path / "list.json")) == {0: "ac", 1: "b"}


@pytest.mark.parametrize("place", ["nnUNet_raw", "nnUNet_preprocessed", "elsewhere"])
def test_nnunets_splits_are_found(tmp_path, monkeypatch, place):
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "elsewhere"))
    files = (pattern.format(name) for name in "abc" for pattern in ("imagesTr/{}_0000.nii", "labelsTr/{}.nii"))
    root = touch(tmp_path / "nnUNet_raw/Dataset001_A", *files)
    path = touch(tmp_path / place / root.name, "splits_final.json") / "splits_final.json"
    path.write_text(json.dumps([{"train": ["a"], "val": ["b"]}, {"train": ["a", "b"], "val": ["c"]}]))
    assert validated(find_dataset(root)) == {0: "b", 1: "c"}
    for content, words in [
        ([{"train": ["a"], "val": ["z"]}], "training cases: z"),
        ([{"train": ["a"], "val": ["a"]}], "one patient"),
        ([{"train": ["a"], "val": []}], "no case to validate on"),
        ({"train": ["a"]}, "list of folds"),
    ]:
        path.write_text(json.dumps(content))
        assert words in find_dataset(root).folds.problems[0]


def test_nnunets_dataset_key_lists_files_that_lie_anywhere(tmp_path):
    touch(tmp_path, *(f"store/{name}/{file}.nii" for name in "ab" for file in ("late", "early", "drawn")))
    cases = {
        f"id_{name}": {
            "images": [f"../store/{name}/late.nii", f"{tmp_path}/store/{name}/early.nii"],
            "label": f"../store/{name}/drawn.nii",
        }
        for name in "ab"
    }
    root = described(touch(tmp_path / "Dataset001_A", "splits_final.json"), dataset=cases)
    (root / "splits_final.json").write_text(json.dumps([{"train": ["id_a"], "val": ["id_b"]}]))
    listing = find_dataset(root)
    assert [[path.stem for path in case.images] for case in listing.cases] == [["late", "early"]] * 2
    assert validated(listing) == {0: listing.cases[1].name}
