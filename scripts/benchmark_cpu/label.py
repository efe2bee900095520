"""A click on "run" in a MONAI Label server on this machine."""

import json
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from scripts.benchmark_cpu import files, inputs
from scripts.benchmark_cpu.bench import Bench, Row, by, flags, status_bytes
from scripts.timing import Timing

PYTHON = Path(sys.prefix, "monailabel/bin/python")
AS_SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8"}
CLICKS, START_SECONDS = 3, 120


def click_rows(bench: Bench) -> Iterator[Row | str]:
    """From the request that 3D Slicer's plugin sends to the last byte of the mask, after one earlier request."""
    if not PYTHON.exists():
        yield "Skipped: install MONAI Label with scripts/monailabel.sh --install."
        return
    scan, model = inputs.ct(bench)[0], inputs.split_model(bench, files.tiny_model(bench), files.FEW - 1)
    theirs, _ = files.predict(bench, files.SHORT, model, scan.parent, specks=True)
    ours = _clicks(bench, model, scan)
    result = f"{ours.seconds / theirs.seconds:.2f}x the time"
    yield Row(f"{by(inputs.ct_shape(bench))}, a warm click", ours, files.SHORT, theirs, result)


def _clicks(bench: Bench, model: Path, scan: Path) -> Timing:
    """The median, each on a copy of the scan that the server has not read, and the server's peak memory."""
    studies, app = (Path(mkdtemp(dir=bench.folder)) for _ in range(2))
    for number in range(1 + CLICKS):
        shutil.copy(scan, studies / f"scan{number}.nii.gz")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = map(str, flags(model=model, studies=studies, app_dir=app, port=port))
    command, log = [str(PYTHON), "-m", "monai_convformer.label.serve", *options], bench.folder / "label.log"
    environment = bench.environment | {"CUDA_VISIBLE_DEVICES": "", "MONAI_LABEL_SESSION_PATH": str(app / "sessions")}

    def click(number: int) -> float:
        url = f"http://127.0.0.1:{port}/infer/{model.name}?image=scan{number}"
        start = time.perf_counter()
        with build_opener(ProxyHandler({})).open(url, urlencode({"params": json.dumps(AS_SLICER)}).encode()) as reply:
            if b"NRRD" not in reply.read():
                raise RuntimeError(f"The reply holds no mask:\n{log.read_text()}")
        return time.perf_counter() - start

    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as server:
        try:
            if not _comes_up(server, port):
                raise RuntimeError(f"The server did not start:\n{log.read_text()}")
            _, *warm = map(click, range(1 + CLICKS))
            return Timing(statistics.median(warm), status_bytes("VmHWM", server.pid))
        finally:
            server.kill()


def _comes_up(server: subprocess.Popen, port: int) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return True
        time.sleep(0.2)
    return False
