"""Both apps in a real server, over HTTP. It answers 200 for wrong results too, so the results are what is checked."""

import gzip
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from monai_convformer import load
from tests.workflows.conftest import private_process  # noqa: F401
from tests.workflows.support import ROOT, call, contents, read, weights, write_dataset, write_task

PYTHON = ROOT / ".venv/monailabel/bin/python"
pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="needs MONAI Label: scripts/monailabel.sh --install")


class Client:
    def __init__(self, port, log):
        self.url, self.log = f"http://127.0.0.1:{port}", log

    def send(self, method, path, body=None, headers=()):
        request = Request(self.url + path, body, dict(headers), method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=300) as reply:
            return reply.read()

    def json(self, method, path, content=None):
        body = None if content is None else json.dumps(content).encode()
        return json.loads(self.send(method, path, body, {"Content-Type": "application/json"}))

    def form(self, method, path, params, label=None):
        parts = [b'name="params"\r\n\r\n' + json.dumps(params).encode()]
        if label:
            parts.append(f'name="label"; filename="{label.name}"\r\n\r\n'.encode() + label.read_bytes())
        body = b"".join(b"--frontier\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts)
        kind = {"Content-Type": "multipart/form-data; boundary=frontier"}
        return self.send(method, path, body + b"--frontier--\r\n", kind)

    def infer(self, image, **params):
        return self.form("POST", f"/infer/run?image={image}&output=image", params)

    def submit(self, image, label):
        self.form("PUT", f"/datastore/label?image={image}&tag=final", {}, label)

    def train(self, **params):
        self.json("POST", "/train/run", params)
        status = wait_for(lambda: {self.json("GET", "/train/")["status"]} & {"DONE", "ERROR"})
        assert status == {"DONE"}, self.log.read_text()[-3000:]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


@contextmanager
def serving(folder, *words):
    """The server for `folder/run` and `folder/studies`."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    client = Client(port, folder / "server.log")
    command = [PYTHON, "-m", "monai_convformer.label.serve", "--model=run", "--studies=studies", f"--port={port}"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "MONAI_LABEL_SESSION_PATH": str(folder / "sessions")}
    with client.log.open("w") as log:
        server = subprocess.Popen([*command, *words], cwd=folder, env=env, stdout=log, stderr=log, process_group=0)

    def is_up():
        assert server.poll() is None, client.log.read_text()[-3000:]
        try:
            return client.json("GET", "/info/")
        except URLError:
            return False

    try:
        wait_for(is_up)
        yield client
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def train_run(folder, shape, values, **task):
    data = write_dataset(folder / "data", count=20, shape=shape, values=values)
    options = {"dataset_dir": str(data), "task": str(write_task(folder / "task.json", **task)), "device": "cpu"}
    call("train", output_dir=str(folder / "run"), iterations=60, **options)
    (folder / "studies").mkdir()
    return write_dataset(folder / "new", count=4, shape=shape, values=range(1, len(values) + 1), seed=1)


def dice(mask, truth):
    assert mask.shape == truth.shape
    assert set(np.unique(mask)) == set(np.unique(truth))
    return min(2 * np.sum((mask == n) & (truth == n)) / np.sum([mask == n, truth == n]) for n in np.unique(truth))


def refusal(function, *args, **options):
    with pytest.raises(HTTPError) as caught:
        function(*args, **options)
    return caught.value.code, caught.value.read().decode()


def test_the_stock_app_segments_and_fine_tunes_volumes_by_indices(tmp_path):
    labels = {"background": 0, "Myocardium": 205, "Aorta": 250}
    new = train_run(tmp_path, (24, 20, 16), (205, 250), labels=labels)
    turn = np.array([[0.96, -0.28, 0, 30], [0.28, 0.96, 0, -12], [0, 0, 1, 7], [0, 0, 0, 1]])
    for path in new.glob("*/*"):  # oblique, and stored in another order and direction than the training data
        scan = nib.load(path).as_reoriented([[2, -1], [0, 1], [1, -1]])
        nib.save(nib.Nifti1Image(np.asarray(scan.dataobj).copy(), turn @ scan.affine), path)
    shutil.copytree(new / "images", tmp_path / "studies", dirs_exist_ok=True)
    truths = [nib.load(new / f"masks/case{number}.nii.gz") for number in range(4)]
    served, before = tmp_path / "runs/label-run/model/run", contents(tmp_path / "run")

    def segment():
        masks = [nib.Nifti1Image.from_bytes(gzip.decompress(client.infer(f"case{number}"))) for number in range(4)]
        np.testing.assert_allclose(masks[0].affine, truths[0].affine, atol=1e-4)
        found, wanted = (np.stack([scan.get_fdata() for scan in scans]).astype(int) for scans in (masks, truths))
        assert dice(found, wanted) > 0.6  # a flipped or transposed mask scores far less
        return found[0]

    with serving(tmp_path, "--stock") as client:
        info = client.json("GET", "/info/")
        assert "Zoo/Bundle" in info["name"]
        assert info["models"]["run"]["labels"] == {"myocardium": 1, "aorta": 2}
        first = segment()
        for name in ("case1", "case2", "case3"):
            client.submit(name, new / f"masks/{name}.nii.gz")
        client.train(max_epochs=1, val_split=0.3)
        second = segment()

    assert (first != second).any()
    assert not all(map(torch.equal, weights(served).values(), weights(tmp_path / "run").values()))
    assert [len(cases) for cases in read(served / "configs/run.json")["split"].values()] == [2, 1, 0]
    np.testing.assert_array_equal(load(served, "cpu")(new / "images/case0.nii.gz"), np.array([0, 205, 250])[second])
    assert contents(tmp_path / "run") == before


def test_our_app_on_pictures(tmp_path):
    new = train_run(tmp_path, (32, 48), (255,), labels={"background": 0, "Lesion": 255})
    studies, served = tmp_path / "studies", tmp_path / "runs/label-run/model/run"
    shutil.copytree(new / "images", studies, dirs_exist_ok=True)
    picture, truth = (np.asarray(Image.open(new / part / "case3.png")) for part in ("images", "masks"))
    Image.fromarray(picture).save(studies / "photo.jpeg", quality=90)
    noise = np.random.default_rng(0).integers(0, 60, picture.shape, dtype=np.uint8)
    Image.fromarray(noise + 10 * truth).save(studies / "faint.png")
    (studies / "broken.png").write_text("no picture")

    def segment(image, **params):
        return np.asarray(Image.open(io.BytesIO(client.infer(image, **params)), formats=["PNG"]))

    with serving(tmp_path) as client:
        assert client.json("GET", "/info/")["models"]["run"]["labels"] == {"Lesion": 1}
        first = segment("case3")
        assert min(dice(first, truth), dice(segment("photo"), truth)) > 0.8
        code, message = refusal(client.infer, "broken")
        assert (code, "broken.png" in message) == (422, True)
        for header in ({"Origin": "http://127.0.0.1:1"}, {"Host": "elsewhere.invalid"}):
            assert refusal(client.send, "GET", "/datastore/image?image=case0", None, header)[0] == 403

        order = [client.json("POST", "/activelearning/uncertain", {})["id"] for _ in range(8)]
        assert (order[0], order[6], order[7], len(set(order))) == ("faint", "broken", "faint", 7)

        for name in ("case0", "case1"):  # wider than the model would draw them, so that fine-tuning shows
            mask = np.asarray(Image.open(new / f"masks/{name}.png"))
            Image.fromarray(mask | np.roll(mask, 3, axis=1)).save(tmp_path / "label.png")
            client.submit(name, tmp_path / "label.png")
        client.train(max_epochs=2, val_split=0)
        assert segment("case3").sum() > first.sum()
        assert not all(map(torch.equal, weights(served).values(), weights(tmp_path / "run").values()))
        offered = client.json("GET", "/info/")["models"]["run"]["config"]["model_filename"]
        assert offered == ["model.pt", "../rounds/1/models/model.pt", "../rounds/0/models/model.pt"]
        np.testing.assert_array_equal(segment("case3", model_filename=offered[-1]), first)
        assert refusal(client.infer, "case3", model_filename="mdoel.pt")[0] == 422

        torch.save({f"module.{name}": tensor for name, tensor in weights(served).items()}, served / "models/model.pt")
        assert refusal(client.infer, "case3")[0] == 422
