"""Grids that follow the budget and what they lose, and flat margins."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_convformer.data.label_space import LabelSpace
from monai_convformer.data.layouts import Case
from monai_convformer.data.margins import flat_margins, within
from monai_convformer.data.planning import Budget, fine_enough
from monai_convformer.data.planning.ceiling import Ceiling
from monai_convformer.data.survey import Channel
from monai_convformer.data.transforms import NormalizeByRuled
from monai_convformer.workflows import train_options
from monai_convformer.workflows.dataset import study
from tests.workflows.support import write_dataset

CPU = torch.device("cpu")


def test_more_minutes_or_threads_buy_more_but_steps_buy_the_same_everywhere(monkeypatch):
    def bought(threads, **budget):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return Budget(CPU, **budget).preset, Budget(CPU, **budget).detail

    assert bought(2) == bought(2, minutes=5) == ("tiny", 1)
    assert 1 < bought(2, minutes=20)[1] < bought(4, minutes=20)[1]
    assert bought(16, minutes=240)[0] == "small"
    assert bought(1, iterations=16_000) == bought(64, iterations=16_000) == ("tiny", 2)


def test_a_thin_class_gets_a_finer_grid_than_the_scans_and_a_longer_run_the_same_view_finer(make):
    facts = [make.facts([128] * 3, [3, 3, 3], thickness=3)]
    short, long = (make.task(facts, steps=steps) for steps in (None, 16_000))
    assert short.spacing == (2.25,) * 3 and short.patch == (64,) * 3
    assert long.spacing == (1.79,) * 3 and long.patch == (80,) * 3


@pytest.mark.parametrize(
    ("shape", "spacing", "thickness", "choices"),
    [
        ([90] * 3, [1] * 3, 12, {}),  # nothing is thin
        ([36] * 3, [1] * 3, 2, {}),  # the conv stem keeps every voxel
        ([400] * 3, [1] * 3, 2, {}),  # large enough as it is
        ([128] * 3, [1] * 3, 1, {"ignore": [9]}),  # thin only for its gaps
    ],
)
def test_other_scans_keep_their_grid_and_patch_whatever_the_budget(make, shape, spacing, thickness, choices):
    facts = [make.facts(shape, spacing, thickness=thickness)]
    short, long = (make.task(facts, steps=steps, **choices) for steps in (None, 24_000))
    assert short.patch == long.patch and short.spacing == long.spacing == tuple(spacing)


def test_only_a_long_run_on_few_volumes_varies_them_more(make):
    def warp(cases, steps):
        return make.task([make.facts([90] * 3, [1] * 3)] * cases, steps=steps).warp

    assert warp(20, None) == warp(20, 10_000) > warp(20, 2_000) == warp(60, 10_000)


@pytest.mark.parametrize(
    ("typed", "keys", "held_out"),
    [
        ({}, {}, 0),
        ({}, {"iterations": 100}, 1),
        ({}, {"iterations": 20_000}, 0),
        ({"iterations": 100}, {"iterations": 20_000}, 1),
        ({"minutes": 0.5}, {"iterations": 20_000}, 1),
    ],
)
def test_a_long_run_learns_all_of_few_cases_wherever_its_length_comes_from(tmp_path, typed, keys, held_out):
    write_dataset(tmp_path / "data/train", 6)
    write_dataset(tmp_path / "data/test", seed=1, names=["new"])
    options = train_options(dataset_dir=tmp_path / "data", cache_dir=tmp_path / "cache", device="cpu", **typed)
    assert len(study(options, 0, keys).split.val) == held_out


def test_a_grid_that_loses_small_pieces_is_made_finer(make, tmp_path):
    mask = np.zeros((480, 480), np.uint8)
    mask[40:240, 40:440] = 1
    for column in range(40, 440, 40):
        mask[400:403, column : column + 3] = 1
    cases = [Case("one", (make.file(tmp_path / "a.png", mask * 200),), (make.file(tmp_path / "b.png", mask),))]

    def plan(fineness):
        return make.task([make.facts([480, 480])], size=[round(80 * fineness)] * 2)

    coarse = Ceiling.of(plan(1), cases)
    assert coarse.dice > 0.95 and (coarse.kept, coarse.pieces) == (1, 11)
    task, ceiling = fine_enough(plan, cases)
    assert task.size > (100, 100) and str(ceiling).endswith("11 of 11 separate pieces")


def test_soft_tissue_keeps_its_contrast_in_a_window_that_takes_in_bone(make):
    def task(foreground, **choices):
        intensities = [Channel(mean=0, spread=1, hounsfield=True, has_air=True, foreground=foreground)]
        return make.task([make.facts([4, 4, 4], [1] * 3, intensities=intensities)], **choices)

    assert not task((0, 200)).soft_tissue and not task((-100, 1800), window=[-1000, 3000]).soft_tissue
    scan = torch.tensor([[-1000.0, 20, 50, 1500]])
    air, muscle, gland, bone = NormalizeByRuled(task((-100, 1800)))({"image": scan})["image"][0]
    assert -2.5 < air < muscle < gland - 0.25 < bone < 2.5


margins = st.tuples(st.integers(0, 9), st.integers(0, 9))


@given(st.lists(margins, min_size=2, max_size=3), st.integers(1, 3))
def test_margins_are_found_also_in_two_colours(pads, channels):
    image = np.random.default_rng(0).random((channels, *[5] * len(pads)))
    framed = np.pad(
        np.pad(image, [(0, 0), pads[0], *[(0, 0)] * (len(pads) - 1)]), [(0, 0)] * 2 + pads[1:], constant_values=7
    )
    assert flat_margins(framed) == tuple(pads)
    assert np.array_equal(within(framed, pads), image)
    assert not np.any(flat_margins(np.ones_like(framed)))


@given(st.lists(margins, min_size=2, max_size=2), st.sampled_from([0, 255]))
def test_a_frame_round_a_picture_changes_nothing(make, tmp_path_factory, pads, colour):
    task, folder = make.task([make.facts([200, 300], trimmed=[200, 300])]), tmp_path_factory.mktemp("framed")
    picture = np.random.default_rng(0).integers(255, size=(60, 40), dtype=np.uint8)
    plain, framed = (
        make.preprocessing(task)({"image": [make.file(folder / f"{name}.png", pixels)]})
        for name, pixels in (("plain", picture), ("framed", np.pad(picture, pads, constant_values=colour)))
    )
    assert plain["image"].shape[1:] == (task.size[0], round(task.size[0] * 40 / 60))
    assert torch.equal(plain["image"], framed["image"])
    masks = [make.threshold(sample, sample["image"][0]) for sample in (plain, framed)]
    assert np.array_equal(np.pad(masks[0], pads), masks[1])


@given(
    st.lists(margins, min_size=3, max_size=3),
    st.permutations(range(3)),
    st.lists(st.sampled_from([-1, 1]), min_size=3, max_size=3),
)
def test_a_trimmed_volume_goes_back_to_its_place(make, tmp_path_factory, pads, order, signs):
    body = np.random.default_rng(0).integers(1, 99, (5, 6, 7)).astype("f")
    affine = np.eye(4)[:, [*order, 3]] * [*signs, 1]
    path = make.file(tmp_path_factory.mktemp("body") / "scan.nii", np.pad(body, pads), affine=affine)
    task = make.task([make.facts([9] * 3, [1] * 3)], trim=True, channel_intensity=["none"])
    trimmed, whole = (
        make.preprocessing(task.model_copy(update={"trim": trim}))({"image": [path]}) for trim in (True, False)
    )
    score, grid = trimmed["image"][0].as_tensor() - 50.5, trimmed["grid"]
    assert np.array_equal(make.threshold(trimmed, score), np.pad(body > 50, pads))

    corner = np.linalg.solve(affine, trimmed["image"].affine[:, 3].numpy()).round().astype(int)
    assert np.pad(body, pads)[*corner[:3]] == trimmed["image"][0, 0, 0, 0]

    logits = torch.stack([-score, score])
    probabilities = grid.probabilities_to_scan(logits, LabelSpace(task))
    assert np.allclose(probabilities.sum(0), 1) and np.array_equal(probabilities.argmax(0), np.pad(body > 50, pads))
    assert torch.equal(grid.logits_to_grid(logits, whole["grid"]).argmax(0) > 0, whole["image"][0].as_tensor() > 50)


def test_margins_stay_where_they_hold_labels_or_tell_a_slices_size(make):
    def trims(*inner, shape=(200, 200), spacing=None):
        return make.task([make.facts([*shape], spacing, trimmed=one) for one in inner]).trim

    assert trims([200, 200], [190, 200]) and trims([40] * 3, shape=[90] * 3, spacing=[1] * 3)
    assert not trims([200, 200], None)
    assert not trims([30, 30], [100, 100], [180, 180])
    assert not trims([89] * 3, shape=[90] * 3, spacing=[1] * 3)
