"""Pretrained encoders: reading them, when the planner takes one, the Hub and its absence, and a run's later life."""

import json
import shutil
import socket
import threading
import time
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import onnxruntime
import pytest
import torch
from huggingface_hub import constants
from monai import bundle as monai
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from monai_convformer import crossval, load
from monai_convformer.commands.crossval.folds import CrossValidation
from monai_convformer.commands.package import package
from monai_convformer.data.planning.encoder import DEFAULT
from monai_convformer.data.task import read_task
from monai_convformer.networks import VisionTransformer
from monai_convformer.options import CrossvalOptions
from monai_convformer.trained import encoders, published
from monai_convformer.trained.encoders import Unavailable, encoder_folder, find_encoder
from monai_convformer.workflows import train_options
from monai_convformer.workflows.config import paths_as_typed
from monai_convformer.workflows.dataset import study, typed_choices
from tests.workflows.support import (
    CONFIGS,
    assert_same_run,
    at,
    call,
    contents,
    failure,
    read,
    terminate,
    weights,
    write_dataset,
    write_task,
)

WIDTH, PATCH, GRID, DEPTH, COMMIT = 64, 4, 3, 4, "c0ffee" + "0" * 34
NAMES = {  # a layer's parts: in transformers, in timm, and in torch's TransformerEncoderLayer
    ("norm1", "norm1", "norm1"): (WIDTH,),
    ("norm2", "norm2", "norm2"): (WIDTH,),
    ("attention.output.dense", "attn.proj", "self_attn.out_proj"): (WIDTH, WIDTH),
    ("mlp.fc1", "mlp.fc1", "linear1"): (32, WIDTH),
    ("mlp.fc2", "mlp.fc2", "linear2"): (WIDTH, 32),
}


def write_encoder(folder, library="transformers", registers=0, seed=0):
    """A small DINOv2 as `library` saves it. Returns its function, made of torch's own layers."""
    random, timm = torch.Generator().manual_seed(seed), library == "timm"

    def draw(*shape):
        return 0.3 * torch.randn(shape, generator=random)

    kernel, bias, table = draw(WIDTH, 3, PATCH, PATCH), draw(WIDTH), draw(1, 1 + GRID**2, WIDTH)
    first, extra = draw(1, 1, WIDTH), draw(1, registers, WIDTH)
    stem = "patch_embed.proj" if timm else "embeddings.patch_embeddings.projection"
    saved, layers = {f"{stem}.weight": kernel, f"{stem}.bias": bias}, []
    if timm and registers:
        saved |= {"cls_token": first + table[:, :1], "pos_embed": table[:, 1:], "reg_token": extra}
    elif timm:
        saved |= {"cls_token": first, "pos_embed": table}
    else:
        saved |= {"embeddings.cls_token": first, "embeddings.position_embeddings": table}
        saved |= {"embeddings.register_tokens": extra} if registers else {}
    for index in range(DEPTH):
        own, state = {}, {}
        for names, shape in NAMES.items():
            for kind, value in (("weight", draw(*shape)), ("bias", draw(shape[0]))):
                own[f"{names[timm]}.{kind}"] = state[f"{names[2]}.{kind}"] = value
        for kind, value in (("weight", draw(3 * WIDTH, WIDTH)), ("bias", draw(3 * WIDTH))):
            state[f"self_attn.in_proj_{kind}"] = value
            parts = [f"attention.attention.{part}.{kind}" for part in ("query", "key", "value")]
            own |= {f"attn.qkv.{kind}": value} if timm else dict(zip(parts, value.chunk(3), strict=True))
        for number, scaled in ((1, "self_attn.out_proj"), (2, "linear2")):
            scale = own[f"ls{number}.gamma" if timm else f"layer_scale{number}.lambda1"] = draw(WIDTH)
            state[f"{scaled}.weight"] = state[f"{scaled}.weight"] * scale[:, None]
            state[f"{scaled}.bias"] = state[f"{scaled}.bias"] * scale
        saved |= {f"{'blocks' if timm else 'encoder.layer'}.{index}.{name}": value for name, value in own.items()}
        layers.append(nn.TransformerEncoderLayer(WIDTH, 1 if timm else 4, 32, 0, "gelu", 1e-6, True, True))
        layers[-1].load_state_dict(state)
    folder.mkdir(parents=True)
    save_file({name: value.clone() for name, value in saved.items()}, folder / "model.safetensors")
    config = {"model_type": "dinov2", "num_attention_heads": 4}
    (folder / "config.json").write_text(json.dumps({"architecture": "vit_small_patch14_dinov2"} if timm else config))
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\nAn encoder.")

    def function(image, depth):
        tokens = torch.cat([first, F.conv2d(image, kernel, bias, PATCH).flatten(2).mT], 1) + table
        tokens = nn.Sequential(*layers[:depth])(torch.cat([tokens[:, :1], extra, tokens[:, 1:]], 1))
        return F.layer_norm(tokens[:, 1 + registers :], [WIDTH]).unflatten(1, (GRID, GRID))

    return function


def loaded(encoder, folder):
    published.load_backbone(network := VisionTransformer(encoder.backbone), folder, encoder.name)
    return network


def planned(dataset, **typed):
    options = train_options(dataset_dir=dataset, device="cpu", **typed)
    return study(options, 0, typed_choices(options)).task


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(tmp_path):
    write_encoder(tmp_path / "private/my encoder")
    return tmp_path / "private/my encoder"


@pytest.fixture
def run(train, tmp_path_factory):
    """A finished run, whose encoder's folder is gone."""
    if not (base := tmp_path_factory.getbasetemp() / "with_encoder").exists():
        write_encoder(encoder := base / "private/my encoder")
        train(base / "run", pretrained=encoder, iterations=6, val_interval=10)
        shutil.rmtree(encoder)
    return base / "run"


def point_hub_at(monkeypatch, tmp_path, port):
    address = f"http://127.0.0.1:{port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` under any name, and yields the revision and file of each request."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(tuple(self.path.split("/")[-2:]))
            file = folder / asked[-1][1]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            own = {"ETag": sha1(content).hexdigest()} if content else {"X-Error-Code": "EntryNotFound"}
            for key, value in ({"Content-Length": str(len(content)), "X-Repo-Commit": COMMIT} | own).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_hub_at(monkeypatch, tmp_path, server.server_port)
        yield asked
        server.shutdown()


@pytest.mark.parametrize("registers", [0, 4])
@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_each_librarys_files_give_the_published_function(library, registers, tmp_path):
    function, image = write_encoder(tmp_path / "one", library, registers), torch.randn(1, 3, *[GRID * PATCH] * 2)
    encoder = find_encoder(tmp_path / "one")
    assert (encoder.licence, encoder.backbone.taps, encoder.backbone.frozen) == ("cc-by-nc-4.0", (2, 3), 1)
    expected = torch.cat([function(image, 2), function(image, 3)], -1)
    torch.testing.assert_close(loaded(encoder, tmp_path / "one")(image), expected, atol=1e-4, rtol=0)


def test_the_real_default_is_as_planned_and_trains(hub_settings, train, tmp_path, monkeypatch):
    if hub_settings["HF_HUB_OFFLINE"]:
        pytest.skip("HF_HUB_OFFLINE is set")
    for name, value in hub_settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(encoders, "ANSWER_SECONDS", 120)
    source = encoders._snapshot(DEFAULT.name, DEFAULT.revision)
    assert find_encoder(source).backbone == DEFAULT.backbone
    assert published.read_licence(source) == DEFAULT.licence

    run = train(tmp_path / "run", pretrained=DEFAULT.name, iterations=2, val_interval=10)
    ours, theirs = weights(run), load_file(source / "model.safetensors")
    moved = [
        (ours[f"pretrained.backbone.layers.{i}.fc1.weight"] - theirs[f"encoder.layer.{i}.mlp.fc1.weight"]).abs().max()
        for i in (0, 8)
    ]
    assert 0 == moved[0] < moved[1] < 1e-3
    assert "facebook/dinov2-small at ed25f3a, licence apache-2.0" in (run / "docs/README.md").read_text()


def test_the_planner_takes_the_default_where_it_pays_and_asks_the_hub_nothing(dataset, tmp_path, hub):
    for typed in ({}, {"minutes": 20}, {"iterations": 1000}, {"preset": "small"}):
        assert planned(dataset, **typed).pretrained.name == DEFAULT.name
    assert planned(dataset).pretrained.backbone.stride == 4  # 8 x 8 tokens on 32 x 32 pixels
    own = [{"pretrained": "none"}, {"pretrained": False}, {"variant": "full"}, {"preset": "paper"}]
    for typed in (*own, {"task": CONFIGS.parent / "models/busi/configs/task.json"}, {"iterations": 20}):
        assert planned(dataset, **typed).pretrained is None
    assert planned(dataset, minutes=0.2).pretrained is None
    volumes = write_dataset(tmp_path / "volumes", count=3, shape=(16, 16, 16))
    assert planned(volumes).pretrained is None
    assert "slice by slice" in failure(planned, volumes, pretrained=DEFAULT.name)
    assert planned(volumes, pretrained=DEFAULT.name, task=write_task(tmp_path / "t.json", patch=[16, 16])).pretrained
    (slices := tmp_path / "slices.json").write_text('{"patch": [16, 16]}')
    assert [bool(planned(volumes, task=slices, minutes=minutes).pretrained) for minutes in (3, 20)] == [False, True]
    (field := tmp_path / "field.json").write_text('{"scale": 1}')
    assert planned(dataset, task=field).pretrained is None
    assert not hub


def test_none_is_none_however_it_is_typed():
    for text in ("none", "None", "NONE"):
        typed = paths_as_typed(["--pretrained", text]).get("pretrained", text)
        assert train_options(pretrained=typed).pretrained == Path("none")
    assert paths_as_typed(["--pretrained", "None"])  # which MONAI would take for Python's


@pytest.mark.parametrize("is_silent", [False, True], ids=["refused", "silent"])
def test_without_a_connection_the_default_gives_way_at_once(is_silent, train, refused, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(encoders, "ANSWER_SECONDS", 0.2)
    monkeypatch.setattr("monai_convformer.data.planning.encoder.LEAST_BUDGET", {2: {"iterations": 1}})
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if is_silent:
            port.listen()
        point_hub_at(monkeypatch, tmp_path, port.getsockname()[1])
        began = time.monotonic()
        with pytest.raises(Unavailable):
            encoder_folder(DEFAULT, None)
        assert time.monotonic() - began < 5
        assert "cannot be downloaded" in refused(tmp_path / "asked", pretrained=DEFAULT.name)
        assert not (tmp_path / "asked").exists()
        run = train(tmp_path / "run", task=None, iterations=1, val_interval=10)
    assert "Training starts from scratch" in "".join(capsys.readouterr())
    assert read(run / "configs/task.json")["pretrained"] is None


def test_a_name_is_pinned_and_only_data_is_fetched(hub, folder, monkeypatch):
    (folder / "README.md").unlink()
    encoder = find_encoder(Path("lab/encoder"))
    assert (encoder.name, encoder.revision, encoder.licence) == ("lab/encoder", COMMIT, None)
    assert {*hub} == {("main", "config.json"), (COMMIT, "README.md"), (COMMIT, "model.safetensors")}
    hub.clear()
    assert (encoder_folder(encoder, None) / "model.safetensors").is_file()
    assert not hub
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_encoder(Path("hf:lab/encoder")) == encoder


def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub, folder):
    (folder / "config.json").write_text('{"architecture": "resnet18"}')
    assert "lab/other: is a 'resnet18' model" in failure(find_encoder, Path("lab/other"))
    assert {file for _, file in hub} == {"config.json"}


def test_mistakes_are_named(folder, trained, run, refused, tmp_path):
    assert "neither a folder" in failure(find_encoder, tmp_path / "missing")
    assert "no pretrained encoder" in refused(tmp_path / "a", finetune=str(trained), pretrained=folder)
    assert "has the encoder my encoder" in refused(tmp_path / "a", finetune=str(run), pretrained="none")
    assert "Give that as --pretrained" in refused(tmp_path / "a", task=str(run / "configs/task.json"))
    assert "takes no pretrained" in refused(tmp_path / "a", pretrained=folder, **read(CONFIGS / "dynunet.json"))
    write_encoder(other := tmp_path / "other/my encoder", seed=1)
    for given in ("none", other, DEFAULT.name):
        assert "started with the encoder" in refused(run, resume=True, iterations=6, pretrained=given)
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    assert "damaged" in failure(find_encoder, folder)
    save_file({"head": torch.zeros(1)}, file)
    assert "does not fit" in failure(find_encoder, folder)
    file.rename(folder / "pytorch_model.bin")
    assert "safetensors only" in failure(find_encoder, folder)


def test_a_run_resumes_without_the_encoders_files(run, folder, train, refused, tmp_path):
    job = {"pretrained": folder, "iterations": 6, "val_interval": 10}
    refused(tmp_path / "run", **job | at(3, terminate))
    shutil.rmtree(folder)
    assert_same_run(train(tmp_path / "run", resume=True, **job), run)
    (tmp_path / "run/checkpoint/state.pt").unlink()
    torch.testing.assert_close(weights(train(tmp_path / "run", resume=True, iterations=6)), weights(run))


def test_its_terms_follow_the_weights_through_an_archive_and_fine_tuning(run, train, dataset, tmp_path):
    assert not [name for name, content in contents(run).items() if b"private/" in content]
    archive = package(model=run)
    tuned = train(tmp_path / "tuned", finetune=str(archive), iterations=2, val_interval=10)
    hub = package(model=tuned, hub=True)
    for file in (run / "docs/data_license.txt", hub / "README.md", hub / "LICENSE"):
        assert file.read_text().count("SPDX-License-Identifier: cc-by-nc-4.0") == 1
    frozen = "pretrained.backbone.layers.0.fc1.weight"
    assert torch.equal(weights(hub)[frozen], weights(run)[frozen])
    image = dataset / "images/case0.png"
    assert (load(archive, "cpu")(image) == load(run, "cpu")(image)).all()


def test_a_round_of_monai_label_trains_it_gently(run, dataset, tmp_path):
    bundle = shutil.copytree(run, tmp_path / "bundle")
    cases = [{"image": str(image), "label": str(dataset / "masks" / image.name)} for image in dataset.glob("images/*")]
    handed = {"train#dataset#data": cases, "validate#dataset#data": [], "train#trainer#max_epochs": 1}
    call("train", bundle / "configs", bundle_root=str(bundle), device="cpu", iterations=2, **handed)
    name = "pretrained.backbone.layers.2.fc1.weight"
    rate = read_task(run / "configs/task.json").pretrained_rate
    assert 0 < (weights(bundle / "rounds/1")[name] - weights(run)[name]).abs().max() < 0.2 * rate
    assert "my encoder" in (bundle / "rounds/1/docs/data_license.txt").read_text()


def test_all_folds_share_it(options, folder, tmp_path):
    job = options | {"iterations": 1, "folds": 2, "val_interval": 10, "output_dir": tmp_path / "folds"}
    crossval(**job, pretrained=folder, fold=0)
    write_encoder(other := tmp_path / "other/my encoder", seed=1)
    assert "another --pretrained" in failure(crossval, **job, pretrained=other)
    folds = crossval(**job, pretrained=folder)
    assert {read(task)["pretrained"]["name"] for task in folds.glob("fold*/configs/task.json")} == {"my encoder"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_it_exports(run, tmp_path, monkeypatch):
    monkeypatch.chdir(run)
    files = {"config_file": "configs/inference.json", "meta_file": "configs/metadata.json"}
    monai.ckpt_export("network_def", tmp_path / "model.ts", "models/model.pt", **files)
    monai.onnx_export("network_def", tmp_path / "model.onnx", "models/model.pt", **files)
    network, image, other = load(run, "cpu").network, torch.randn(1, 1, 32, 32), torch.randn(2, 1, 19, 45)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: image.numpy()})
    with torch.no_grad():
        torch.testing.assert_close(torch.from_numpy(logits), network(image), rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(torch.jit.load(tmp_path / "model.ts")(other), network(other), rtol=1e-3, atol=1e-3)


def test_the_folds_of_a_baseline_are_planned_without_an_encoder(dataset, tmp_path):
    options = CrossvalOptions(dataset_dir=dataset, output_dir=tmp_path / "study", device="cpu", baseline="dynunet")
    assert planned(dataset).pretrained and CrossValidation(options).setup.task.pretrained is None
