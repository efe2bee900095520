"""What a prediction leaves beside its masks, the reports, other tools' masks, and the attention picture."""

import base64
import csv
import io
import shutil
from html.parser import HTMLParser
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from monai_convformer import load
from monai_convformer.commands.attention import save_attention
from monai_convformer.commands.score import score_masks
from monai_convformer.data.files import read_scan
from monai_convformer.data.task import read_task
from monai_convformer.workflows import attention
from monai_convformer.workflows.infer.extras import sizes
from monai_convformer.workflows.train.report import read_curves
from tests.data.files.test_annotations import masks_of
from tests.data.files.test_dicom import ct_slice
from tests.workflows.support import at, call, contents, failure, read, terminate, write_dataset

MARKUP = "<img src=x onerror=alert(1)>&\"'"


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def picture(path):
    return np.asarray(Image.open(path))


def files(folder):
    return sorted(path.as_posix() for path in contents(folder) if not path.name.startswith("."))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data.strip())

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", names=["a", "b"], seed=3)


@pytest.fixture
def predict(trained, data, tmp_path):
    def predict(**changes):
        options = {"model": str(trained), "input": str(data / "images"), "output_dir": str(tmp_path / "out")} | changes
        call("inference", **options)
        return Path(options["output_dir"])

    return predict


@pytest.fixture(scope="module")
def volume_model(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("volumes")
    data = write_dataset(folder / "data", count=3, shape=(20, 16, 12), values=(5, 9))
    return train(folder / "run", dataset_dir=str(data), iterations=2)


def test_sizes_are_complete_when_inputs_are_skipped_and_lost_extras_come_back(predict, data):
    out = predict(input=str(data / "images/a.png"))
    written = (out / "a_seg.png").stat().st_mtime_ns
    predict()
    assert (out / "a_seg.png").stat().st_mtime_ns == written
    assert [(row["case"], int(row["volume"]), row["unit"]) for row in table(out / "volumes.csv")] == [
        (name, np.count_nonzero(picture(out / f"{name}_seg.png")), "pixels") for name in "ab"
    ]
    (out / "previews/b_preview.jpg").unlink()
    previews = ["previews/a_preview.jpg", "previews/b_preview.jpg"]
    assert files(predict()) == ["a_seg.png", "b_seg.png", *previews, "results.json", "volumes.csv"]


def test_extras_agree_with_their_mask_and_go_with_it_unless_edited(predict, data):
    out = predict(probabilities=True, uncertainty=True, slicer=True, dicom_seg=True, preview=False)
    chances = np.load(out / "probabilities/a_probabilities.npy").astype(float)
    decided = chances[0] != chances[1]
    np.testing.assert_array_equal(255 * chances.argmax(0)[decided], picture(out / "a_seg.png")[decided])
    entropy = -(chances * np.log2(chances + 1e-12)).sum(0)
    np.testing.assert_allclose(picture(out / "uncertainty/a_uncertainty.png") / 255, entropy, atol=0.01)
    (out / "uncertainty/a_uncertainty.png").write_text("edited")
    shutil.copy(data / "images/b.png", data / "images/a.png")
    assert [name for name in files(predict(preview=False)) if "/" in name] == [
        "probabilities/b_probabilities.npy",
        "uncertainty/a_uncertainty.png",
        "uncertainty/b_uncertainty.png",
    ]
    assert "a_uncertainty.png: was made or changed" in failure(predict, uncertainty=True)
    assert (out / "uncertainty/a_uncertainty.png").read_text() == "edited"


def test_no_output_of_another_folder_becomes_an_input(predict, data):
    earlier = predict(output_dir=str(data / "images/earlier"), uncertainty=True)
    assert len(read(predict() / "results.json")) == 2
    assert "only this program's own outputs" in failure(predict, input=str(earlier / "previews"))


def test_a_dicom_series_gets_every_extra_on_its_grid(predict, volume_model, tmp_path):
    for index in range(5):
        ct_slice(tmp_path / f"ct/{index}.dcm", index, StudyInstanceUID="1.3", FrameOfReferenceUID="1.4")
    wanted = dict.fromkeys(["probabilities", "uncertainty", "slicer", "dicom_seg", "rtstruct"], True)
    out = predict(model=str(volume_model), input=str(tmp_path / "ct"), any_scan=True, **wanted)
    assert {"dicom/ct.seg.dcm", "slicer/ct.seg.nrrd", "previews/ct_preview.jpg"} < {*files(out)}
    mask, chances, doubt = map(nib.load, sorted(out.rglob("*.nii.gz")))
    for volume in (chances, doubt):
        np.testing.assert_array_equal(volume.affine, mask.affine)
    values, chances = np.asarray(mask.dataobj), chances.get_fdata()
    outlined = masks_of(out / "rtstruct/ct.rtstruct.dcm", read_scan(tmp_path / "ct")).values()
    assert values.any() and np.array_equal([*outlined], [values == 5, values == 9])
    np.testing.assert_allclose(chances.sum(-1), 1, atol=1e-4)
    chosen = np.take_along_axis(chances, np.searchsorted([0, 5, 9], values)[..., None], -1)[..., 0]
    np.testing.assert_allclose(chosen, chances.max(-1), atol=1e-4)
    np.testing.assert_allclose(doubt.get_fdata(), -(chances * np.log(chances + 1e-12)).sum(-1) / np.log(3), atol=0.003)
    expected = [np.count_nonzero(values == value) * 0.5 * 0.75 * 3 / 1000 for value in (5, 9)]
    assert [float(row["volume"]) for row in table(out / "volumes.csv")] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shape", "affine", "size"),
    [
        (
            (2, 5, 10),
            np.array([[2, 0, 0, 0], [0, 1, 1.5, 0], [0, 0, 3, 0], [0, 0, 0, 1]]),
            (0.6, "ml"),
        ),  # a tilted gantry
        ((10, 1, 10), np.diag([2, 7, 3, 1]), (600, "mm2")),
        ((2, 5, 10), None, (100, "voxels")),
    ],
)
def test_a_size_has_the_unit_that_its_file_supports(shape, affine, size, trained, tmp_path):
    nib.save(nib.Nifti1Image(np.ones(shape, np.uint8), affine), tmp_path / "a.nii")
    scan = read_scan(tmp_path / "a.nii")
    (row,) = sizes(scan.array[0], scan, read_task(trained / "configs/task.json"))
    assert (row["volume"], row["unit"]) == size


def test_a_resumed_run_reports_whole_curves_and_the_kept_weights(train, refused, trained, tmp_path):
    refused(tmp_path, **at(7, terminate))
    assert "The run is not finished. Stopped by SIGTERM." in Page(tmp_path / "logs/report.html").text
    train(tmp_path, resume=True)
    curves = read_curves(str(tmp_path / "logs"))
    assert curves == read_curves(str(trained / "logs")) and len(curves["val_mean_dice"]) == 10
    page, dice = Page(tmp_path / "logs/report.html"), read(tmp_path / "configs/run.json")["progress"]["validation_dice"]
    assert page.text[page.text.index("Dice") + 1] == f"{dice:.3f}"
    assert [len(line["points"].split()) for line in page.all("polyline")] == [2, 10, 2]
    assert len(page.all("img")) == 2


def test_our_own_masks_score_as_their_model_does(predict, trained, data, tmp_path):
    call("evaluate", model=str(trained), dataset_dir=str(data), output_dir=str(tmp_path / "own"))
    score_masks(masks=predict(uncertainty=True), dataset_dir=data, output_dir=tmp_path / "other")
    own, other = (read(tmp_path / name / "metrics.json") for name in ("own", "other"))
    assert len(own["weights"]) == 1 and other["weights"] == []
    assert all(own[key] == other[key] for key in ("mean", "classes", "intervals"))
    assert table(tmp_path / "own/cases.csv") == table(tmp_path / "other/cases.csv")


def test_with_a_model_its_held_out_cases_are_scored(trained, dataset, tmp_path):
    masks = shutil.copytree(dataset / "masks", tmp_path / "tool")
    score_masks(masks=masks, dataset_dir=dataset, model=trained, output_dir=tmp_path)
    assert {row["case"] for row in table(tmp_path / "cases.csv")} == {*read(trained / "logs/split.json")["val"]}


def test_a_missing_or_unfit_mask_stops_the_scores(data, tmp_path):
    def score(masks):
        return failure(score_masks, masks=masks, dataset_dir=data, output_dir=tmp_path / "scores")

    masks = shutil.copytree(data / "masks", tmp_path / "tool")
    Image.new("L", (9, 9)).save(masks / "b.png")
    assert "b.png: its size" in score(masks)
    (masks / "b.png").unlink()
    assert "no mask for 1 of 2 cases, such as b" in score(tmp_path)  # where the dataset's own label lies too
    assert "the dataset's own files" in score(data / "masks")
    assert not (tmp_path / "scores").exists()


def test_the_report_stands_alone_and_names_stay_text(tmp_path):
    data = write_dataset(tmp_path / "data", names=["best", MARKUP, "worst"])
    (tmp_path / "task.json").write_text('{"labels": {"<script>": 255}}')
    masks = shutil.copytree(data / "masks", tmp_path / "<b>tool")
    Image.new("L", (32, 32)).save(masks / "worst.png")
    Image.fromarray(np.roll(picture(masks / f"{MARKUP}.png"), 2)).save(masks / f"{MARKUP}.png")
    score_masks(masks=masks, dataset_dir=data, task=tmp_path / "task.json", output_dir=tmp_path / "scores")
    page = Page(tmp_path / "scores/report.html")
    assert {MARKUP, "<script>", "<b>tool", f"{MARKUP}: 0.800"} <= {*page.text} and not page.all("script")
    assert [image["alt"].rpartition(" of ")[2] for image in page.all("img")] == ["best", MARKUP, "worst"]
    for source in (value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")):
        Image.open(io.BytesIO(base64.b64decode(source.removeprefix("data:image/jpeg;base64,")))).load()
    assert str(tmp_path) not in (tmp_path / "scores/report.html").read_text()


def test_attention_is_drawn_for_the_chosen_voxel(volume_model, tmp_path, monkeypatch):
    voxels = np.zeros((9, 60, 14), np.float32)
    voxels[1:4, 49:52, 9:12] = 100
    affine = np.array([[0, -1.5, 0, 0], [0, 0, 1.5, 0], [-2, 0, 0, 0], [0, 0, 0, 1]])
    nib.save(nib.Nifti1Image(voxels, affine), tmp_path / "a.nii")
    seen, real = [], attention.record_samples
    monkeypatch.setattr(attention, "record_samples", lambda *given: seen.append(given[1:]) or real(*given))
    options = {"model": volume_model, "input": tmp_path / "a.nii", "output_dir": tmp_path / "out"}
    save_attention(**options, point=[2, 50, 10])
    ((patch, point),) = seen
    bright = np.argwhere(patch[0].numpy() > patch.max().item() / 2).mean(axis=0) + 0.5
    np.testing.assert_allclose(point * patch.shape[1:], bright, atol=0.5)
    assert files(tmp_path / "out") == ["a_attention.png"]
    assert "is no index into" in failure(save_attention, **options, point=[9, 0, 0])


def test_attention_starts_from_the_predicted_mask(trained, data, monkeypatch):
    points, model = [], load(trained)
    monkeypatch.setattr(attention, "draw_samples", lambda scene, point, blocks: points.append(point))
    attention.attention_picture(model, data / "images/a.png")
    np.testing.assert_allclose(points[0] * 32, np.argwhere(picture(data / "masks/a.png")).mean(axis=0) + 0.5, atol=1.5)
