"""Both apps in a real server, over HTTP. It answers 200 for wrong results too, so the results are what is checked."""

import email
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
from urllib.parse import quote_plus
from urllib.request import ProxyHandler, Request, build_opener

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from scipy import ndimage

from monai_convformer import load
from tests.label import slicer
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

    def form(self, method, path, params, **files):
        parts = [b'name="params"\r\n\r\n' + json.dumps(params).encode()]
        for field, file in files.items():
            parts.append(f'name="{field}"; filename="{file.name}"\r\n\r\n'.encode() + file.read_bytes())
        body = b"".join(b"--frontier\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts)
        kind = {"Content-Type": "multipart/form-data; boundary=frontier"}
        return self.send(method, path, body + b"--frontier--\r\n", kind)

    def infer(self, image, **params):
        return self.form("POST", f"/infer/run?image={quote_plus(image)}&output=image", params)

    def submit(self, image, label, **params):
        self.form("PUT", f"/datastore/label?image={quote_plus(image)}", params, label=label)

    def options(self, section):
        """The plugin sends every option that the server offers, and the first of each list."""
        offered = self.json("GET", "/info/")[section]["run"]["config"]
        return {key: one[0] if isinstance(one, list) else one for key, one in offered.items()} | {"client_id": "user"}

    def draft(self, image):
        """As the plugin asks for it: a mask for each segment's name, and their place."""
        params = self.options("models") | {"result_extension": ".nrrd", "result_dtype": "uint8"}
        body = self.form("POST", f"/infer/run?image={quote_plus(image)}", params)
        kind = b"Content-Type: multipart/form-data; boundary=" + body.split()[0][2:] + b"\r\n\r\n"
        reply, mask = (part.get_payload(decode=True) for part in email.message_from_bytes(kind + body).get_payload())
        (path := self.log.with_name("draft.nrrd")).write_bytes(mask)
        values, affine = slicer.load(path)
        return {name: values == value for name, value in json.loads(reply)["label_names"].items()}, affine

    def save(self, image, segments, affine):
        values, info = slicer.export(segments)
        label = slicer.save(self.log.with_name("tmp_x.nii.gz"), values, affine)
        self.submit(image, label, label_info=info, client_id="user")

    def train(self, **params):
        """The round's last `train_stats`."""
        self.json("POST", "/train/run", self.options("trainers") | params)
        status = wait_for(lambda: {self.json("GET", "/train/")["status"]} & {"DONE", "ERROR"})
        assert status == {"DONE"}, self.log.read_text()[-3000:]
        stats = self.json("GET", "/info/")["train_stats"]["run"]
        assert stats["decision"] in self.log.read_text()
        assert any(stats["decision"] in line for line in self.json("GET", "/train/")["details"])
        return stats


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


def wider(mask):
    """Than the model draws it, so that there is something to learn."""
    return ndimage.maximum_filter(mask, 3)


def add_labelled(studies, shape, values):
    """Eight cases that were labelled elsewhere, in the dataset's own values, with the last class drawn wider."""
    more = write_dataset(
        studies.parent / "more", shape=shape, values=values, seed=2, names=[f"!{x}" for x in "abcdefgh"]
    )
    for path in more.glob("masks/*.png"):
        Image.fromarray(wider(np.asarray(Image.open(path)))).save(path)
    for path in more.glob("masks/*.gz"):
        mask = (scan := nib.load(path)).get_fdata()
        nib.save(nib.Nifti1Image(np.where(wider(mask) == values[-1], values[-1], mask), scan.affine), path)
    shutil.copytree(more / "images", studies, dirs_exist_ok=True)
    shutil.copytree(more / "masks", studies / "labels/final")


def test_the_stock_app_learns_volumes_classes_by_name(tmp_path):
    labels = {"background": 0, "Myocardium": 205, "Aorta": 250}
    new, studies = train_run(tmp_path, (24, 20, 16), (205, 250), labels=labels), tmp_path / "studies"
    turn = np.array([[0.96, -0.28, 0, 30], [0.28, 0.96, 0, -12], [0, 0, 1, 7], [0, 0, 0, 1]])
    for path in new.glob("*/*"):  # oblique, and stored in another order and direction than the training data
        scan = nib.load(path).as_reoriented([[2, -1], [0, 1], [1, -1]])
        nib.save(nib.Nifti1Image(np.asarray(scan.dataobj).copy(), turn @ scan.affine), path)
    names = ["scan #1", "$import os", "@#at", "100%#1.v2"]
    for number, name in enumerate(names):
        shutil.copy(new / f"images/case{number}.nii.gz", studies / f"{name}.nii.gz")
    truths = [nib.load(new / f"masks/case{number}.nii.gz") for number in range(4)]
    nib.save(nib.Nifti1Image(truths[0].get_fdata(), np.diag([15, 15, 20, 1])), studies / "giant.nii.gz")
    add_labelled(studies, (24, 20, 16), (205, 250))
    served, before = tmp_path / "runs/label-run/model/run", contents(tmp_path / "run")

    def segment():
        masks = [nib.Nifti1Image.from_bytes(gzip.decompress(client.infer(name))) for name in names]
        np.testing.assert_allclose(masks[0].affine, truths[0].affine, atol=1e-4)
        found, wanted = (np.stack([scan.get_fdata() for scan in scans]).astype(int) for scans in (masks, truths))
        assert dice(found, wanted) > 0.6  # a flipped or transposed mask scores far less
        return found[0]

    with serving(tmp_path, "--stock") as client:
        info = client.json("GET", "/info/")
        assert "Zoo/Bundle" in info["name"]
        assert info["models"]["run"]["labels"] == {"myocardium": 1, "aorta": 2}
        assert info["train_stats"]["run"]["best_metric"] > 0.6
        code, message = refusal(client.infer, "giant")
        assert (code, "any_scan" in message) == (422, True)
        first = segment()
        for name, truth in zip(names, truths, strict=True):
            classes = np.where(wider(truth.get_fdata() == 2), 2, truth.get_fdata())
            segments = {"background": classes == 0, "aorta": classes == 2, "myocardium": classes == 1}
            client.save(name, segments, client.draft(name)[1])
            saved = nib.load(studies / f"labels/final/{name}.nii.gz")  # as a program without the names sees it
            np.testing.assert_array_equal(saved.get_fdata(), classes)
        stats = client.train(max_epochs=15)
        assert stats["served"], stats
        assert (stats["epoch"], stats["total_epochs"], stats["best_metric"]) == (15, 15, stats["dice_after"])
        second = segment()

    assert (second == 2).sum() > (first == 2).sum()
    assert [len(cases) for cases in read(served / "configs/run.json")["split"].values()] == [10, 2, 0]
    in_float32 = load(served, "cpu", amp=False)  # as the stock app runs the network
    np.testing.assert_array_equal(in_float32(new / "images/case0.nii.gz"), np.array([0, 205, 250])[second])
    assert contents(tmp_path / "run") == before


def test_our_app_on_pictures(tmp_path):
    new = train_run(tmp_path, (32, 48), (255,), labels={"background": 0, "Lesion": 255})
    studies, served = tmp_path / "studies", tmp_path / "runs/label-run/model/run"
    shutil.copytree(new / "images", studies, dirs_exist_ok=True)
    picture, truth = (np.asarray(Image.open(new / part / "case3.png")) for part in ("images", "masks"))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(picture)).save(studies / "photo #1.JPEG", quality=90, dpi=(72, 72), exif=exif)
    noise = np.random.default_rng(0).integers(0, 60, picture.shape, dtype=np.uint8)
    Image.fromarray(noise + 10 * truth).save(studies / "faint.png")
    Image.fromarray(255 - picture).save(tmp_path / "inverted.png")
    (studies / "broken.png").write_text("no picture")
    add_labelled(studies, (32, 48), (255,))

    def segment(image, **params):
        return np.asarray(Image.open(io.BytesIO(client.infer(image, **params)), formats=["PNG"]))

    with serving(tmp_path) as client:
        assert client.json("GET", "/info/")["models"]["run"]["labels"] == {"Lesion": 1}
        first = segment("case3")
        assert min(dice(first, truth), dice(segment("photo #1"), truth)) > 0.8
        code, message = refusal(client.infer, "broken")
        assert (code, "broken.png" in message) == (422, True)
        for header in ({"Origin": "http://127.0.0.1:1"}, {"Host": "elsewhere.invalid"}):
            assert refusal(client.send, "GET", "/datastore/image?image=case0", None, header)[0] == 403

        order = [client.json("POST", "/activelearning/uncertain", {})["id"] for _ in range(8)]
        assert (order[0], order[6], order[7], len(set(order))) == ("faint", "broken", "faint", 7)

        assert refusal(client.form, "PUT", "/datastore/image?image=case0", {}, file=tmp_path / "inverted.png")[0] == 422
        again = slicer.save(tmp_path / "again.nii.gz", *slicer.load(studies / "case0.png"))
        client.form("PUT", "/datastore/image?image=case0", {}, file=again)
        client.form("PUT", "/datastore/image?image=inverted", {}, file=tmp_path / "inverted.png")
        assert "any_scan" in refusal(client.infer, "inverted")[1]
        assert segment("inverted", any_scan=True).shape == picture.shape

        for name, file in [("photo #1", "photo #1.JPEG"), *((f"case{n}", f"case{n}.png") for n in range(3))]:
            (segments, affine), (shown, place) = client.draft(name), slicer.load(studies / file)
            np.testing.assert_allclose(affine, place)
            assert dice(segments["Lesion"], shown > 150) > 0.8
            client.save(name, {"Note": shown == 0, "Lesion": wider(shown > 150)}, affine)
        check_that_no_label_is_lost(client, studies, tmp_path)

        assert client.train(max_epochs=15, val_split=0)["served"]
        assert segment("case3").sum() > first.sum()
        offered = client.json("GET", "/info/")["models"]["run"]["config"]["model_filename"]
        assert offered == ["model.pt", "../rounds/1/models/model.pt", "../rounds/0/models/model.pt"]
        np.testing.assert_array_equal(segment("case3", model_filename=offered[-1]), first)
        assert refusal(client.infer, "case3", model_filename="mdoel.pt")[0] == 422

        torch.save({f"module.{name}": tensor for name, tensor in weights(served).items()}, served / "models/model.pt")
        assert refusal(client.infer, "case3")[0] == 422


def check_that_no_label_is_lost(client, studies, folder):
    client.save("faint", *(draft := client.draft("faint")))
    whole, mask = (studies / "labels/final/faint.nii.gz").read_bytes(), np.ones((48, 32, 1), bool)
    (folder / "cut.nii.gz").write_bytes(whole[:-20])
    for attempt in (
        (client.submit, "faint", folder / "cut.nii.gz"),
        (client.save, "faint", {"Lesion": mask[:, :20].T}, draft[1]),
        (client.save, "faint", {"Renamed": mask}, draft[1]),
    ):
        code, message = refusal(*attempt)
        assert (code, "The label for faint" in message) == (422, True)
    assert client.send("GET", "/datastore/label?label=faint&tag=final") == whole

    Image.new("L", (48, 32)).save(folder / "label.png")
    client.submit("faint", folder / "label.png")
    client.send("DELETE", "/datastore/label?id=faint&tag=final")
    assert client.json("GET", "/datastore/")["completed"] == 12
    kept = sorted(studies.glob("labels/replaced/*/faint.*"))
    assert [path.read_bytes() for path in kept] == [whole, (folder / "label.png").read_bytes()]
    assert read(kept[0].with_name("info.json"))["label_info"] == [{"name": "Lesion", "idx": 1}]
