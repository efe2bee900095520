"""Predictions from file to file, scores and start-up."""

import sysconfig
from collections.abc import Generator, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp

import nibabel as nib
import numpy as np
import torch
from monai.bundle import run
from monai.metrics import compute_average_surface_distance, compute_dice, compute_hausdorff_distance

from monai_convformer.data.files.values import count_values
from monai_convformer.metrics import score_case
from monai_convformer.trained.locations import OWN_BUNDLE
from monai_convformer.utils.storage import read_json, write_json
from monai_convformer.workflows import TrainedModel
from scripts.benchmark_cpu import inputs, stock_configs
from scripts.benchmark_cpu.bench import Bench, Row, Work, by, flags
from scripts.benchmark_cpu.stock_configs import Settings
from scripts.timing import Timing

INFERENCE = OWN_BUNDLE / "configs/inference.json"
BUNDLE = ("-m", "monai.bundle", "run", "--config_file")
SHORT = "`convformer predict`"
COMMANDS = {
    "`python -m monai.bundle run`": (*BUNDLE, INFERENCE),
    SHORT: (Path(sysconfig.get_path("scripts"), "convformer"), "predict"),
}
TINY_SPACING, QUICK_SPACING = 1.6, 6.0  # millimetres
FEW, MANY = 8, 117  # classes, with the background


def ct_rows(bench: Bench) -> Iterator[Row | str]:
    """An enlarged phantom with eight classes, from file to mask. Whole processes; ours also writes previews."""
    scan, model = inputs.ct(bench)[0], tiny_model(bench)
    work = f"{by(inputs.ct_shape(bench))}, {_described(model)}"
    ours, stock = yield from _against_stock(bench, work, model, scan.parent)
    same = bench.forked(lambda: np.mean(inputs.classes(_mask(ours)) == inputs.voxels(_mask(stock))))
    yield f"The stock config resamples in its own way. Its mask and ours agree on {same:.2%} of the voxels."


def class_rows(bench: Bench) -> Iterator[Row | str]:
    """A CT of a trunk's size from file to mask, by one network with two last layers. Whole processes; specks go."""
    scan = inputs.ct(bench, repeats=2)[0]
    few, many = (inputs.split_model(bench, tiny_model(bench), count - 1) for count in (FEW, MANY))
    (theirs, _), (ours, masks) = (predict(bench, SHORT, model, scan.parent, specks=True) for model in (few, many))
    work, result = f"{by(inputs.ct_shape(bench))}, {_described(many)}", f"{ours.seconds / theirs.seconds:.1f}x the time"
    yield Row(f"{work}, {MANY} classes", ours, f"The same with {FEW} classes", theirs, result)
    found = bench.forked(lambda: len(count_values(inputs.voxels(_mask(masks)))))
    specks = len(read_json(masks / "results.json")[0].get("removed", ()))
    yield f"The mask holds {found} of the {MANY} classes, after the removal of {specks:,} specks."


def picture_rows(bench: Bench) -> Iterator[Row]:
    """From a folder to masks, with the default model. Whole processes; ours also writes previews."""
    folder = inputs.pictures(bench)
    work = f"{len(list(folder.iterdir()))} {'' if bench.pictures else 'generated '}pictures"
    yield from _against_stock(bench, work, OWN_BUNDLE, folder)


def start_rows(bench: Bench) -> Iterator[Row]:
    """A whole prediction of one picture, with the kernels cached."""
    picture, bare = min(inputs.pictures(bench).iterdir()), bench.python("-c", "import monai.bundle")
    for command in COMMANDS:
        ours, _ = predict(bench, command, OWN_BUNDLE, picture)
        yield Row(command, ours, "`import monai.bundle` alone", bare, f"{ours.seconds - bare.seconds:+.1f} s")


def score_rows(bench: Bench) -> Iterator[Row]:
    """The `tiny` model's mask of the CT. Memory is what scoring adds to the two masks."""
    scan, reference = inputs.ct(bench)
    mask = _mask(predict(bench, SHORT, tiny_model(bench), scan.parent)[1])
    spacing = [float(side) for side in nib.Nifti1Image.from_filename(scan).header.get_zooms()]
    names = list(inputs.HEART_TASK["labels"])[1:]

    def ours() -> Work:
        return partial(score_case, inputs.classes(mask), inputs.classes(reference), names, spacing)

    def theirs() -> Work:
        return partial(_monai_scores, inputs.classes(mask), inputs.classes(reference), len(names), spacing)

    peer = "MONAI's Dice, Hausdorff, HD95 and surface distance"
    yield Row(f"All scores, {by(inputs.ct_shape(bench))}", bench.once(ours), peer, bench.once(theirs))


def _against_stock(bench: Bench, work: str, model: Path, images: Path) -> Generator[Row, None, tuple[Path, Path]]:
    """Both have the same weights, patch and overlap. Returns the folders of our masks and of the peer's."""
    _cache_kernels(bench, model)  # the stock config uses them too

    def stock(settings: Settings) -> tuple[Timing, Settings, Path]:
        folder = Path(mkdtemp(dir=bench.folder))
        write_json(folder / "stock.json", stock_configs.inference(TrainedModel(model), images, folder, settings))
        return bench.python(*BUNDLE, folder / "stock.json"), settings, folder

    tried = map(stock, stock_configs.candidates(len([*images.iterdir()]), bench.threads))
    theirs, settings, folder = min(tried, key=lambda result: result[0].seconds)
    for command in COMMANDS:
        ours, masks = predict(bench, command, model, images)
        yield Row(f"{work}, by {command}", ours, f"A stock MONAI config around our network: {settings}", theirs)
    return masks, folder


@cache
def predict(bench: Bench, command: str, model: Path, images: Path, specks: bool = False) -> tuple[Timing, Path]:
    """Each time into a new folder, since masks that are there would be kept."""
    _cache_kernels(bench, model)
    folder = Path(mkdtemp(dir=bench.folder))
    options = flags(model=model, input=images, output_dir=folder, device="cpu", keep_largest=specks)
    return bench.python(*COMMANDS[command], *options), folder


@cache
def _cache_kernels(bench: Bench, model: Path) -> None:
    folder = inputs.pictures(bench) if model == OWN_BUNDLE else inputs.phantoms(bench) / "ct_train"
    image, output = min(folder.iterdir()), mkdtemp(dir=bench.folder)
    bench.forked(lambda: run(config_file=str(INFERENCE), model=model, input=image, output_dir=output, device="cpu"))


def tiny_model(bench: Bench) -> Path:
    return inputs.heart_model(bench, "tiny", *((QUICK_SPACING, 10) if bench.quick else (TINY_SPACING, 120)))


def _described(model: Path) -> str:
    task = TrainedModel(model).task
    return f"`{task.preset}` at {max(task.spacing or ())} mm, patch {by(task.patch)}"


def _mask(folder: Path) -> Path:
    return next(folder.glob("heart*.nii.gz"))


def _monai_scores(predicted: np.ndarray, reference: np.ndarray, structures: int, spacing: list[float]) -> None:
    for index in range(1, structures + 1):
        one, other = (torch.from_numpy(classes == index)[None, None] for classes in (predicted, reference))
        compute_dice(one, other)
        for percentile in (None, 95):
            compute_hausdorff_distance(one, other, True, percentile=percentile, spacing=spacing)
        compute_average_surface_distance(one, other, True, symmetric=True, spacing=spacing)
