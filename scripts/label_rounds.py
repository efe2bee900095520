"""Measures what a round of MONAI Label does to a model's Dice on other cases, and prints a table."""

import argparse
import json
import random
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import monai.bundle
import numpy as np
from PIL import Image

from monai_convformer import load
from monai_convformer.data.files import mask_suffix, read_labels, read_scan, write_mask
from monai_convformer.data.label_space import LabelSpace
from monai_convformer.data.layouts import Case, find_dataset
from monai_convformer.metrics import dice_per_class
from monai_convformer.trained.model import TrainedModel
from monai_convformer.trained.write import copy_bundle
from monai_convformer.utils.process import act_as_command
from monai_convformer.workflows.train.round_status import ROUNDS, STATUS
from scripts.markdown import print_header, print_row

Labelled = tuple[dict[str, str], np.ndarray]  # as MONAI Label hands it over, and its class map


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a run's folder or a shipped model")
    parser.add_argument("--dataset_dir", type=Path, required=True, help="with a test split that it has not learned")
    parser.add_argument("--skip", type=int, default=0, help="cases to leave out, after a seeded shuffle")
    parser.add_argument("--labels", type=int, nargs="+", default=[5, 10, 20], help="each is a round from the model")
    parser.add_argument("--gamma", type=float, default=1, help="for grey pictures: raise the levels to this power")
    parser.add_argument("--scale", type=float, default=1, help="for grey pictures: enlarge them within their frame")
    parser.add_argument("--epochs", type=int, default=50, help="by default as MONAI Label asks")
    typed = parser.parse_args(arguments)

    model = TrainedModel(typed.model)
    cases = sorted((case for case in find_dataset(typed.dataset_dir).cases if case.split == "test"), key=_name)
    random.Random(0).shuffle(cases)
    with TemporaryDirectory() as temporary:
        folder, space, most = Path(temporary), LabelSpace(model.task), max(typed.labels)
        shifted = [_shifted(case, space, typed.gamma, typed.scale, folder) for case in cases[typed.skip :]]
        before = _dice(model.folder, others := shifted[most:])
        print(f"Mean Dice on {len(others)} other cases: {before.mean():.3f} before any round.\n")
        print_header(["Labels", "Its judges' Dice", "Served", "The round's Dice", "Change (standard error)"])
        for count in typed.labels:
            copy_bundle(model.folder, bundle := folder / f"after-{count}")
            _round(bundle, [handed for handed, _ in shifted[:count]], typed.epochs, folder / "cache")
            status = json.loads((bundle / ROUNDS / "1" / STATUS).read_text(encoding="utf-8"))
            judged = (
                "none" if status["dice_after"] is None else "{dice_before:.3f} to {dice_after:.3f}".format(**status)
            )
            gains = (after := _dice(bundle / ROUNDS / "1", others)) - before
            change = f"{gains.mean():+.3f} ({gains.std(ddof=1) / len(gains) ** 0.5:.3f})"
            print_row([str(count), judged, "yes" if status["served"] else "no", f"{after.mean():.3f}", change])


def _name(case: Case) -> str:
    return case.name


def _shifted(case: Case, space: LabelSpace, gamma: float, scale: float, folder: Path) -> Labelled:
    scan, image = read_scan(case.images), case.images[0]
    classes, label = (
        space.truth(read_labels(case.labels, scan)).classes,
        folder / f"label-{image.name}{mask_suffix(scan)}",
    )
    if (gamma, scale) == (1, 1):
        write_mask(label, classes, scan)
    else:
        grey, image = np.rint(255 * (scan.array.mean(axis=0) / 255) ** gamma), folder / f"{image.stem}.png"
        _scaled(grey.astype(np.uint8), scale, Image.Resampling.BILINEAR).save(image)
        write_mask(label, classes := np.asarray(_scaled(classes, scale, Image.Resampling.NEAREST)), scan)
    return {"image": image.absolute().as_uri(), "label": label.as_uri(), "file": str(image)}, classes


def _scaled(pixels: np.ndarray, scale: float, resampling: Image.Resampling) -> Image.Image:
    middle = np.array(pixels.shape[::-1]) / 2
    box = (*(middle - middle / scale), *(middle + middle / scale))
    return Image.fromarray(pixels).transform(pixels.shape[::-1], Image.Transform.EXTENT, box, resampling)


def _round(bundle: Path, cases: list[dict[str, str]], epochs: int, cache: Path) -> None:
    """With the overrides of a request that leaves val_split at 0.2."""
    held = len(cases) - round(0.2 * len(cases))
    request: dict[str, Any] = {"train#dataset#data": cases[:held], "validate#dataset#data": cases[held:]}
    with redirect_stdout(sys.stderr):  # only the table goes to the standard output
        request |= {"bundle_root": str(bundle), "cache_dir": str(cache), "train#trainer#max_epochs": epochs}
        monai.bundle.run(config_file=str(bundle / "configs/train.json"), **request)


def _dice(model: Path, cases: Sequence[Labelled]) -> np.ndarray:
    """Of each case, on its own grid."""
    predictor = load(model, any_scan=True)
    masks = (predictor.finish(predictor.case(handed["file"]))["mask"] for handed, _ in cases)
    count = len(predictor.space) - 1
    return np.nanmean([dice_per_class(mask, case[1], count) for mask, case in zip(masks, cases, strict=True)], axis=1)


if __name__ == "__main__":
    act_as_command()
    main()
