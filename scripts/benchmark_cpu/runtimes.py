"""ONNX Runtime and OpenVINO on our own export. Each is timed where it is installed."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import nn

from scripts.benchmark_cpu.bench import Bench, Work
from scripts.timing import Timing


def timings(
    bench: Bench, build: Callable[[], nn.Module], patch: Sequence[int], precisions: Sequence[bool]
) -> Iterator[tuple[str, Timing]]:
    image, path = np.random.default_rng(0).normal(size=(1, 1, *patch)).astype("f"), bench.folder / "network.onnx"
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        return
    example = (torch.from_numpy(image),)
    bench.forked(
        lambda: torch.onnx.export(build().eval(), example, path, input_names=["x"], dynamo=False, opset_version=20)
    )
    yield "ONNX Runtime", bench.repeated(partial(_onnx_runtime, path, image, bench.threads), 2)
    if find_spec("openvino") and len(patch) == 2:  # it cannot convert a 3D GridSample
        ways = (partial(_openvino, path, image, bench.threads, half) for half in precisions)
        yield "OpenVINO", min(bench.repeated(way, 2) for way in ways)


def _onnx_runtime(path: Path, image: np.ndarray, threads: int) -> Work:
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    return partial(runtime.InferenceSession(path, options).run, None, {"x": image})


def _openvino(path: Path, image: np.ndarray, threads: int, half: bool) -> Work:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or the import would report home
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "bf16" if half else "f32"}
    return partial(import_module("openvino").Core().compile_model(path, "CPU", settings), image)
