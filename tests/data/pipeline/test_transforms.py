"""From a file to the network's input, and from a stand-in network's logits back onto the anatomy."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_convformer.data.files import mask_suffix, read_scan, write_mask
from monai_convformer.data.grid import Grid, resize
from monai_convformer.data.task import read_choices
from monai_convformer.data.transforms import NormalizeByRuled
from monai_convformer.utils.errors import UserError, user_error
from tests.workflows.support import label_space

CONFIGS = Path(__file__).parents[3] / "configs"
BALL = np.array([9.0, -12.0, 15.0])  # towards the right, the back and the head, in millimetres


def any_grid(random, tilt, thick):
    """A box of about 80 mm around the world's origin, with its axes in any order and direction."""
    spacing = random.uniform(1, 1.9, 3)
    spacing[random.integers(3)] *= 4 if thick else 1
    shape = np.ceil(random.uniform(75, 90, 3) / spacing).astype(int)
    turn = Rotation.from_rotvec(random.uniform(-tilt, tilt, 3), degrees=True).as_matrix()
    axes = turn @ np.eye(3)[random.permutation(3)] * random.choice([-1, 1], 3) * spacing
    return nib.affines.from_matvec(axes, -axes @ (shape - 1) / 2), shape


@pytest.mark.parametrize("by_slices", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_any_orientation_and_spacing_puts_the_mask_on_the_anatomy(make, tmp_path, seed, by_slices):
    random = np.random.default_rng(seed)
    tilt, thick = [0, 12, 180][seed % 3], seed % 2
    affine, shape = any_grid(random, tilt, thick)
    depth = 14 - np.linalg.norm(apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) - BALL, axis=-1)
    case = {
        "image": make.file(tmp_path / "a.nii", (depth * 20).astype("f"), affine=affine),
        "label": make.file(tmp_path / "b.nii", (depth > 0).astype("u1"), affine=affine),
    }
    spacing = random.uniform(0.8, 2.2, 3 - by_slices).tolist()
    task = make.task([make.facts([60] * 3, [1] * 3)], window=(-500, 500), spacing=spacing, labels={"air": 0, "ball": 7})
    task = task.model_copy(update={"label_aliases": {1: 7}})
    sample = make.preprocessing(task)(case)
    inside = sample["image"][0] > 0

    assert (inside != sample["label"][0]).sum() < 0.2 * inside.sum()
    if not by_slices and tilt < 45:  # the network sees the patient the same way round
        place = (np.array(ndimage.center_of_mass(inside.numpy())) + 0.5) / inside.shape
        assert np.array_equal(np.sign(place - 0.5), np.sign(BALL))
    if by_slices and thick:
        assert len(inside) == shape[np.linalg.norm(affine[:3, :3], axis=0).argmax()]

    write_mask(
        tmp_path / "c.nii.gz", sample["label_space"].stored(make.threshold(sample, sample["image"][0])), sample["scan"]
    )
    written = nib.load(tmp_path / "c.nii.gz")
    mask = np.asarray(written.dataobj) == 7
    assert np.array_equal(mask[abs(depth) > 1], (depth > 0)[abs(depth) > 1])
    centre, true = (np.argwhere(voxels).mean(axis=0) for voxels in (mask, depth > 0))
    assert np.linalg.norm(apply_affine(written.affine, centre) - apply_affine(affine, true)) < 0.4


def test_a_2d_nifti_is_seen_one_way_round_however_it_is_stored(make, tmp_path):
    values = np.random.default_rng(0).random((12, 16, 1), "f")
    plain = nib.Nifti1Image(values, np.eye(4))
    task = make.task([make.facts([12, 16], [1, 1])], intensity="photo")
    seen = []
    for image in (plain, plain.as_reoriented([[1, -1], [0, 1], [2, 1]])):
        nib.save(image, tmp_path / "a.nii")
        sample = make.preprocessing(task)({"image": tmp_path / "a.nii"})
        seen.append(sample["image"])
        mask = make.threshold(sample, sample["image"][0])
        assert np.array_equal(mask, image.get_fdata()[..., 0] > values.mean())
    assert torch.allclose(*seen, atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 40, 1), (1, 7, 33), (31, 1, 9), (20, 20, 20)])
def test_resizing_is_linear_along_each_axis_by_itself(shape):
    lines = [torch.rand(side, generator=torch.Generator().manual_seed(side)) for side in (10, 20, 12)]
    alone = [resize(line.expand(2, -1), (2, side))[0] for line, side in zip(lines, shape, strict=True)]
    resized = resize(torch.einsum("i,j,k->ijk", *lines), shape)
    assert torch.allclose(resized, torch.einsum("i,j,k->ijk", *alone), atol=1e-5)


def test_shrinking_averages_instead_of_sampling():
    stripes = (torch.arange(300) % 3 == 1).float().expand(4, -1)
    assert resize(stripes, (4, 100))[:, 1:-1].numpy() == pytest.approx(1 / 3, abs=0.01)


def test_a_grid_beyond_the_limit_and_logits_off_the_grid_are_refused(make, tmp_path):
    scan = read_scan(make.file(tmp_path / "a.nii", np.ones((9, 9, 9), "f"), (500, 500, 500)))
    with pytest.raises(UserError, match=r"a\.nii: would have .* units"):
        Grid.of(scan, [1, 1, 1], None, None)
    with pytest.raises(ValueError, match="off the working grid"):
        Grid.of(scan, [250] * 3, None, None).logits_to_scan(torch.zeros(2, 9, 9, 9), label_space(2))


def test_intensity_rules(make):
    def normalised(image, **rule):
        return NormalizeByRuled(make.task([make.facts([9] * 3, [1] * 3)], **rule))({"image": image})["image"]

    assert normalised(torch.tensor([[-1000.0, 0, 100, 3000]]), window=(-100, 300)).tolist() == [[-2, -1, 0, 2]]
    noise = torch.randn(2, 20, 20, 20, generator=torch.Generator().manual_seed(0))
    image = noise * torch.tensor([1.0, 500]).view(2, 1, 1, 1) + 40
    assert normalised(image, intensity="photo").std(dim=(1, 2, 3))[0] < 0.01
    image[0, 0, 0, 0] = 1e6
    assert (normalised(image, intensity="mri") - noise).flatten()[1:].abs().quantile(0.99) < 0.05
    for rule in ("mri", "photo"):
        assert not normalised(torch.full((1, 4, 4, 4), 7.0), intensity=rule).any()


def sample_task(make, case):
    if case["task"] == "ct":
        choices = read_choices(CONFIGS / "task_mmwhs.json") | {"spacing": [1.7] * 3, "window": (-245, 355)}
        if case["label_encoding"] == "index":
            choices |= {"labels": {f"c{value}": value for value in range(8)}, "label_aliases": {}}
        else:  # the truth numbers the classes in the order of their values
            choices["labels"] = dict(sorted(choices["labels"].items(), key=lambda label: label[1]))
        return make.task([make.facts([64] * 3, [2] * 3)], **choices)
    name = {"dermoscopy": "isic2017", "ultrasound": "ultrasound"}[case["task"]]
    return make.task([make.facts([128, 160])], **read_choices(CONFIGS / f"task_{name}.json"))


def check_sample_case(make, case, folder, image, output):
    paths = {"image": folder / image} | ({"label": folder / case["label"]} if case["label"] else {})
    preprocessing = make.preprocessing(sample_task(make, case))
    if case["expected"]["outcome"] == "refused":
        with pytest.raises(RuntimeError) as refusal:
            preprocessing(paths)
        message = str(user_error(refusal.value))
        assert str(paths.get("label", paths["image"])) in message
        assert any(keyword in message.lower() for keyword in case["expected"]["keywords"])
        return
    sample, truth = preprocessing(paths), np.load(folder / case["truth"])["labels"]
    if case["label"]:
        one_hot = torch.nn.functional.one_hot(sample["label"][0].long()).movedim(-1, 0)
        mask = sample["grid"].logits_to_scan(one_hot, sample["label_space"])[0]
    else:
        grey, truth = sample["image"].mean(dim=0), truth > 0
        middle = (grey.quantile(0.02) + grey.median()) / 2
        mask = make.threshold(sample, grey if case["task"] == "ct" else middle - grey)
    write_mask(output := output / f"mask{mask_suffix(sample['scan'])}", mask, sample["scan"])
    mask = read_scan(output).array[0]
    edge = ndimage.maximum_filter(truth, 3) != ndimage.minimum_filter(truth, 3)
    assert np.array_equal(mask[~edge], truth[~edge])
    assert np.count_nonzero(mask != truth) <= 0.2 * np.count_nonzero(truth)


def test_the_sample_cases_give_their_expected_outcome(make, shared, tmp_path, subtests):
    for case in json.loads((shared / "cases/cases.json").read_text()):
        for image in case["images"]:
            with subtests.test(case["name"]):
                check_sample_case(make, case, shared / "cases", image, tmp_path)
