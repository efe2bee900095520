import json

import pytest

from monai_convformer.data.layouts import find_dataset
from monai_convformer.data.outputs import OutputFolder
from monai_convformer.utils.errors import UserError


@pytest.fixture
def read(tmp_path):
    """Write a list beside some files whose names say nothing about their pairs, and read it."""
    for name in (
        "x/a.png",
        "x/b.png",
        "x/Zoë, 2.png",
        "y/1.png",
        "y/2.png",
        "y/a_mask.png",
        "y/a_mask_1.png",
        "y/a.png",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def read(content, name="list.csv"):
        if not isinstance(content, str | bytes):
            content, name = json.dumps(content), "list.json"
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return find_dataset(tmp_path / name)

    return read


def summary(listing):
    assert listing.problems == ()
    return [([p.name for p in c.images], [p.name for p in c.labels], c.split, c.group) for c in listing.cases]


@pytest.mark.parametrize(
    "text",
    [
        'image,label,split,patient\nx/a.png,y/2.png,train,07\n"x/Zoë, 2.png",y/1.png,val,08\n',
        "\ufeffImage Path;Mask Path;Set;Patient ID\r\nx\\a.png;y\\2.png;Training;07\r\n"
        "x/Zoe\u0308, 2.png;y/1.png;Valid;08\r\n;;;\r\n",
        "Our study\n\nage\tsubject\tsplit\tgt\timageFile\n5\t07\ttrain\t y/2.png \t./x/a.png\n\n"
        "6\t08\tval\ty/1.png\tx/Zoë, 2.png",
        'sep=,\rimage, label, split, pid,,\rx/a.png, y/2.png, train, 07,,\r"x/Zoë, 2.png", y/1.png, val, 08\r',
    ],
)
def test_a_csv_as_spreadsheets_save_it(read, text):
    assert summary(read(text)) == [(["Zoë, 2.png"], ["1.png"], "val", "8"), (["a.png"], ["2.png"], "train", "7")]


def test_channels_keep_the_order_of_their_columns(read):
    assert summary(read("t2,flair,seg\nx/b.png,x/a.png,y/1.png")) == [(["b.png", "a.png"], ["1.png"], None, None)]


def test_columns_that_describe_are_not_taken_for_paths(read):
    listing = read("image,image_path,label,mask\na,x/a.png,benign,y/1.png")
    assert summary(listing) == [(["a.png"], ["1.png"], None, None)]


def test_cases_with_fewer_channels_are_named(read):
    rows = [{"image": ["x/a.png", "x/b.png"], "label": "y/1.png"}, {"image": "y/a.png", "label": "y/2.png"}]
    assert read({"modality": ["T1", "T2"], "training": rows}).problems[0].startswith("y/a.png: 1 channel")


def test_numbered_masks_in_several_rows_are_joined(read):
    listing = read("image,mask\nx/a.png,y/a_mask_1.png\nx/a.png,y/a_mask.png")
    assert summary(listing) == [(["a.png"], ["a_mask.png", "a_mask_1.png"], None, None)]


def test_names_hold_no_absolute_path(read, tmp_path):
    listing = read(f"image,label\n{tmp_path}/x/a.png,{tmp_path}/y/1.png\n{tmp_path}/y/a.png,{tmp_path}/y/2.png")
    assert [case.name for case in listing.cases] == ["x/a", "y/a"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("image,label\nx/gone.png,y/1.png", "line 2: x/gone.png does not exist"),
        ("image,label\nx/a.png,y/1.png\nx/b.png,", "line 3: x/b.png has no label"),
        ("image,label\n,y/1.png", "line 2: no image"),
        ("image,label\nx/a.png,x/a.png", "both image and label"),
        ("image,label\nx/Zoë, 2.png,y/1.png", "line 2: more cells"),
        ("image,label,split\nx/a.png,y/1.png,tarin", "'tarin'"),
        ("image,label,split\nx/a.png,y/1.png,train\nx/a.png,y/1.png,test", "x/a.png is listed more than once"),
        ("image,label\nx/a.png,y/1.png\nx/b.png,y/1.png", "y/1.png: is used more than once"),
        ("image,rater1_mask,rater2_mask\nx/a.png,y/1.png,y/2.png", "several masks, y/1.png, y/2.png"),
        ("image,label,split,patient\nx/a.png,y/1.png,train,7\nx/b.png,y/2.png,test,7", "One patient stands in"),
        ("t1,t2,label\nx/a.png,x/b.png,y/1.png\ny/a.png,,y/2.png", "line 3: an image column is empty"),
        ("t1,t2,label\nx/a.png,,y/1.png\n,x/b.png,y/2.png", "line 3"),
    ],
)
def test_a_faulty_row_is_a_problem(read, text, words):
    assert words in " ".join(read(text).problems)


def test_names_come_from_the_images_alone(read, tmp_path):
    assert [case.name for case in read("image,label\nx/a.png,y/1.png\nx/b.png,y/2.png").cases] == ["a", "b"]


@pytest.mark.parametrize(
    ("header", "cells", "groups", "noted"),
    [
        ("group,patient_id", "{cohort},{person}", 12, False),
        ("patient_name,PatientID", "{cohort},{person}", 12, False),
        ("case_id,subject", "{scan},{person}", 12, False),
        ("group,case_id", "{cohort},{person}", 12, False),
        ("case_id,group", "{scan},{person}", 12, False),
        ("pid", "{person}", 12, False),
        ("patient_name", "{person}", 12, False),
        ("patient", "{cohort}", 2, False),
        ("case_id", "{scan}", 6, False),
        ("group", "{cohort}", 6, True),
    ],
)
def test_the_surest_column_gives_the_patient_or_else_the_names_do(read, tmp_path, header, cells, groups, noted):
    lines = [f"image,label,{header}"]
    for scan in range(24):
        names = [f"patient{scan // 4}_{scan}{ending}.png" for ending in ("", "_mask")]
        for name in names:
            (tmp_path / name).touch()
        lines.append(",".join([*names, cells.format(scan=scan, person=scan // 2, cohort="ab"[scan // 12])]))
    listing = read("\n".join(lines))
    assert (len({group for *_, group in summary(listing)}), "cohorts" in " ".join(listing.notes)) == (groups, noted)


def test_a_listed_prediction_is_no_label(read, tmp_path):
    with OutputFolder(tmp_path / "y").writing("b_seg.png") as partial:
        partial.write_text("predicted")
    listing = read("image,label\nx/a.png,y/1.png\nx/b.png,y/b_seg.png")
    assert summary(listing) == [(["a.png"], ["1.png"], None, None)] and "y/b_seg.png" in listing.notes[0]


def test_a_datalist(read):
    listing = read(
        {
            "labels": {"0": "background", "1": "lesion"},
            "training": [{"image": ["x/a.png", "y/a.png"], "label": "y/1.png", "fold": 0, "patient_id": 0}],
            "validation": [{"image": ["x/b.png", "x/Zoë, 2.png"], "label": "y/2.png"}],
            "testing": [{"image": "x/elsewhere.png"}],
        }
    )
    assert summary(listing) == [
        (["a.png", "a.png"], ["1.png"], "train", "0"),
        (["b.png", "Zoë, 2.png"], ["2.png"], "val", None),
    ]
    assert (listing.layout, listing.label_names[1]) == ("datalist", "lesion")
    assert "elsewhere.png" in listing.notes[0]
    assert 'entry 1 of "validation": no patient' in listing.notes[1]


def test_a_bare_list_of_cases(read):
    assert summary(read([{"img": "x/a.png", "seg": "y/1.png"}])) == [(["a.png"], ["1.png"], None, None)]


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ("x/a.png,y/1.png", "list.csv", "header line"),
        ("image,label", "list.csv", "lists no image"),
        ("image,label\nx/Zoë.png,y/1.png".encode("cp1252"), "list.csv", "CSV UTF-8"),
        ('{"training": [}', "list.json", "not valid JSON"),
        ("3", "list.json", "should hold an object"),
        ('{"images": []}', "list.json", "lists no image"),
        ("", "data.zip", "unpack"),
    ],
)
def test_an_unusable_list_is_refused_by_name(read, content, name, words):
    with pytest.raises(UserError, match=f"{name}.*{words}"):
        read(content, name)
