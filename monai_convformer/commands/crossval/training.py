"""Training the folds: one after another in this process or, on several GPUs, in a process for each."""

import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from monai.bundle import ConfigParser

from monai_convformer.commands.crossval.folds import LOGS, CrossValidation
from monai_convformer.data.cache import CachedCases
from monai_convformer.trained.locations import stock_preprocessing
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import write_json
from monai_convformer.workflows.calling import run_workflow
from monai_convformer.workflows.dataset import as_data

logger = logging.getLogger(__name__)

GO_ON = "To go on, repeat the command"
POLL_SECONDS = 0.5


class Device(NamedTuple):
    """A process that is shown one GPU alone takes no memory on the others."""

    name: str
    environment: Mapping[str, str] = {}


def devices_for(device: torch.device, typed: object) -> list[Device]:
    """Every visible GPU, unless the option names one or another kind of device."""
    if device.type != "cuda" or str(typed or "cuda") != "cuda":
        return [Device(str(device))]
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = listed.split(",")[:count] if listed else map(str, range(count))
    return [Device("cuda", {"CUDA_VISIBLE_DEVICES": gpu.strip()}) for gpu in visible]


def train_folds(folds: CrossValidation, due: Sequence[int], devices: Sequence[Device]) -> None:
    with TemporaryDirectory() as scratch:
        write_json(task_file := Path(scratch, "task.json"), folds.setup.task.model_dump(mode="json"))
        jobs = {number: folds.train_options(number, task_file) for number in due}
        if min(len(jobs), len(devices)) > 1:
            _fill_cache(folds)
            _train_side_by_side(jobs, devices[: len(jobs)], folds.folder / LOGS)
            return
        for place, (number, options) in enumerate(jobs.items(), 1):
            logger.info(f"\nFold {number} ({place} of {len(jobs)} to train)")
            _train_here(options | {"device": folds.options.device})
            gc.collect()  # a config's parts refer to each other, and hold the GPU's memory until then


def _train_here(options: Mapping[str, Any]) -> None:
    try:
        trainer = run_workflow("train", options)["train#trainer"]
    except UserError as error:
        raise UserError(_for_crossval(str(error))) from None
    if trainer.signal:  # it came too late to stop this fold
        raise UserError(f"Stopped by {signal.Signals(trainer.signal).name}. {GO_ON}.")


def _for_crossval(message: str) -> str:
    """A stopped run would have its own folder given as --output_dir."""
    start, advice, _ = message.partition(GO_ON)
    return f"{start}{advice}." if advice else message


def _fill_cache(folds: CrossValidation) -> None:
    """Or every process would prepare the same cases at the same time."""
    parser = ConfigParser({"plan": folds.setup.task, "preprocessing": stock_preprocessing()})
    cases = [as_data(case) for case in folds.cases if case.split != "test"]
    CachedCases(cases, parser.get_parsed_content("preprocessing"), folds.options.cache)


def _train_side_by_side(jobs: Mapping[int, Mapping[str, Any]], devices: Sequence[Device], logs: Path) -> None:
    """A device on which a fold fails takes no other, and the rest go on."""
    waiting, idle, problems = [*jobs], [*devices], []
    running: dict[int, tuple[subprocess.Popen, Device]] = {}
    threads = max(1, torch.get_num_threads() // len(devices))
    with _stopping(running):
        while running or (waiting and idle):
            while waiting and idle:
                number, device = waiting.pop(0), idle.pop(0)
                running[number] = _start(jobs[number], device, threads, log := logs / f"fold{number}.log"), device
                logger.info(f"Fold {number} is training. Its progress is in {log}.")
            time.sleep(POLL_SECONDS)
            for number in [number for number, (process, _) in running.items() if process.poll() is not None]:
                process, device = running.pop(number)
                if process.returncode:
                    problems.append(f"Fold {number}: {_last_words(logs / f'fold{number}.log', process.returncode)}")
                    logger.warning(f"Fold {number} has failed.")
                else:
                    idle.append(device)
                    logger.info(f"Fold {number} is finished.")
    if problems:
        raise UserError("\n".join(problems))


def _start(options: Mapping[str, Any], device: Device, threads: int, log: Path) -> subprocess.Popen:
    flags = [f"--{name}={value}" for name, value in {**options, "device": device.name}.items()]
    own = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        command = [sys.executable, "-P", "-m", "monai_convformer", "train", *flags]
        environment = {**os.environ, **own, **device.environment}
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)


def _last_words(log: Path, status: int) -> str:
    """The mistake that a process ended on, or else where to look."""
    output = log.read_text(encoding="utf-8", errors="replace")
    _, said, message = output.partition("error: ")
    if said and status == 1 and "Traceback" not in output:
        return _for_crossval(message.strip())
    return f"its process ended with status {status}. See {log}."


@contextmanager
def _stopping(running: Mapping[int, tuple[subprocess.Popen, Device]]) -> Iterator[None]:
    """However this process is stopped, the `running` folds save their checkpoints and end with it."""
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        yield
    except KeyboardInterrupt:
        raise UserError(f"Stopped. {GO_ON}.") from None
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, before)
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.wait()
