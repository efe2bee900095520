"""The planner on made-up facts, and task files as users edit them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer import ConvFormer
from monai_convformer.data.planning import describe
from monai_convformer.data.planning.recipes import RECIPES
from monai_convformer.data.task import read_choices, read_task
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import write_json

CONFIGS = Path(__file__).parents[3] / "configs"


@st.composite
def datasets(draw):
    """The arguments of each case's facts."""
    dims = draw(st.sampled_from([2, 3]))

    def per_axis(values):
        return st.lists(values, min_size=dims, max_size=dims)

    case = st.fixed_dictionaries(
        {
            "shape": per_axis(st.integers(2, 600 if dims == 3 else 6000)),
            "spacing": per_axis(st.floats(0.05, 12)) if dims == 3 else st.none(),
            "centres": st.dictionaries(st.integers(1, 900), per_axis(st.floats(0, 1)), max_size=3),
            "thickness": st.floats(1, 200),
            "channels": st.sampled_from([1, 3]),
            "hounsfield": st.booleans(),
        }
    )
    return draw(st.lists(case, min_size=1, max_size=4).filter(lambda cases: cases[0]["centres"]))


@given(datasets())
def test_any_plausible_facts_give_a_task_whose_network_runs(make, cases):
    facts = [make.facts(**case) for case in cases]
    for preset, recipe in RECIPES.items():
        task = make.task(facts, preset=preset)
        assert np.prod(task.patch) <= 1.15 * recipe.patch_voxels[task.spatial_dims]
    task = make.task(facts)
    network = ConvFormer(task.spatial_dims, task.channels, task.num_classes, "tiny", "full", task.strides, task.kernels)
    with torch.no_grad():
        logits = network(torch.randn(1, task.channels, *task.patch))
    assert logits.shape == (1, task.num_classes, *task.patch) and logits.isfinite().all()


@pytest.mark.parametrize("preset", RECIPES)
def test_mmwhs_at_its_real_size(make, preset):
    choices = read_choices(CONFIGS / "task_mmwhs.json")
    centres = {value: [0.5] * 3 for value in choices["labels"].values() if value}
    scans = [(177, 0.28, 0.625), (265, 0.43, 0.625), (363, 0.59, 0.45)]
    facts = [
        make.facts([512, 512, slices], [side, side, gap], centres, 18, hounsfield=True) for slices, side, gap in scans
    ]
    task = make.task(facts, preset=preset, **choices)
    assert task.spatial_dims == 3 and max(task.spacing) < 1.1 * min(task.spacing) < 3
    assert (np.multiply(task.patch, task.spacing) > 100).all()  # millimetres: a patch shows most of a heart
    assert task.mirror_axes == () and task.foreground_share > 0


def test_mmwhs_mri_differs_from_the_ct_only_in_its_intensities():
    ct, mri = (read_choices(CONFIGS / f"task_{name}.json") for name in ("mmwhs", "mmwhs-mr"))
    assert ct | {"name": "mmwhs-mr", "intensity": "mri"} == mri | {"window": ct["window"]}
    assert list(ct["labels"]) == list(mri["labels"]) and "window" not in mri


def test_few_thick_slices_go_one_by_one_and_many_keep_their_axis_until_the_others_catch_up(make):
    few = make.task([make.facts([128, 10, 128], [1.5, 10, 1.5])])
    assert (few.slice_axis, few.spacing) == (1, (1.5, 1.5))
    many = make.task([make.facts([256, 256, 60], [0.8, 0.8, 5], thickness=3)])
    assert many.slice_axis is None and many.spacing == (0.8, 0.8, 5)
    assert many.strides[0][2] == many.kernels[0][2] == 1 and many.strides[-1] == (2, 2, 2)


def test_thin_structures_keep_a_large_picture_fine(make):
    thin, thick = (make.task([make.facts([2000, 3000], thickness=pixels)]) for pixels in (6, 600))
    assert thick.size == thick.patch and thick.foreground_share == 0
    assert (thin.size, thin.scale) == (None, 0.5) and thin.foreground_share > 0


@pytest.mark.parametrize(
    ("modalities", "hounsfield", "rule"), [((), True, "ct"), (("CT",), False, "mri"), (("T2",), True, "mri")]
)
def test_ct_is_told_by_its_values_unless_the_dataset_says_otherwise(make, modalities, hounsfield, rule):
    task = make.task([make.facts([40] * 3, [1] * 3, hounsfield=hounsfield)], {"modalities": modalities})
    assert (task.intensity, task.window) == (rule, (50, 350) if rule == "ct" else None)


@pytest.mark.parametrize(
    ("found", "labels"),
    [
        ([{1: None}, {255: None}], {"foreground": 255}),
        ([{2: None, -1: None}, {9: None}], {"label_2": 2, "label_9": 9}),
        ([{0x1FF0000: None, 0x10000FF: None}], {"label_#0000ff": 0x10000FF, "label_#ff0000": 0x1FF0000}),
        ([{1: "liver"}, {1: "spleen", 2: "Liver", 3: "background"}], {"liver": 1, "spleen": 2}),
    ],
)
def test_labels_come_from_the_masks(make, found, labels):
    facts = [make.facts([40, 40], centres=dict.fromkeys(names, (0.5, 0.5)), names=names) for names in found]
    assert make.task(facts).labels == {"background": 0} | labels


@pytest.mark.parametrize(
    ("spacings", "sided", "mirrors"),
    [
        ([[1, 1, 1]], 1, (0, 2)),
        ([[1, 1, 8]], 0, (1,)),
        ([[8, 1, 1]], 0, (0, 1)),
        ([[8, 1, 1]], 1, (1,)),
        ([[1, 8, 1]], 2, (0,)),
        ([[8, 1, 1], [8, 1, 1], [1, 1, 8]], 0, (1,)),  # the axial stack among sagittal ones shows left and right
    ],
)
def test_no_axis_is_mirrored_along_which_two_structures_keep_their_order(make, spacings, sided, mirrors):
    centres = {value: 0.5 + shift * np.eye(3)[sided] for value, shift in ((1, -0.2), (2, 0.2))}
    assert make.task([make.facts([20] * 3, spacing, centres) for spacing in spacings]).mirror_axes == mirrors


def test_mirror_axes_of_2d_images(make):
    def mirrors(name="lesion", **kind):
        facts = [make.facts([64, 64], centres={1: centre}, **kind) for centre in ([0.2, 0.7], [0.8, 0.3])]
        return make.task(facts, labels={"background": 0, name: 1}).mirror_axes

    assert (mirrors(channels=3), mirrors(), mirrors("Left lung", channels=3)) == ((0, 1), (1,), (0,))
    assert (mirrors(spacing=[1, 1]), mirrors("Left lung", spacing=[1, 1], channels=3)) == ((0,), (1,))


@pytest.fixture
def edited(make, tmp_path):
    """Plans again from a saved task, with some keys changed and others removed."""
    facts = [make.facts([128, 128, 10], [1.5, 1.5, 10])]

    def plan_again(*removed, **changed):
        content = make.task(facts).model_dump(mode="json", exclude=set(removed)) | changed
        return make.task(facts, **read_choices(make.file(tmp_path / "task.json", content)))

    return plan_again


@given(datasets())
def test_a_saved_task_comes_back_the_same_whatever_the_data(make, tmp_path_factory, cases):
    facts = [make.facts(**case) for case in cases]
    task, path = make.task(facts), tmp_path_factory.mktemp("task") / "task.json"
    write_json(path, task.model_dump(mode="json"))
    assert read_task(path) == task == make.task(facts[:1], **read_choices(path))


def test_edits_take_effect_and_removed_keys_are_planned_again(edited):
    assert edited(batch_size=3) == edited().model_copy(update={"batch_size": 3})
    assert edited("patch", spacing=[3, 3]).patch == (64, 64)
    solid = edited("slice_axis", "spacing", "strides", "kernels", patch=[64, 64, 8])
    assert (solid.slice_axis, solid.spacing[2]) == (None, 10)
    assert edited("architecture", preset="small").architecture.widths > edited().architecture.widths
    assert edited(labels={"heart": 3}).labels == {"background": 0, "heart": 3}


def test_the_window_goes_with_the_ct_rule(edited):
    assert edited(intensity="ct").window == (50, 350)
    assert "3D ct from -100 to 200 HU" in describe(edited("intensity", window=[-100, 200]))
    assert "HU" not in describe(edited(intensity="mri", window=[-100, 200]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"batchsize": 4}, "batchsize: there is no such key. Did you mean batch_size?"),
        ({"preset": "small"}, "architecture is that of tiny"),
        ({"patch": [64, 64, 8]}, "patch must have 2 sides"),
        ({"slice_axis": None}, "spacing must have 3 values"),
        ({"spacing": [1, 0]}, "spacing.1"),
        ({"size": [64, 64]}, "pictures take a size"),
        ({"mirror_axes": [2]}, "mirror_axes must be below 2"),
        ({"intensity": "ct", "window": [200, -100]}, "low, high"),
        ({"labels": {"a": 1, "b": 1}}, "their own value"),
        ({"label_aliases": {"7": 8}}, "label_aliases"),
        ({"image_dims": 2}, "holds no 2D images"),
        ({"format_version": 2}, "Upgrade"),
    ],
)
def test_mistaken_edits_are_refused_with_the_file_and_the_key(edited, change, words):
    with pytest.raises(UserError, match=r"task\.json") as refusal:
        edited(**change)
    assert words in str(refusal.value)


def test_an_architecture_that_cannot_be_built_is_refused(edited):
    with pytest.raises(UserError, match="heads must divide"):
        edited(architecture=edited().network_shape | {"heads": [3, 3, 3, 7]})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_task_saved_on_windows_is_read(tmp_path, encoding):
    text = json.dumps({"labels": {"Läsion": 1}}, indent=2, ensure_ascii=False)
    (tmp_path / "task.json").write_text(text, encoding, newline="\r\n")
    assert read_choices(tmp_path / "task.json") == {"labels": {"background": 0, "Läsion": 1}}


def test_the_manual_lists_every_key(edited):
    manual = (CONFIGS.parent / "docs/planning.md").read_text(encoding="utf-8")
    assert not [key for key in edited().model_dump() if f"`{key}`" not in manual]


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ({"a": 1, "background": 0}, {"background": 0, "a": 1}),
        ({"a": 1, "none": 0}, {"none": 0, "a": 1}),
        ({"a": 1}, {"background": 0, "a": 1}),
        ({"b": 1, "a": 0, "background": 255}, {"background": 255, "b": 1, "a": 0}),
        ({"a": 0, "background": 255}, {"a": 0, "background": 255}),
    ],
)
def test_the_background_may_stand_anywhere_among_the_labels(given, read, tmp_path):
    write_json(tmp_path / "task.json", {"labels": given})
    assert [*read_choices(tmp_path / "task.json")["labels"].items()] == [*read.items()]
