import errno
import os
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import LoadImage
from PIL import Image

from monai_convformer import UserError, load
from monai_convformer.workflows.infer import predictor
from tests.workflows.support import call, contents, failure, read, write_dataset


@pytest.fixture
def images(dataset, tmp_path):
    (tmp_path / "in").mkdir()
    for name, number in zip("abc", range(3), strict=True):
        shutil.copy(dataset / f"images/case{number}.png", tmp_path / f"in/{name}.png")
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(trained, images, out):
    def predict(**changes):
        options = {"model": str(trained), "input": str(images), "output_dir": str(out)} | changes
        call("inference", **options)
        return read(type(out)(options["output_dir"]) / "results.json")

    return predict


@pytest.fixture
def predicted(monkeypatch):
    """The images that went through the network."""
    seen, real = [], predictor.predict
    monkeypatch.setattr(predictor, "predict", lambda images, *rest: seen.extend(images) or real(images, *rest))
    return seen


def picture(path):
    return np.asarray(Image.open(path))


def test_masks_are_right_and_equal_those_of_load(predict, trained, dataset, images, out):
    results = predict()
    assert results == [{"input": str(images / f"{n}.png"), "output": str(out / f"{n}_seg.png")} for n in "abc"]
    mask = picture(out / "a_seg.png")
    assert set(np.unique(mask)) == {0, 255}
    assert (mask == picture(dataset / "masks/case0.png")).mean() > 0.95
    np.testing.assert_array_equal(load(trained)(str(images / "a.png")), mask)


def test_load_raises_plain_user_errors(trained, tmp_path):
    with pytest.raises(UserError, match="Did you mean isic2017"):
        load("isic2071")
    with pytest.raises(UserError, match=r"absent\.png"):
        load(trained)(tmp_path / "absent.png")


def test_a_volume_gets_a_mask_on_its_own_grid_also_from_a_worker(train, predict, out, tmp_path):
    data = write_dataset(tmp_path / "data", count=3, shape=(20, 16, 12), values=(5, 9))
    model = train(tmp_path / "run", dataset_dir=str(data), iterations=2)
    affine = np.array([[0, -1.0, 0, 7], [1.2, 0, 0, 8], [0, 0, 3, 9], [0, 0, 0, 1]])
    nib.save(nib.Nifti1Image(np.random.default_rng(0).random((21, 30, 9), "f"), affine), tmp_path / "scan.nii")
    worker = {"dataloader#num_workers": 1, "dataloader#multiprocessing_context": "forkserver"}
    predict(model=str(model), input=str(tmp_path / "scan.nii"), **worker)
    mask = nib.load(out / "scan_seg.nii.gz")
    assert mask.shape == (21, 30, 9)
    np.testing.assert_allclose(mask.affine, affine, atol=1e-5)
    assert set(np.unique(mask.dataobj)) <= {0, 5, 9}


def test_a_bad_file_is_named_and_the_rest_are_done_once(predict, predicted, images, out):
    whole = (images / "b.png").read_bytes()
    (images / "b.png").write_bytes(whole[:100])
    message = failure(predict)
    assert "b.png" in message
    assert "2 of 3 masks" in message
    assert [sorted(result) for result in read(out / "results.json")] == [
        ["input", "output"],
        ["error", "input"],
        ["input", "output"],
    ]
    (images / "b.png").write_bytes(whole)
    assert all("output" in result for result in predict())
    assert len(predicted) == 3


@pytest.mark.parametrize(
    ("error", "words"), [(torch.OutOfMemoryError(), "too little memory"), (IndexError("odd"), "IndexError('odd')")]
)
def test_a_failed_prediction_does_not_stop_the_batch(error, words, predict, out, monkeypatch):
    errors, real = [error, error], predictor.predict  # for the batch, then for its first case alone

    def failing(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    monkeypatch.setattr(predictor, "predict", failing)
    assert f"a.png: {'there is ' * ('memory' in words)}{words}" in failure(predict)
    assert sorted(path.name for path in out.glob("*.png")) == ["b_seg.png", "c_seg.png"]


def test_work_is_done_again_for_another_input_model_or_setting(predict, predicted, images, out, copy):
    predict()
    shutil.copy(images / "b.png", images / "a.png")
    (out / "c_seg.png").unlink()
    predict(model=str(copy))
    assert len(predicted) == 3 + 2
    state = torch.load(copy / "models/model.pt")
    next(iter(state.values())).add_(0.01)
    torch.save(state, copy / "models/model.pt")
    before = contents(out)
    for change in ({"model": str(copy)}, {"inferer#overlap": 0.1}, {"mirror": True}):
        assert "_seg.png: was made by another model or with other settings" in failure(predict, **change)
    assert contents(out) == before
    predict(model=str(copy), overwrite=True)
    predict(model=str(copy), overwrite=True, **{"inferer#overlap": 0.1})
    assert len(predicted) == 5 + 3 + 3


def test_a_second_command_keeps_the_rows_of_the_first(predict, images, out):
    for name in "abc":
        results = predict(input=str(images / f"{name}.png"))
    assert [result["input"] for result in results] == [str(images / f"{name}.png") for name in "cab"]
    (out / "b_seg.png").unlink()
    predict(input=str(images / "a.png"))
    assert [line.partition(",")[0] for line in (out / "volumes.csv").read_text().splitlines()[1:]] == ["a", "c"]


def test_a_prediction_names_its_model_and_tidies_up_after_a_killed_one(predict, out, capsys):
    out.mkdir()
    (out / ".partial-4194305-abcdef12.png").touch()
    (out / f".partial-{os.getppid()}-abcdef12.png").touch()  # another command is still writing this one
    predict()
    assert "Predicting with trained, which segments foreground in 2D images." in capsys.readouterr().out
    assert [path.name.split("-")[1] for path in out.glob(".partial-*")] == [str(os.getppid())]


def test_a_diverged_model_is_an_error(predict, copy, images, out):
    torch.save(
        {name: tensor * 1e30 for name, tensor in torch.load(copy / "models/model.pt").items()}, copy / "models/model.pt"
    )
    assert "Its training diverged" in failure(predict, model=str(copy))
    assert "Its training diverged" in failure(load(copy).probabilities, images / "a.png")
    assert not list(out.glob("*.png"))


def test_a_picture_from_monais_reader_gets_its_files_mask_on_its_own_axes(trained, images):
    tensor = LoadImage(ensure_channel_first=True)(images / "a.png")
    np.testing.assert_array_equal(load(trained)(tensor).T, load(trained)(images / "a.png"))


def test_foreign_and_edited_files_are_kept(predict, out):
    out.mkdir()
    (out / "a_seg.png").write_text("foreign")
    assert "a_seg.png: was made or changed by something else" in failure(predict)
    (out / "b_seg.png").write_text("edited")
    assert "1 of 3 masks" in failure(predict)
    (out / "results.json").write_text("mine")
    assert "results.json: was made or changed" in failure(predict)
    assert [(out / name).read_text() for name in ("a_seg.png", "b_seg.png", "results.json")] == [
        "foreign",
        "edited",
        "mine",
    ]


def test_masks_among_the_inputs_do_not_become_inputs(predict, images):
    Image.open(images / "a.png").save(images / "a.bmp")
    inputs = contents(images)
    first = predict(output_dir=str(images))
    assert len({result["output"] for result in first}) == 4
    assert predict(output_dir=str(images)) == first
    assert inputs.items() <= contents(images).items()


def test_no_mask_replaces_an_input(predict, images, out):
    predict()
    before = (out / "a_seg.png").read_bytes()
    shutil.copy(images / "b.png", out / "a.png")
    assert "is an input" in failure(predict, input=[str(out / "a.png"), str(out / "a_seg.png")])
    assert (out / "a_seg.png").read_bytes() == before


def test_inputs_of_the_same_name_get_a_mask_each(predict, trained, images, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        shutil.copy(images / f"{name}.png", tmp_path / name / "image.png")
    results = predict(input=[str(tmp_path / "a/image.png"), str(tmp_path / "b/image.png")])
    assert len({result["output"] for result in results}) == 2
    for result in results:
        np.testing.assert_array_equal(picture(result["output"]), load(trained)(result["input"]))


def test_a_full_disk_leaves_no_half_written_mask(predict, out, monkeypatch):
    def half(self, path, **_):
        path.write_bytes(b"\x89PNG")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "save", half)
        assert f"{out / 'a_seg.png'}: cannot be written: No space left" in failure(predict)
    assert not list(out.glob("*.png"))
    assert all("output" in result for result in predict())


def test_the_zoos_dataset_dir_works_as_the_input(predict, images):
    assert len(predict(input=None, dataset_dir=str(images))) == 3


def test_a_second_command_keeps_the_mask_of_another_patients_namesake(trained, dataset, out, tmp_path):
    def predict_one(patient, number):
        (tmp_path / patient).mkdir(exist_ok=True)
        image = shutil.copy(dataset / f"images/case{number}.png", tmp_path / patient / "image.png")
        call("inference", model=str(trained), input=str(image), output_dir=str(out))
        return (out / "image_seg.png").read_bytes()

    first = predict_one("p1", 0)
    assert "another image" in failure(predict_one, "p2", 1)
    assert (out / "image_seg.png").read_bytes() == first
    assert predict_one("moved", 0) == first
    assert predict_one("p1", 1) != first  # the same file, acquired anew
