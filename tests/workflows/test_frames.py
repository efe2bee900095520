"""Scans over time, single slices and pictures with a spacing, through the commands and `load`."""

import json

import nibabel as nib
import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_convformer import UserError, load
from monai_convformer.commands.score import score_masks
from monai_convformer.data.files import read_scan
from monai_convformer.workflows.infer import predictor
from tests.data.files.test_dicom import dicom, ultrasound
from tests.workflows.support import call, contents, failure, read, write_dataset
from tests.workflows.test_outputs import files, picture, table

AFFINE = np.diag([1.5, 1.5, 8, 1])


@pytest.fixture(scope="module")
def by_slices(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_slices")
    for number in range(4):
        stack = write_dataset(folder / f"planes{number}", count=3, seed=number, values=(1,))
        for part in ("images", "masks"):
            save(folder / "data" / part / f"case{number}.nii.gz", np.dstack(pictures(stack / part)))
    return train(folder / "run", dataset_dir=str(folder / "data"))


@pytest.fixture
def planes(tmp_path):
    return pictures(write_dataset(tmp_path / "planes", count=6, shape=(32, 40), seed=9) / "images")


def pictures(folder):
    return np.stack([picture(path) for path in sorted(folder.iterdir())])


def save(path, values, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(values, affine), path)
    return path


def predict(model, given, out, **options):
    call("inference", model=model, input=given, output_dir=out, device="cpu", **options)
    return out


def test_a_cine_gets_the_masks_and_sizes_of_its_frames(by_slices, planes, tmp_path, capfd):
    cine = np.moveaxis(planes, 0, -1).reshape(32, 40, 2, 3)
    path = save(tmp_path / "in/cine.nii.gz", cine)
    for index in range(3):
        save(tmp_path / f"in/{'abc'[index]}.nii.gz", cine[..., index])
    out = predict(by_slices, path.parent, tmp_path / "out", slicer=True)
    singles = np.stack([nib.load(out / f"{name}_seg.nii.gz").dataobj for name in "abc"], axis=-1)
    mask = nib.load(out / "cine_seg.nii.gz")
    assert np.array_equal(mask.dataobj, singles) and np.allclose(mask.affine, AFFINE)
    assert len({singles[..., index].tobytes() for index in range(3)}) == 3
    rows = table(out / "volumes.csv")
    assert [row["frame"] for row in rows] == ["", "", "", "0", "1", "2"]
    assert [row["volume"] for row in rows[3:]] == [row["volume"] for row in rows[:3]]
    fullest = "abc"[np.count_nonzero(singles, axis=(0, 1, 2)).argmax()]
    assert np.array_equal(*(picture(out / f"previews/{name}_preview.jpg") for name in ("cine", fullest)))
    assert [name for name in files(out) if "cine" in name] == ["cine_seg.nii.gz", "previews/cine_preview.jpg"]
    log = "".join(capfd.readouterr())
    assert "each of its 3 frames" in log and "--slicer is not for scans over time, so 1 inputs" in log

    before = {name: content for name, content in contents(out).items() if name.suffix != ".jsonl"}
    predict(by_slices, path.parent, out, slicer=True)
    assert "Skipping 4 inputs" in "".join(capfd.readouterr()) and before.items() <= contents(out).items()

    model = load([by_slices, by_slices], "cpu")
    assert np.array_equal(model(path), singles) and np.array_equal(model(nib.load(path)), singles)
    probabilities = model.probabilities(path)
    assert probabilities.shape == (2, *cine.shape)
    np.testing.assert_allclose(probabilities[..., 1], model.probabilities(path.with_name("b.nii.gz")), atol=1e-4)
    with pytest.raises(UserError, match=r"cine\.nii\.gz: has 3 channel"):
        model.case(path)


def test_an_ultrasound_loop_gets_a_page_for_each_frame(trained, planes, tmp_path, monkeypatch):
    planes[0] = np.where(planes[0] > 150, 0, 255)  # by itself, it would be refused as inverted
    path = ultrasound(tmp_path / "loop.dcm", planes, NumberOfFrames=6, PixelSpacing=[0.2, 0.5])
    expected = np.stack([*map(load(trained, "cpu", any_scan=True), planes)])
    out = predict(trained, path, tmp_path / "out")
    assert np.array_equal(tifffile.imread(out / "loop_seg.tif"), expected)
    areas = [float(row["volume"]) for row in table(out / "volumes.csv")]
    assert areas == pytest.approx(np.count_nonzero(expected, axis=(1, 2)) * 0.1) and any(areas)

    model, batches, outputs = load(trained, "cpu"), [], predictor.predict
    monkeypatch.setattr(predictor, "voxels_at_once", lambda _: 4 * np.prod(model.task.size))
    monkeypatch.setattr(
        predictor, "predict", lambda images, *rest: batches.append(len(images)) or outputs(images, *rest)
    )
    assert np.array_equal(model(path), expected) and batches == [4, 2]
    assert model.probabilities(path).shape == (2, 6, 32, 40)
    with pytest.raises(UserError, match="much brighter"):
        model(planes[0])


def test_frames_are_trained_on_and_scored_as_their_own_files_are(train, tmp_path):
    singles = write_dataset(tmp_path / "singles", names=[f"{scan}{frame}" for scan in "abcd" for frame in "xy"])
    for part, blank in (("images", 7), ("masks", 0)):
        (tmp_path / "loops" / part).mkdir(parents=True)
        for scan, (first, last) in zip("abcd", pictures(singles / part).reshape(4, 2, 32, 32), strict=True):
            loop = np.stack([first, np.full_like(first, blank), last])
            tifffile.imwrite(tmp_path / f"loops/{part}/{scan}.tif", loop, imagej=True, metadata={"axes": "TYX"})
    run = train(tmp_path / "run", dataset_dir=str(tmp_path / "loops"))
    split = read(run / "configs/run.json")["split"]
    assert (len(split["train"]), len(split["val"])) == (6, 2)
    for name in ("loops", "singles"):
        call("evaluate", model=run, dataset_dir=tmp_path / name, output_dir=tmp_path / f"{name}_scores", device="cpu")
    of_loops, of_singles = (table(tmp_path / f"{name}_scores/cases.csv") for name in ("loops", "singles"))
    scan = of_loops[0]["case"][0]
    assert [row["case"] for row in of_loops] == [f"{scan}_frame00", f"{scan}_frame02"]
    assert [row["dice"] for row in of_loops] == [row["dice"] for row in of_singles]

    masks, loops = predict(run, tmp_path / "loops/images", tmp_path / "out"), tmp_path / "loops"
    given = {"dataset_dir": loops, "model": run, "output_dir": tmp_path / "scored"}
    score_masks(masks=masks, pixel_spacing=0.5, **given)
    scored = table(tmp_path / "scored/cases.csv")
    assert [(row["case"], row["dice"], row["unit"]) for row in scored] == [
        (row["case"], row["dice"], "mm") for row in of_loops
    ]
    tifffile.imwrite(masks / f"{scan}_seg.tif", loop[:2], imagej=True, metadata={"axes": "TYX"})
    assert "has 2 frame(s), but the scan" in failure(score_masks, masks=masks, **given)
    assert "only the dataset's own files" in failure(score_masks, masks=loops / "masks", **given)


@pytest.mark.parametrize("shape", [(32, 40), (32, 40, 1), (32, 1, 40), (32, 40, 1, 2)])
def test_a_single_slice_gets_a_mask_of_its_files_shape(by_slices, planes, tmp_path, shape):
    model, affine = load(by_slices, "cpu"), AFFINE[:, [0, 2, 1, 3]] if shape[1] == 1 else AFFINE
    stack = model(np.moveaxis(planes[:1].repeat(2, axis=0), 0, -1), affine=AFFINE)
    expected = (stack if len(shape) == 4 else stack[..., 0]).reshape(shape)
    values = np.dstack([planes[0]] * 2) if len(shape) == 4 else planes[0]
    out = predict(by_slices, path := save(tmp_path / "a.nii", values.reshape(shape), affine), tmp_path / "out")
    mask = nib.load(out / "a_seg.nii.gz")
    assert expected.any() and np.array_equal(mask.dataobj, expected) and np.allclose(mask.affine, affine)
    assert np.array_equal(model(path), expected) and model.probabilities(nib.load(path)).shape == (2, *shape)
    row = table(out / "volumes.csv")[0]
    assert (float(row["volume"]), row["unit"]) == (pytest.approx(np.count_nonzero(stack[..., 0]) * 1.5**2), "mm2")
    assert picture(out / "previews/a_preview.jpg").shape[:2] == (384, 307)


def test_one_dicom_slice_gets_a_mask_at_its_place(by_slices, planes, tmp_path):
    place = {"ImagePositionPatient": [1, 2, 3], "ImageOrientationPatient": [-1, 0, 0, 0, -1, 0], "SliceThickness": 8}
    path = dicom(tmp_path / "a.dcm", planes[0].T.copy(), Modality="MR", PixelSpacing=[1.5, 1.5], **place)
    out = predict(by_slices, path, tmp_path / "out", probabilities=True, uncertainty=True, slicer=True, dicom_seg=True)
    mask, expected = nib.load(out / "a_seg.nii.gz"), load(by_slices, "cpu")(planes[0][..., None], affine=AFFINE)
    assert expected.any() and np.array_equal(mask.dataobj, expected)
    assert np.allclose(mask.affine[:3], np.c_[AFFINE[:3, :3], [-1, -2, 3]])
    assert nib.load(out / "probabilities/a_probabilities.nii.gz").shape == (32, 40, 1, 2)
    assert np.array_equal(read_scan(out / "slicer/a.seg.nrrd").array[0], expected[..., 0])
    segmentation = pytest.importorskip("pydicom").dcmread(out / "dicom/a.seg.dcm")
    assert np.array_equal(segmentation.pixel_array, expected[..., 0].T)


def test_a_pixel_spacing_gives_millimetres(trained, copy, tmp_path):
    data = write_dataset(tmp_path / "data", names=["a"], seed=3)
    (copy / "configs/task.json").write_text(json.dumps(read(copy / "configs/task.json") | {"pixel_spacing": 2}))
    own = ultrasound(tmp_path / "own.dcm", picture(data / "images/a.png"), PixelSpacing=[0.2, 0.5])

    def size_of_a_pixel(model, given, **options):
        row = table(predict(model, given, tmp_path / "out", overwrite=True, **options) / "volumes.csv")[0]
        return round(float(row["volume"]) / int(row["voxels"]), 6), row["unit"]

    assert size_of_a_pixel(trained, data / "images") == (1, "pixels")
    assert size_of_a_pixel(trained, data / "images", pixel_spacing=0.5) == (0.25, "mm2")
    assert size_of_a_pixel(copy, data / "images") == (4, "mm2")
    assert size_of_a_pixel(copy, data / "images", pixel_spacing=[0.5, 3]) == (1.5, "mm2")
    assert size_of_a_pixel(copy, own) == (0.1, "mm2")
    assert "own.dcm: has a spacing of its own, 0.2 x 0.5" in failure(size_of_a_pixel, trained, own, pixel_spacing=1)

    Image.fromarray(np.roll(picture(data / "masks/a.png"), 3, axis=0)).save(data / "masks/a.png")
    for name, options in (("pixel", {}), ("mm", {"pixel_spacing": 0.5})):
        call("evaluate", model=trained, dataset_dir=data, output_dir=tmp_path / name, device="cpu", **options)
    (pixels,), (millimetres,) = (table(tmp_path / name / "cases.csv") for name in ("pixel", "mm"))
    assert millimetres["unit"] == "mm" and float(millimetres["hd95"]) == pytest.approx(float(pixels["hd95"]) / 2)

    model = load(trained, "cpu")
    for image in (data / "images/a.png", picture(data / "images/a.png"), Image.open(data / "images/a.png")):
        assert model.case(image, spacing=np.array([0.5, 3]))["scan"].spacing == (0.5, 3)
    for wrong in (0, (1, 1, 1), "wide", True, np.nan):
        with pytest.raises(UserError, match=r"^spacing"):
            model(data / "images/a.png", spacing=wrong)
