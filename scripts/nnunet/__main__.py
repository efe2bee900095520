"""Trains nnU-Net and ConvFormer on the same cases, and prints their scores and times. Repeat it to go on."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from monai_convformer.commands.compare import compare
from monai_convformer.commands.score import score_masks
from monai_convformer.trained.record import read_record
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.explain import explain
from monai_convformer.utils.storage import read_json
from monai_convformer.workflows import train_options
from monai_convformer.workflows.dataset import Study, study
from scripts.markdown import print_header, print_row
from scripts.nnunet import exchange
from scripts.settings import keep_settings

PEER = Path(__file__).with_name("peer.py")
OURS, MIRRORED = "ConvFormer", {"nnU-Net": True, "nnU-Net, unmirrored": False}
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0"}  # as our commands do


class Contest:
    """Both methods on one dataset. Each works in its own process, one after the other."""

    def __init__(self, given: argparse.Namespace) -> None:
        self.given, self.root = given, given.output_dir.resolve()
        self.theirs, self.ours = self.root / "nnunet", self.root / "convformer"
        self.options = train_options(dataset_dir=given.dataset_dir, device=given.device, cache_dir=given.cache_dir)
        self.plan = _checked(study(self.options, 0, {}))
        self.learned, self.tested = [*self.plan.split.train, *self.plan.split.val], self.plan.split.test
        settings = {name: getattr(given, name) for name in ("minutes", "steps", "memory_gb", "share")}
        cases = [self.plan.facts[case.name].pixels for case in (*self.learned, *self.tested)]
        keep_settings(self.root, settings | {"cases": cases})

    def train_theirs(self) -> dict[str, Any]:
        if not (done := self.theirs / "training.json").is_file():
            exchange.export(self.plan.task, self.learned, self.tested, self.theirs / "raw/Dataset001_Shared")
            self._peer("train", minutes=self.given.minutes, least_steps=self.given.steps, memory=self.given.memory_gb)
        return read_json(done)

    def train_ours(self, minutes: float) -> None:
        data = ["--dataset_dir", self.given.dataset_dir, "--cache_dir", self.options.cache]
        self._convformer("train", *data, "--output_dir", self.ours, "--minutes", minutes, "--resume", True)

    def predict(self, method: str) -> float:
        """The seconds from the test images to their masks, start-up included. The masks are then scored."""
        masks, raw = self.root / "masks" / method, self.theirs / "predictions"
        for folder in (masks, raw):
            shutil.rmtree(folder, ignore_errors=True)
        if method == OURS:
            images = [image for case in self.tested for image in case.images]
            arguments = ["--model", self.ours, "--output_dir", masks, "--preview", False, "--any_scan"]
            seconds = self._convformer("predict", *arguments, "--input", *images)
        else:
            seconds = self._peer("predict", output_dir=str(raw), mirror=MIRRORED[method])
            exchange.restore(self.plan.task, self.tested, raw, masks)
        data = {"dataset_dir": self.given.dataset_dir, "cache_dir": self.given.cache_dir}
        score_masks(masks=masks, model=self.ours, output_dir=self.root / "scores" / method, **data)
        return seconds

    def _peer(self, work: str, **settings: Any) -> float:
        command = self.given.python, PEER, work, self.theirs, self.options.device, json.dumps(settings)
        return _run(*command, **KEEP_FREED_MEMORY)

    def _convformer(self, *arguments: object) -> float:
        return _run(sys.executable, "-m", "monai_convformer", *arguments, "--device", self.options.device)


def main(arguments: Sequence[str] | None = None) -> None:
    sys.excepthook = explain
    given = _parser().parse_args(arguments)
    with redirect_stdout(sys.stderr):  # only the tables go to the standard output
        contest = Contest(given)
        theirs = contest.train_theirs()
        contest.train_ours(round(given.share * theirs["minutes"], 3))
        seconds = {method: contest.predict(method) for method in (*MIRRORED, OURS)}
        scores = [contest.root / "scores" / method for method in seconds]
        comparison = compare(evaluations=scores, names=[*seconds], output_dir=contest.root / "comparison")

    ours = read_record(contest.ours).progress
    print(
        f"{len(contest.learned)} cases to learn from and {len(contest.tested)} to test. nnU-Net {theirs['version']} "
        f"planned {theirs['configuration']} for {theirs['memory_gb']} GB: {theirs['batch']} patches of "
        f"{' x '.join(map(str, theirs['patch']))}.\n"
    )
    print_header(["Method", "Minutes of training", "Steps", "Seconds to predict"])
    for method, predicting in seconds.items():
        minutes, steps = (ours.minutes, ours.iterations) if method == OURS else (theirs["minutes"], theirs["steps"])
        print_row([method, f"{minutes:.1f}", f"{steps:,}", f"{predicting:.1f}"])
    print(f"\n{comparison.markdown()}")


def _checked(plan: Study) -> Study:
    if not plan.split.test:
        raise UserError("--dataset_dir: the comparison needs a labelled test split.")
    if plan.task.partial or plan.task.regions:
        raise UserError("--dataset_dir: the comparison needs labels that are complete and do not overlap.")
    return plan


def _run(*command: object, **environment: str) -> float:
    start = time.perf_counter()
    if subprocess.run([*map(str, command)], stdout=sys.__stderr__, env=os.environ | environment).returncode:
        raise UserError(f"{' '.join(map(str, command[:4]))} failed. Its own message is above.")
    return time.perf_counter() - start


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m scripts.nnunet", description=__doc__, allow_abbrev=False)
    parser.add_argument("--dataset_dir", type=Path, required=True, help="with a labelled test split")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--python", default=sys.executable, help="of an environment that has nnunetv2")
    parser.add_argument("--minutes", type=float, default=60, help="of nnU-Net's training; by default 60")
    parser.add_argument("--steps", type=int, default=2_000, help="that it takes at least; by default 2000")
    parser.add_argument("--memory_gb", type=float, help="its memory target; by default the largest that fits the time")
    parser.add_argument("--share", type=float, default=0.25, help="of its time that we get; by default 0.25")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    parser.add_argument("--cache_dir", type=Path, help="where our preprocessed cases are kept")
    return parser


if __name__ == "__main__":
    main()
