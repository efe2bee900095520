"""Models that come as archives or from the Hub, ensembles in one folder, and what the Hub is told of them."""

import json
import shutil
import threading
import zipfile
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from re import findall
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest
import torch
from monai import bundle as monai
from PIL import Image

from monai_convformer import cli, load
from monai_convformer.commands.package import package
from monai_convformer.trained import fetch
from monai_convformer.trained.write import copy_bundle
from monai_convformer.workflows import TrainedModel
from tests.workflows.support import call, contents, failure, read, weights, write_dataset


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def image(dataset):
    return dataset / "images/case0.png"


def zipped(folder, name="sent.zip", **extra):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in (contents(folder) | extra).items():
            archive.writestr(str(path), content)
    return name


def edit_record(folder, **changes):
    (folder / "configs/run.json").write_text(json.dumps(read(folder / "configs/run.json") | changes))


def assert_same_model(one, other, image):
    np.testing.assert_array_equal(load(one).probabilities(image), load(other).probabilities(image))


def test_every_command_takes_an_archive(trained, train, dataset, image):
    archive = package(model=trained)
    cli.main(["predict", "--model", str(archive), "--input", str(image)])
    np.testing.assert_array_equal(Image.open("predictions/case0_seg.png"), load(trained)(image))
    call("evaluate", model=str(archive), dataset_dir=str(dataset))
    assert read(Path("evaluation/metrics.json"))["cases"] == 2
    tuned = train(Path("tuned"), finetune=str(archive), iterations=1)
    assert TrainedModel(tuned).record.learned >= TrainedModel(trained).record.learned
    assert package(model=archive, version="0.2.0").name == "convformer_trained_v0.2.0.zip"


def test_only_a_models_data_is_unpacked(trained, image, tmp_path):
    archive = zipped(trained, **{"../outside.txt": "", "scripts/own.py": "", "__MACOSX/._configs": ""})
    assert_same_model(archive, trained, image)
    kept = {path.as_posix() for path in contents(TrainedModel(archive).folder)}
    assert kept == {
        *("configs/task.json", "configs/run.json", "configs/metadata.json"),
        *("models/model.pt", "docs/README.md", "docs/data_license.txt"),
    }
    assert not list(tmp_path.parent.rglob("outside.txt"))


@pytest.mark.parametrize(
    "step",
    [
        "$open('ran', 'w')",
        "%other.json#steps",
        {"_target_": "builtins.open", "file": "ran", "mode": "w"},
        {"_target_": "SaveImaged", "keys": "image"},
        {"_target_": "Lambdad", "keys": "image", "func": None},
        {"_target_": "ScaleIntensityd", "keys": "$open('ran', 'w')"},
        {"_target_": "ScaleIntensityd", "keys": "$@plan.name and open('ran', 'w')"},
        {"_target_": "ScaleIntensityd", "keys": "image", "_mode_": "debug"},
    ],
    ids=str,
)
@pytest.mark.parametrize("key", ["preprocessing", "network_def", "config"])
def test_an_archive_runs_no_code(key, step, copy):
    part = {"_target_": "Compose", "transforms": [step]}
    edit_record(copy, **{key: {"network_def": part} if key == "config" else part})
    for _ in range(2):  # a refused model is not kept
        assert "If you trust its authors" in failure(load, zipped(copy))
    assert not Path("ran").exists()


def test_an_archive_may_have_plain_transforms_of_its_own(copy, trained, image):
    steps = read(copy / "configs/inference.json")["preprocessing"]
    steps["transforms"].append({"_target_": "ShiftIntensityd", "keys": ["image"], "offset": 0.5})
    edit_record(copy, preprocessing=steps)
    assert_same_model(zipped(copy), copy, image)
    assert not np.array_equal(load(copy).probabilities(image), load(trained).probabilities(image))


def test_bad_archives_are_refused_by_name(copy, monkeypatch):
    Path("cut.zip").write_bytes(Path(zipped(copy)).read_bytes()[:-500])
    assert "cut.zip: cannot be read as a zip" in failure(load, "cut.zip")
    assert "must hold one model" in failure(load, zipped(copy / "docs"))
    assert "is neither" in failure(load, "none.zip")
    assert "members" in failure(load, zipped(copy, **{"configs/crossval.json": '{"members": ["../up"]}'}))
    with patch.object(fetch, "MOST_BYTES", (copy / "models/model.pt").stat().st_size):
        assert "model.pt is larger than" in failure(load, zipped(copy))
    (copy / "models/model.pt").unlink()
    assert "lacks models/model.pt" in failure(load, zipped(copy))


class Hub(BaseHTTPRequestHandler):
    """The part of the Hub's interface that a download uses, for the one repository lab/boxes."""

    def do_GET(self):
        path, revisions = unquote(urlsplit(self.path).path), self.server.revisions
        self.server.asked.append(path)
        commits = {sha1(name.encode()).hexdigest(): folder for name, folder in revisions.items()}
        match path.strip("/").split("/"):
            case ["api", "models", "lab", "boxes", "revision", name] if name in revisions:
                self.reply(json.dumps({"id": "lab/boxes", "sha": sha1(name.encode()).hexdigest()}).encode())
            case ["api", "models", "lab", "boxes", "revision", _]:
                self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
            case ["api", "models", "lab", "boxes", "tree", commit]:
                files = [
                    {"type": "file", "path": name.as_posix(), "size": len(content), "oid": sha1(content).hexdigest()}
                    for name, content in contents(commits[commit]).items()
                ]
                self.reply(json.dumps(files).encode())
            case ["lab", "boxes", "resolve", commit, *name]:
                content = commits[commit].joinpath(*name).read_bytes()
                self.reply(content, headers={"X-Repo-Commit": commit, "ETag": sha1(content).hexdigest()})
            case _:
                self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, content, status=200, headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": str(len(content))} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.revisions, server.asked, address = {}, [], f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        fetch._download.cache_clear()
        yield server
        server.shutdown()


def test_a_model_comes_from_the_hub_at_its_revision(hub, trained, image, monkeypatch):
    hub.revisions |= {"main": package(model="busi", hub=True), "v1": package(model=trained, hub=True)}
    assert TrainedModel("hf:lab/boxes").task.name == "busi"
    cli.main(["predict", "--model", "hf://lab/boxes@v1", "--input", str(image)])
    np.testing.assert_array_equal(Image.open("predictions/case0_seg.png"), load(trained)(image))
    assert not [path for path in hub.asked if path.endswith((".py", "inference.json"))]
    with zipfile.ZipFile(package(model="hf:lab/boxes")) as again:
        assert again.read("convformer_boxes/docs/README.md").startswith(b"# `busi`")
        assert "convformer_boxes/models/metrics.json" in again.namelist()
    fetch._download.cache_clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert TrainedModel("hf:lab/boxes@v1").digest == TrainedModel(trained).digest


def test_the_hub_is_asked_only_when_it_is_named_and_is_not_trusted(hub, copy):
    hub.revisions["main"] = copy
    assert "is neither" in failure(load, "lab/boxes")
    assert "OWNER/NAME" in failure(load, "hf:boxes")
    assert not hub.asked
    for address in ("hf:lab/other", "hf:lab/boxes@v2"):
        assert f"{address}: cannot be downloaded" in failure(load, address)
    with patch.object(fetch, "MOST_BYTES", 1000):
        assert "larger than 1,000 bytes" in failure(load, "hf:lab/boxes")
    assert not Path("hub/models--lab--boxes/blobs").exists()
    edit_record(copy, preprocessing="$open('ran', 'w')")
    assert "If you trust its authors" in failure(load, "hf:lab/boxes")


def pushed(folder):
    """The card that MONAI would upload."""
    with patch("monai.bundle.scripts.huggingface_hub") as client:
        monai.push_to_hf_hub("lab/boxes", folder.name, str(folder.parent))
    client.HfApi().upload_folder.assert_called_once()
    return huggingface_hub.ModelCard.load(folder / "README.md")


def test_monai_pushes_weights_under_no_licence_but_their_own(copy):
    card = pushed(folder := package(model="acdc", hub=True))
    assert card.data.license == "cc-by-nc-sa-4.0"
    assert len(links := findall(r"\]\((.+?)\)", card.text)) > 3
    assert all((folder / link).is_file() for link in links)

    shutil.unpack_archive(package(model="acdc"), "unpacked")
    assert pushed(Path("unpacked/convformer_acdc")).data.license == "unknown"
    assert "No commercial use" in Path("unpacked/convformer_acdc/LICENSE").read_text()
    assert pushed(copy).data.license == "unknown"

    Path("terms.txt").write_text("Like the Apache License, Version 2.0, or the MIT License, but for research only.")
    card = pushed(folder := package(model=copy, hub=True, data_license="terms.txt"))
    assert card.data.license == "other"
    assert "for research only" in (folder / card.data.license_link).read_text()
    shutil.unpack_archive(package(model=copy, data_license="terms.txt"), "unpacked")
    assert pushed(Path("unpacked/convformer_copy")).data.license == "unknown"


@pytest.fixture
def folds(trained, tmp_path):
    for name in ("fold0", "fold1"):
        shutil.copytree(trained, tmp_path / "study" / name)
    changed = {
        name: tensor * 1.1 if tensor.is_floating_point() else tensor for name, tensor in weights(trained).items()
    }
    torch.save(changed, tmp_path / "study/fold1/models/model.pt")
    (tmp_path / "study/configs").mkdir()
    (tmp_path / "study/configs/crossval.json").write_text('{"format_version": 1, "members": ["fold0", "fold1"]}')
    return tmp_path / "study"


def test_a_cross_validation_is_the_ensemble_of_its_finished_members(folds, image):
    members = [folds / "fold0", folds / "fold1"]
    assert_same_model(folds, members, image)
    assert not np.array_equal(load(folds).probabilities(image), load(members[0]).probabilities(image))
    copy_bundle(folds, Path("served"))
    assert_same_model("served", members, image)
    assert_same_model([members[1], "served"], [members[1], *members], image)
    edit_record(members[1], progress={"finished": False})
    assert "not finished in fold1" in failure(load, folds)
    shutil.rmtree(members[1])
    assert "not finished in fold1" in failure(package, model=folds)


def test_an_ensembles_archive_predicts_and_is_scored_with_every_member(folds, image):
    archive = package(model=folds, dataset_dir=write_dataset(Path("new"), 2, seed=1, names=["a", "b"]))
    assert_same_model(archive, folds, image)
    shutil.unpack_archive(archive, "bundles")
    bundle = Path("bundles/convformer_study")
    assert len(read(bundle / "models/metrics.json")["weights"]) == 2
    assert "did not learn it" not in (bundle / "docs/README.md").read_text()
    (folds / "evaluation").mkdir()  # where a cross-validation pools its folds' scores
    shutil.copy(bundle / "models/metrics.json", folds / "evaluation")
    assert "by the one member that did not learn it" in (package(model=folds, hub=True) / "README.md").read_text()
    assert "members  2 models" in (bundle / "docs/README.md").read_text()
    call("inference", bundle / "configs", input=str(image), probabilities=True, output_dir="own")
    call("inference", model=str(folds), input=str(image), probabilities=True, output_dir="ours")
    assert contents(Path("own/probabilities")) == contents(Path("ours/probabilities")) != {}
    network = monai.load(bundle.name, bundle_dir="bundles", device="cpu")
    torch.testing.assert_close(network.state_dict(), dict(weights(folds / "fold0")), rtol=0, atol=0)
