import csv

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from PIL import Image

from monai_convformer import UserError, load
from monai_convformer.data.batches import batches
from monai_convformer.data.files import Scan
from monai_convformer.workflows import WindowInferer
from tests.workflows.support import call, failure, read, write_dataset, write_task

AFFINE = np.array([[0, 0, -1.5, 7], [2.0, 0, 0, 8], [0, -1.0, 0, 9], [0, 0, 0, 1]])  # towards A, I and L


@pytest.fixture(scope="module")
def volumes(train, tmp_path_factory):
    """Two runs on one dataset: one in 3D, and one by slices on another grid with another split."""
    folder = tmp_path_factory.mktemp("volumes")
    data = write_dataset(folder / "data", count=8, shape=(20, 16, 12), values=(5, 9))
    slices = write_task(folder / "task.json", slice_axis=2, spacing=[1.2, 1.2])
    nib.save(nib.Nifti1Image(np.asarray(nib.load(data / "images/case0.nii.gz").dataobj), AFFINE), folder / "scan.nii")
    train(folder / "a", dataset_dir=str(data), iterations=10, val_interval=10)
    train(folder / "b", dataset_dir=str(data), iterations=10, val_interval=10, task=str(slices), seed=1)
    return folder


@pytest.mark.parametrize(("shape", "axes"), [((16, 16), [0, 1]), ((16, 16), [1]), ((3, 16, 16), [0])])
def test_mirroring_makes_a_network_symmetric_along_just_its_axes(shape, axes):
    torch.manual_seed(0)
    network, image = torch.nn.Conv2d(1, 2, 3, padding=1), torch.randn(2, 1, *shape)
    inferer = WindowInferer((16, 16), mirror=True, mirror_axes=axes)
    for axis in (0, 1):
        back = inferer(image.flip(axis - 2), network).flip(axis - 2)
        assert torch.allclose(back, inferer(image, network), atol=1e-5) == (axis in axes)
    torch.testing.assert_close(inferer(image, lambda x: 2 * x), 2 * image)
    plain = WindowInferer((16, 16))(image, network)
    torch.testing.assert_close(WindowInferer((16, 16), mirror_axes=axes)(image, network), plain)


def test_the_command_and_load_mirror_alike(trained, dataset, tmp_path):
    image = dataset / "images/case0.png"
    call("inference", model=str(trained), input=str(image), output_dir=str(tmp_path), mirror=True)
    model = load(trained, mirror=True)
    np.testing.assert_array_equal(Image.open(tmp_path / "case0_seg.png"), model(image))
    assert not np.allclose(model.probabilities(image), load(trained).probabilities(image), atol=1e-3)


def test_an_ensemble_averages_probabilities_across_grids(volumes, tmp_path):
    image, runs = volumes / "data/images/case0.nii.gz", [str(volumes / "a"), str(volumes / "b")]
    ensemble = load(runs)
    a, b = (load(run).probabilities(image) for run in runs)
    assert np.abs(a - b).max() > 0.1
    np.testing.assert_allclose(ensemble.probabilities(image), (a + b) / 2, atol=1e-4)
    call("inference", model=runs, input=[str(image), str(volumes / "scan.nii")], output_dir=str(tmp_path))
    np.testing.assert_array_equal(nib.load(tmp_path / "case0_seg.nii.gz").dataobj, ensemble(image))
    np.testing.assert_array_equal(nib.load(tmp_path / "scan_seg.nii.gz").dataobj, ensemble(volumes / "scan.nii"))


def test_runs_of_other_classes_make_no_ensemble(trained, copy):
    task = copy / "configs/task.json"
    task.write_text(task.read_text().replace('"foreground"', '"liver"'))
    assert "must have the same labels" in failure(load, [trained, copy])


def test_an_array_gets_the_mask_of_its_picture(trained, dataset):
    model, path = load(trained), dataset / "images/case1.png"
    grey, mask = np.asarray(Image.open(path)), model(path)
    rgb = np.stack([grey] * 3, axis=-1)
    for array in (grey, grey[None], rgb, rgb / 255, torch.tensor(rgb).permute(2, 0, 1), Image.open(path)):
        np.testing.assert_array_equal(model(array), mask)
    np.testing.assert_array_equal(255 * model.probabilities(grey).argmax(axis=0), mask)
    assert "channel_axis=0 or -1" in failure(model, rgb[:3])
    assert model(rgb[:3], channel_axis=-1).shape == (3, 32)
    assert "one 2D image" in failure(model, rgb[None])
    assert "array of real numbers" in failure(model, None)
    assert "only with an array" in failure(model, path, channel_axis=0)


def test_an_array_gets_the_mask_of_its_volume(volumes):
    model, array = load(volumes / "a"), nib.load(volumes / "scan.nii").get_fdata()
    expected = model.probabilities(volumes / "scan.nii")
    for image, geometry in [
        (array, {"affine": AFFINE}),
        (torch.tensor(array)[..., None], {"affine": torch.tensor(AFFINE)}),
        (MetaTensor(array[None], affine=torch.tensor(AFFINE)), {}),
        (array, {"spacing": (2, 1, 1.5), "axes": "AIL"}),
    ]:
        np.testing.assert_allclose(model.probabilities(image, **geometry), expected, atol=1e-4)
    np.testing.assert_array_equal(model(array, affine=AFFINE), model(volumes / "scan.nii"))
    for geometry, words in [
        ({}, "needs its affine"),
        ({"spacing": (2, 1, 1.5)}, "which axis is which"),
        ({"spacing": (2, 1, 1.5), "axes": "RLS"}, "one letter each"),
        ({"spacing": (2, 1), "axes": "RAS"}, "3 finite numbers"),
        ({"affine": np.eye(3)}, "4 x 4"),
    ]:
        with pytest.raises(UserError, match=words):
            model(array, **geometry)
    array[0, 0, 0] = np.nan
    model(array, affine=AFFINE)
    assert np.isnan(array[0, 0, 0])


@pytest.mark.parametrize("seed", range(5))
def test_batches_keep_the_order_and_their_bounds(seed):
    random, read = np.random.default_rng(seed), []

    def cases():
        for number in range(60):
            read.append(number)
            side, size = random.choice([4, 4, 4, 4, 5, 9]), random.choice([1, 1, 1, 2**27])
            scan = Scan(np.broadcast_to(np.uint8(0), (1, size, 1)), np.eye(4), False, "pixel", None)
            good = {"image": torch.empty(3, side, side), "scan": scan}
            yield {"number": number} | (good if random.random() < 0.9 else {"error": "bad"})

    found = []
    for batch in batches(cases(), voxels=64):
        found.append([case["number"] for case in batch])
        assert len(read) <= found[-1][-1] + 1 + 4 + 1
        if len(batch) > 1:
            assert len({case["image"].shape for case in batch}) == 1
            assert sum(case["image"][0].numel() for case in batch) <= 64
            assert all(case["scan"].array.size == 1 for case in batch[:-1])
    assert [number for batch in found for number in batch] == list(range(60))
    assert max(map(len, found)) > 1


def test_an_ensemble_is_scored_only_on_what_no_member_learned(volumes, tmp_path):
    runs = [volumes / "a", volumes / "b"]
    data = write_dataset(tmp_path / "data", shape=(20, 16, 12), values=(5, 9))
    write_dataset(data, shape=(20, 16, 12), values=(5, 9), seed=1, names=["new"])
    first, second = (set(read(run / "logs/split.json")["val"]) for run in runs)
    assert first - second
    call("evaluate", model=[*map(str, runs)], dataset_dir=str(data), output_dir=str(tmp_path / "out"))
    with (tmp_path / "out/cases.csv").open(encoding="utf-8-sig") as file:
        assert {row["case"] for row in csv.DictReader(file)} == {"new"} | (first & second)
