"""`convformer package`, and what MONAI's own tools make of its archives and of the repository's root."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import tomllib
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from xml.etree import ElementTree

import nibabel as nib
import pytest
import torch
from monai import bundle as monai
from PIL import Image

from monai_convformer import cli, load
from monai_convformer.commands.package import package
from monai_convformer.data.learned import PUBLIC, marks_of_names
from monai_convformer.trained import zoo
from monai_convformer.trained.locations import shipped_models
from monai_convformer.workflows import TrainedModel
from tests.workflows.support import ROOT, call, contents, failure, read, weights, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore:No hash value provided")

PATIENTS = [f"Lovelace{number}" for number in range(6)]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("clinic"), shape=(16, 16, 16), values=(205, 50), names=PATIENTS)


@pytest.fixture(scope="module")
def run(train, volumes, tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "My heart", dataset_dir=str(volumes), iterations=4)


@pytest.fixture(scope="module")
def zipped(run, volumes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    cli.main(["package", "--model", str(run), "--dataset_dir", str(volumes), "--output_dir", str(folder)])
    return folder / "convformer_my_heart_v0.1.0.zip"


@pytest.fixture(scope="module")
def server(zipped):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=zipped.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def downloaded(server, zipped, tmp_path):
    monai.download(name="convformer_my_heart", url=f"{server}/{zipped.name}", bundle_dir=tmp_path / "bundles")
    return tmp_path / "bundles/convformer_my_heart"


def unpacked(**options):
    path = package(**options)
    folder = path.with_suffix("")
    shutil.unpack_archive(path, folder)
    (top,) = folder.iterdir()
    return top


def card(folder):
    return (folder / "docs/README.md").read_text()


def without_our_package(script, *arguments, cwd):
    """Run Python with this environment's packages, less ours, which an editable install adds through `site`."""
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-S", "-c", script, *arguments]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_nothing_private_leaves(zipped, run, tmp_path_factory):
    assert any(PATIENTS[0].encode() in content for content in contents(run).values())
    with zipfile.ZipFile(zipped) as opened:
        files = {name.removeprefix("convformer_my_heart/"): opened.read(name) for name in opened.namelist()}
    assert {name for name in files if not name.startswith(("monai_convformer/", "configs/"))} == {
        *("LICENSE", "models/model.pt", "models/metrics.json", "docs/code_license.txt"),
        *("docs/README.md", "docs/data_license.txt", "docs/scores.svg", "docs/loss.svg"),
    }
    for secret in (b"Lovelace", bytes(tmp_path_factory.getbasetemp()), bytes(ROOT / "monai_convformer")):
        assert not [name for name, content in files.items() if secret in content]
    assert [path.name for path in zipped.parent.iterdir()] == [zipped.name]


def test_an_archive_cannot_confirm_a_name_and_still_knows_counted_patients(downloaded, run):
    assert (
        TrainedModel(run).record.met.marks
        and not TrainedModel(downloaded).record.met.marks & TrainedModel(run).record.met.marks
    )
    marks = marks_of_names(["patient017_frame01", "patient8841203_frame01", "lovelace_1"])
    assert (
        {mark for mark in marks if mark.startswith(PUBLIC)} == marks & marks_of_names(["patient017_frame12"]) != set()
    )


def test_the_archive_has_all_of_the_code_and_names_all_dependencies(downloaded):
    code = {path for path in contents(ROOT / "monai_convformer") if "__pycache__" not in path.parts}
    assert code == {path for path in contents(downloaded / "monai_convformer") if path.parts[0] != "bundle"}
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = read(downloaded / "configs/metadata.json")["required_packages_version"]
    assert {*listed, "monai", "torch", "numpy"} == {re.match(r"[\w-]+", need)[0] for need in needs}


def test_the_scores_are_those_that_evaluate_gives(downloaded, run, volumes, tmp_path):
    call("evaluate", model=str(run), dataset_dir=str(volumes))
    scores = read(tmp_path / "evaluation/metrics.json")
    assert read(downloaded / "models/metrics.json") == scores
    assert read(downloaded / "configs/metadata.json")["eval_metrics"]["mean_dice"] == scores["mean"]["dice"]
    assert f"{scores['mean']['dice']:.3f}" in card(downloaded)
    assert TrainedModel(downloaded).record.learned == TrainedModel(run).record.learned
    assert read(unpacked(model=run) / "models/metrics.json") == scores  # found in evaluation/


def test_scores_of_other_weights_are_never_taken(trained, tmp_path):
    (tmp_path / "evaluation").mkdir()
    shutil.copy(ROOT / "models/metrics.json", tmp_path / "evaluation")
    assert "other weights" in failure(package, model=trained, evaluation="evaluation")
    folder = unpacked(model=trained)
    assert "have not been scored" in card(folder)
    assert ElementTree.parse(folder / "docs/loss.svg").find("{*}polyline") is not None
    assert "have not been stated" in card(folder)
    described = read(folder / "configs/metadata.json")
    assert "eval_metrics" not in described
    assert described["authors"] == "Not stated"


@pytest.mark.parametrize("setting", [{"mirror": True}, {"keep_largest": False}, {"inferer#overlap": 0.1}], ids=str)
def test_scores_of_other_settings_are_never_taken(setting, copy, dataset):
    record = read(copy / "configs/run.json")
    record["progress"]["speck_voxels"] = {"1": 5}
    (copy / "configs/run.json").write_text(json.dumps(record))
    call("evaluate", model=str(copy), dataset_dir=str(dataset), **setting)
    assert next(iter(setting)).partition("#")[0] in failure(package, model=copy, evaluation="evaluation")
    assert "have not been scored" in card(unpacked(model=copy))


def test_scores_that_do_not_state_a_setting_are_taken_only_where_it_changes_no_mask(copy, dataset, tmp_path):
    call("evaluate", model=str(copy), dataset_dir=str(dataset))
    scores, record = read(path := tmp_path / "evaluation/metrics.json"), read(copy / "configs/run.json")
    path.write_text(json.dumps({key: scores[key] for key in scores.keys() - {"keep_largest", "overrides"}}))
    for version, specks in (("0.1.0", {}), ("0.2.0", {"1": 5})):
        record["progress"]["speck_voxels"] = specks
        (copy / "configs/run.json").write_text(json.dumps(record))
        assert ("have not been scored" in card(unpacked(model=copy, version=version))) == bool(specks)


def test_the_metadata_fits_the_zoos_schema(shared, downloaded, run):
    for folder in (ROOT, run, downloaded):
        monai.verify_metadata(str(folder / "configs/metadata.json"), shared / "meta_schema.json")


def test_the_changelog_keeps_earlier_versions(trained):
    package(model=trained, version="0.9.0")
    assert [*read(unpacked(model=trained, version="0.10.0") / "configs/metadata.json")["changelog"]] == [
        "0.10.0",
        "0.9.0",
    ]


@pytest.mark.parametrize("model", [ROOT, *shipped_models().values()], ids=["default", *shipped_models()])
def test_shipped_models_have_their_scores_and_terms(model):
    folder = unpacked(model=model)
    assert read(folder / "models/metrics.json") == read(model / "models/metrics.json")
    assert (folder / "docs/data_license.txt").read_text() == (model / "docs/data_license.txt").read_text()
    assert all((folder / "docs" / link).is_file() for link in re.findall(r"\]\((.+?)\)", card(folder)))
    assert ElementTree.parse(folder / "docs/scores.svg").find("{*}circle") is not None


def test_the_users_words_and_picture_are_kept_and_packaging_again_changes_nothing(copy, tmp_path):
    shutil.rmtree(copy / "logs")  # an archive has none to draw again
    (copy / "docs/README.md").write_text(f"Our boxes.\n{card(copy)}")
    (tmp_path / "terms.txt").write_text("<b>Ours</b>\nfor all")
    tags = Image.Exif()
    tags[270] = "Lovelace"
    Image.new("RGB", (8, 4), "red").save(tmp_path / "example.jpg", exif=tags, comment="Lovelace")
    options = {"name": "boxes", "version": "1.2.0", "authors": "A. Nother", "picture": "example.jpg"}
    folder = unpacked(model=copy, data_license="terms.txt", **options)
    assert card(folder).startswith("Our boxes.")
    assert "\n    <b>Ours</b>\n    for all\n" in card(folder)
    assert b"Lovelace" not in (folder / "docs/picture.png").read_bytes()
    assert Image.open(folder / "docs/picture.png").size == (8, 4)
    described = read(folder / "configs/metadata.json")
    assert [described[key] for key in ("name", "version", "authors")] == ["boxes", "1.2.0", "A. Nother"]
    assert "1.2.0" in described["changelog"]
    again = unpacked(model=folder, output_dir="again", **options)
    assert card(again) == card(folder)


def test_a_fine_tuned_model_inherits_terms(copy):
    record = read(copy / "configs/run.json")
    del record["inherited_terms"]  # as earlier releases wrote it
    record["learned_before"] = sorted(TrainedModel("acdc").record.learned)
    (copy / "configs/run.json").write_text(json.dumps(record))
    terms = (unpacked(model=copy) / "docs/data_license.txt").read_text()
    assert "CC BY-NC-SA" in terms
    assert "CC0" not in terms


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ({"name": "../up"}, "--name"),
        ({"version": "one"}, "--version"),
        ({"picture": "none.png"}, "--picture"),
        ({"data_license": "none.txt"}, "none.txt"),
        ({"evaluation": "a", "dataset_dir": "b"}, "not both"),
        ({"model": "acdx"}, "Did you mean acdc"),
    ],
)
def test_mistakes_leave_no_archive(typed, words, trained, tmp_path):
    assert words in failure(package, **{"model": trained} | typed)
    assert not contents(tmp_path)


def test_unfit_weights_and_an_existing_archive_are_refused(copy, zipped, run):
    assert "--version" in failure(package, model=run, output_dir=zipped.parent)
    shutil.copy(run / "models/model.pt", copy / "models")
    assert "not this network's" in failure(package, model=copy)


def test_large_weights_are_listed_for_the_zoo(run, zipped, server, monkeypatch):
    monkeypatch.setattr(zoo, "LARGE_BYTES", 1000)
    folder = unpacked(model=run, weights_url=f"{server}/model.pt")
    hosted = (folder / "models/model.pt").rename(zipped.with_name("model.pt"))
    monai.download_large_files(str(folder))
    hosted.unlink()
    torch.testing.assert_close(weights(folder), weights(run), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["train", "inference"])
def test_load_downloads_the_trained_network(kind, run, zipped, server, tmp_path):
    (tmp_path / "where.json").write_text(json.dumps({"url": f"{server}/{zipped.name}"}))
    monai_network = monai.load(
        "convformer_my_heart", bundle_dir=tmp_path, args_file="where.json", workflow_type=kind, device="cpu"
    )
    torch.testing.assert_close(monai_network.state_dict(), dict(weights(run)), rtol=0, atol=0)


CARRIED = """
import importlib.util, runpy, sys
sys.modules["numba"] = None  # the ops then run in plain PyTorch, which spares compiling them for a new folder
here = sys.path.pop(0)
assert not getattr(importlib.util.find_spec("monai_convformer"), "origin", None), "the package is installed"
sys.path.insert(0, here)
data = sys.argv[1]
for words in (
    ["configs/inference.json", "--input", f"{data}/images/Lovelace0.nii.gz"],
    ["configs/train.json", "--finetune", ".", "--dataset_dir", data, "--iterations", "1", "--output_dir", "tuned"],
):
    sys.argv[1:] = ["run", "--device", "cpu", "--amp", "False", "--config_file", *words]
    runpy.run_module("monai.bundle", run_name="__main__")
print(sys.modules["monai_convformer"].__file__)
"""


def test_a_download_predicts_and_fine_tunes_with_its_own_code(downloaded, run, volumes):
    output = without_our_package(CARRIED, volumes, cwd=downloaded)
    assert output.splitlines()[-1] == str(downloaded / "monai_convformer/__init__.py")
    mask = nib.load(downloaded / "predictions/Lovelace0_seg.nii.gz").get_fdata()
    assert (mask == load(run, "cpu", amp=False)(volumes / "images/Lovelace0.nii.gz")).mean() > 0.999
    assert mask.min() < mask.max()
    before, after = weights(run), weights(downloaded / "tuned")
    assert f"Loaded {len(before)} of {len(before)} tensors" in output
    assert any(not torch.equal(before[name], after[name]) for name in before)


EXPORTED = """
import sys
sys.modules["monai"] = sys.modules["monai_convformer"] = None
import onnxruntime, torch
for image, logits in (cases := torch.load("cases.pt")):
    torch.testing.assert_close(torch.jit.load("model.ts")(image), logits, rtol=1e-3, atol=1e-3)
image, logits = cases[0]
session = onnxruntime.InferenceSession("model.onnx")
(result,) = session.run(None, {session.get_inputs()[0].name: image.numpy()})
torch.testing.assert_close(torch.from_numpy(result), logits, rtol=1e-3, atol=1e-3)
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dims", [2, 3], ids=["root", "archive"])
def test_monai_verifies_and_exports(dims, downloaded, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := ROOT if dims == 2 else downloaded)
    for kind, config, options in (("infer", "inference", {}), ("train", "train", {"dataset_dir": str(dataset)})):
        workflow = monai.create_workflow(config_file=f"configs/{config}.json", workflow_type=kind, **options)
        assert workflow.check_properties() == []
    files = {"config_file": "configs/inference.json", "meta_file": "configs/metadata.json"}
    monai.verify_net_in_out("network_def", device="cpu", **files)
    monai.ckpt_export("network_def", tmp_path / "model.ts", "models/model.pt", **files)
    monai.onnx_export("network_def", tmp_path / "model.onnx", "models/model.pt", **files)

    model, random = load(folder, "cpu"), torch.Generator().manual_seed(0)
    assert model.task.spatial_dims == dims
    shapes = (1, model.task.channels, *model.task.patch), (2, model.task.channels, *[19, 33, 21][:dims])
    with torch.no_grad():
        images = [torch.randn(shape, generator=random) for shape in shapes]
        torch.save([(image, model.network(image)) for image in images], tmp_path / "cases.pt")
    without_our_package(EXPORTED, cwd=tmp_path)
