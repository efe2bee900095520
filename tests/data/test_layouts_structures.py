import json
import pickle

import numpy as np
import pytest
from PIL import Image

from monai_convformer.data.files import content_digest, read_scan
from monai_convformer.data.files.layers import read_layers
from monai_convformer.data.files.sources import Annotation
from monai_convformer.data.inputs import find_inputs
from monai_convformer.data.layouts import find_dataset
from monai_convformer.utils.errors import UserError

DRAWN = {"p1": ["left_lung", "Liver"], "p2": ["Liver"], "p3": ["left_lung", "Liver"]}


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def structures(listing):
    assert listing.problems == ()
    return {case.name: [label.structure for label in case.labels] for case in listing.cases}


def drawn(root, image, mask):
    return touch(root, *map(image.format, DRAWN), *(mask.format(p, s) for p, names in DRAWN.items() for s in names))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/ct.nii.gz", "{}/segmentations/{}.nii.gz"),
        ("train/{}/image.nii.gz", "train/{}/mask_{}.nii.gz"),
        ("{}/image.nii.gz", "{0}/{0}_{1}_seg.nii.gz"),
        ("images/{}.nii.gz", "labels/{}/{}.nii.gz"),
        ("imagesTr/{}_0000.nii.gz", "labelsTr/{}_{}.nii.gz"),
        ("images/{}.png", "masks/{1}/{0}.png"),
        ("images/{}.png", "{1}_masks/{0}.png"),
        ("{}.png", "{}_{}_mask.png"),
        ("{}.png", "{1}_mask_{0}.png"),
    ],
)
def test_a_mask_is_named_for_its_structure(tmp_path, image, mask):
    listing = find_dataset(drawn(tmp_path, image, mask))
    assert structures(listing) == DRAWN
    for case in listing.cases:
        assert all(label.path == tmp_path / mask.format(case.name, label.structure) for label in case.labels)
    assert [item.images for item in find_inputs(tmp_path)] == [case.images for case in listing.cases]


def test_a_combined_map_beside_the_structures_is_left_out(tmp_path):
    drawn(touch(tmp_path, "p1/combined_labels.nii.gz"), "{}/ct.nii.gz", "{}/segmentations/{}.nii.gz")
    assert structures(find_dataset(tmp_path)) == DRAWN


def test_spellings_of_a_structure_are_one(tmp_path):
    names = ["a_Left Lung_mask", "a_liver_mask", "b_left_lung_mask", "c_left-lung_mask", "a", "b", "c"]
    found = structures(find_dataset(touch(tmp_path, *(f"{name}.png" for name in names))))
    assert found == {"a": ["left_lung", "liver"], "b": ["left_lung"], "c": ["left_lung"]}


def test_a_word_that_all_masks_share_leaves_them_label_maps(tmp_path):
    listing = find_dataset(touch(tmp_path, "a.png", "a_tumour_seg.png", "b.png", "b_tumour_seg.png"))
    assert [case.labels for case in listing.cases] == [(tmp_path / f"{n}_tumour_seg.png",) for n in "ab"]


@pytest.mark.parametrize("header", ["left_lung,Liver", "left_lung_mask,Liver mask", "mask_left_lung,Liver_path"])
def test_a_table_has_a_column_for_each_structure(tmp_path, header):
    drawn(tmp_path, "{}.png", "{}/{}.png")
    rows = [f"{p}.png,{f'{p}/left_lung.png' * ('left_lung' in names)},{p}/Liver.png,54" for p, names in DRAWN.items()]
    (tmp_path / "cases.csv").write_text("\n".join([f"image,{header},age", *rows]))
    assert structures(find_dataset(tmp_path / "cases.csv")) == DRAWN


@pytest.mark.parametrize("nested", [True, False])
def test_a_datalist_has_a_key_for_each_structure(tmp_path, nested):
    drawn(tmp_path, "{}.png", "{}/{}.png")
    masks = {p: {"left_lung": None} | {name: f"{p}/{name}.png" for name in names} for p, names in DRAWN.items()}
    training = [{"image": f"{p}.png", **({"label": own} if nested else own)} for p, own in masks.items()]
    (tmp_path / "cases.json").write_text(json.dumps({"training": training}))
    assert structures(find_dataset(tmp_path / "cases.json")) == DRAWN


@pytest.mark.parametrize("value", [0, 1, 7, 255])
def test_a_structure_is_whatever_is_not_zero(tmp_path, value):
    pixels = np.zeros((12, 16), np.uint8)
    pixels[2:6, 3:9] = value
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    source = pickle.loads(pickle.dumps(Annotation(path, "liver")))
    (layer,) = read_layers(source, read_scan(path))
    assert (layer.names, layer.partial, layer.counts.get(1, 0)) == ({1: "liver"}, True, 24 * bool(value))
    assert np.array_equal(layer.values, pixels != 0)
    assert len({content_digest([source]), content_digest([Annotation(path, "lung")]), content_digest([path])}) == 3
    pixels[8:, :4], pixels[8:, 8:] = 2, 3
    Image.fromarray(pixels).save(path)
    with pytest.raises(UserError, match=r"a.png.*'liver' alone, but holds the values"):
        list(read_layers(source, read_scan(path)))


def test_openkbp_as_it_lies(shared):
    found = structures(find_dataset(shared / "data/openkbp"))
    assert (len(found), len({name for names in found.values() for name in names})) == (132, 7)
