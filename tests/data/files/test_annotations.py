"""LabelMe's and COCO's shapes, and masks whose values a list names."""

import base64
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from monai_convformer.data.files import read_scan
from monai_convformer.data.files.annotations import coco
from monai_convformer.data.files.layers import read_layers
from monai_convformer.data.files.scan import picture_scan
from monai_convformer.data.files.sources import Annotation
from monai_convformer.data.files.values import COLOUR
from monai_convformer.utils.errors import UserError
from tests.data.files.test_dicom import encode

SHAPE = (40, 60)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("0Po\0a", max_size=9),
    lambda inner: st.lists(inner, max_size=7),
    max_leaves=14,
)


def masks_of(source, image):
    found = {}
    for layer in read_layers(source, image):
        assert layer.values.shape == image.shape
        assert layer.counts == dict(zip(*np.unique(layer.values, return_counts=True), strict=True))
        for value, name in layer.names.items():
            found[name] = found.get(name, False) | (layer.values == value)
    return found


def areas(masks):
    return {name: int(mask.sum()) for name, mask in masks.items()}


def read(folder, content, item="", shape=SHAPE):
    (folder / "a.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return masks_of(Annotation(folder / "a.json", item=item), picture_scan(np.zeros(shape, "u1"), folder / "a.png"))


def shape(label, kind, *points, **more):
    return {"label": label, "shape_type": kind, "points": points, **more}


def test_labelme_draws_every_kind_of_shape(tmp_path):
    patch = base64.b64encode(encode(np.eye(4, 5, dtype="u1"), "PNG")).decode()
    shapes = [
        shape("polygon", None, (2, 3), (11, 3), (11, 7), (2, 7)),
        shape("rectangle", "rectangle", (70, 9), (55, 5)),
        shape("turned", "oriented_rectangle", (10, 20), (14, 24), (10, 28), (6, 24)),
        shape("circle", "circle", (30, 20), (36, 28)),
        shape("point", "point", (30, 20)),
        shape("line", "line", (5, 30), (24, 30)),
        shape("strip", "linestrip", (5, 30), (14, 30), (24, 30)),
        shape("mask", "mask", (7, 2), (11, 5), mask=patch),
    ]
    found = read(tmp_path, {"shapes": shapes, "imageHeight": 40, "imageWidth": 60})
    exact = {"polygon": 50, "rectangle": 25, "turned": 41, "line": 200, "strip": 200, "mask": 4}
    assert areas(found) == exact | {"circle": pytest.approx(346, abs=5), "point": pytest.approx(95, abs=5)}
    assert found["polygon"][3:8, 2:12].all() and found["mask"][2:6, 7:11].diagonal().all()


def test_labelme_keeps_overlaps_cuts_holes_and_ignores(tmp_path):
    boxes = [("a", 0, 19), ("_background_", 5, 9), ("b", 5, 14), ("__ignore__", 30, 31), ("a", 18, 21)]
    found = read(tmp_path, {"shapes": [shape(name, "rectangle", (a, a), (b, b)) for name, a, b in boxes]})
    assert areas(found) == {"a": 400 - 25 + 12, "b": 100, "ignore": 4}
    assert read(tmp_path, {"shapes": []}) == {}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"shapes": [], "imageHeight": 60, "imageWidth": 40}, "drawn on 40 x 60 pixels"),
        ({"shapes": [shape("a", "cuboid", (1, 1))]}, "'cuboid' of 1 point"),
        ({"shapes": [shape("a", "circle", (1, 1), (1e9, 1))]}, "far outside"),
        ({"shapes": [shape(" ", "point", (1, 1))]}, "shapes.0.label: String should have"),
        ({"shapes": [{"label": "a"}]}, "shapes.0.points: Field required"),
        ({"shapes": [shape(f"{n}", "point", (1, 1)) for n in range(256)]}, "more than 255 structures"),
    ],
)
def test_faulty_labelme_files_are_named(tmp_path, content, words):
    with pytest.raises(UserError, match=f"a.json: .*{words}"):
        read(tmp_path, content)


def coco_file(*annotations, shape=SHAPE):
    return {
        "images": [{"id": n, "file_name": f"{n}.png", "height": shape[0], "width": shape[1]} for n in (1, 2)],
        "categories": [
            {"id": 0, "name": "things"},
            *({"id": n, "name": name, "supercategory": "things"} for n, name in ((3, "cell"), (7, "nucleus"))),
        ],
        "annotations": [{"image_id": 1, "category_id": 3, **one} for one in annotations],
    }


def test_coco_polygons_crowds_and_boxes(tmp_path):
    pytest.importorskip("pycocotools")
    runs = {"size": SHAPE, "counts": [30, 10, 2360]}
    content = coco_file(
        {"segmentation": [[2, 3, 12, 3, 12, 8, 2, 8], [20, 20, 22, 20, 22, 22, 20, 22]]},
        {"segmentation": [[4, 4, 6, 4, 6, 6, 4, 6]], "category_id": 7},
        {"segmentation": runs, "iscrowd": 1},
        {"segmentation": [], "bbox": [50, 30, 3, 2]},
    )
    found = read(tmp_path, content, "1.png")
    assert areas(found) == {"cell": 54, "nucleus": 4, "ignore": 16}
    assert found["cell"][3:8, 2:12].all() and found["ignore"][30:, 0].all()
    assert areas(read(tmp_path, content, "2.png")) == {"cell": 0, "nucleus": 0}
    content["annotations"][2]["attributes"] = {"occluded": False}  # as CVAT saves a painted mask
    assert areas(read(tmp_path, content, "1.png")) == {"cell": 64, "nucleus": 4, "ignore": 6}


@given(arrays(bool, st.tuples(st.integers(2, 90), st.integers(2, 90))))
def test_runs_that_pycocotools_packed_give_the_mask(tmp_path_factory, mask):
    packed = pytest.importorskip("pycocotools.mask").encode(np.asfortranarray(mask, "u1"))
    content = coco_file({"segmentation": packed | {"counts": packed["counts"].decode()}}, shape=mask.shape)
    assert np.array_equal(read(tmp_path_factory.mktemp("runs"), content, "1.png", mask.shape)["cell"], mask)


def test_a_coco_file_is_parsed_once_until_it_changes(tmp_path):
    read(tmp_path, coco_file({"segmentation": {"size": SHAPE, "counts": [0, 2400]}}), "1.png")
    first = coco.read_coco(tmp_path / "a.json")
    assert coco.read_coco(tmp_path / "a.json") is first
    assert read(tmp_path, coco_file({"segmentation": {"size": SHAPE, "counts": [2399, 1]}}), "1.png")["cell"].sum() == 1


@pytest.mark.parametrize(
    ("annotation", "words"),
    [
        ({"bbox": [1, 1, 2, 2]}, "Boxes alone"),
        ({"segmentation": [[1] * 6], "category_id": 9}, "category 9"),
        ({"segmentation": {"size": SHAPE, "counts": [5, 10**12]}}, "not of that image's size"),
        ({"segmentation": {"size": SHAPE, "counts": "ooo"}}, "not of that image's size"),
    ],
)
def test_faulty_coco_files_are_named(tmp_path, annotation, words):
    with pytest.raises(UserError, match=f"a.json: .*{words}"):
        read(tmp_path, coco_file(annotation), "1.png")


@given(JSON, st.sampled_from(["polygon", "circle", "line", "mask", "polygons", "runs"]))
def test_any_json_gives_masks_or_a_message_that_names_the_file(tmp_path_factory, value, kind):
    outlines = {"polygons": value, "runs": {"size": SHAPE, "counts": value}}
    drawn = {"shapes": [{"label": "cell", "shape_type": kind, "points": value, "mask": "AA=="}]}
    content, item = (coco_file({"segmentation": outlines[kind]}), "1.png") if kind in outlines else (drawn, "")
    try:
        assert "cell" in read(tmp_path_factory.mktemp("any"), content, item)
    except UserError as error:
        assert "a.json: " in str(error)


@pytest.mark.parametrize("mode", ["RGB", "P", "L"])
def test_a_legend_names_colours_or_values(tmp_path, mode):
    values = np.zeros(SHAPE, "u1")
    values[:2], values[5:8] = 2, 1
    picture = Image.fromarray(values)
    if mode != "L":  # the palette's order is not the list's
        picture = Image.fromarray(2 - values)
        picture.putpalette([0, 0, 255, 255, 0, 0, 0, 128, 0])
    picture.convert(mode).save(path := tmp_path / "a.png")
    names = ["background", "red", "blue", "absent"]
    legend = (*enumerate(names), *zip((COLOUR + c for c in (0x8000, 0xFF0000, 0xFF, 0xFF00)), names, strict=True))
    assert areas(masks_of(Annotation(path, names=legend), read_scan(path))) == {"red": 180, "blue": 120, "absent": 0}
    with pytest.raises(UserError, match=r"a.png: holds the values .* does not name"):
        masks_of(Annotation(path, names=(legend[1], legend[5])), read_scan(path))
