"""Times the network, inference from file to file, scoring and start-up on the CPU, each beside its peer."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.metrics import compute_average_surface_distance, compute_dice, compute_hausdorff_distance
from monai.networks.nets import UNETR, DynUNet, SwinUNETR
from scipy import ndimage
from torch import nn

from monai_convformer import ConvFormer
from monai_convformer.data.phantom import make_case
from monai_convformer.metrics import score_case
from monai_convformer.training import DeepDiceCELoss, TrainingStep, make_optimizer
from monai_convformer.training.memory import keep_freed_memory
from monai_convformer.workflows import TrainedModel
from monai_convformer.workflows.locations import OWN_BUNDLE
from scripts import stock_configs
from scripts.markdown import print_row
from scripts.timing import Timing, measure

Row = tuple[str, Timing, str, Timing]

CLASSES, CT_SHAPE = 8, (512, 512, 300)
# Linux counts a parent's memory in its child's peak, so a small process stands between.
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print("", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
BATCHES = {
    "tiny": ([8, 1, 128, 128], [2, 1, 64, 64, 64]),
    "small": ([8, 1, 192, 192], [2, 1, 64, 64, 64]),
    "paper": ([2, 1, 192, 192], [2, 1, 48, 48, 48]),
}
PEERS: dict[str, Callable[[], nn.Module]] = {
    "itself on the references": partial(ConvFormer, 3, 1, CLASSES, backend="reference"),
    "SwinUNETR, feature size 48": partial(SwinUNETR, 1, CLASSES, feature_size=48),
    "DynUNet": partial(DynUNet, 3, 1, CLASSES, [3] * 6, [1] + [2] * 5, [2] * 5, [32, 64, 128, 256, 320, 320]),
    "UNETR": partial(UNETR, 1, CLASSES, (64, 64, 64)),
}


def network_rows() -> Iterator[Row]:
    def forward(network: nn.Module) -> Timing:
        with torch.no_grad():
            return measure(partial(network.eval(), torch.randn(1, 1, 64, 64, 64)), "cpu")

    def step(preset: str, shape: list[int], backend: str) -> Timing:
        network = ConvFormer(len(shape) - 2, 1, CLASSES, preset, deep_supervision=True, backend=backend)
        update = TrainingStep(network, DeepDiceCELoss(), make_optimizer(network, "adamw", 1e-4, 0.0))
        return measure(partial(update, torch.randn(shape), torch.randint(CLASSES, shape)), "cpu", seconds=2)

    keep_freed_memory()  # as training does; it serves the peers too
    ours = forward(ConvFormer(3, 1, CLASSES))
    for name, build in PEERS.items():
        yield "`paper` forward, 64x64x64", ours, name, forward(build())
    for preset, shapes in BATCHES.items():
        for shape in shapes:
            work = f"`{preset}` step, {shape[0]} of {'x'.join(map(str, shape[2:]))}"
            yield work, step(preset, shape, "auto"), "itself on the references", step(preset, shape, "reference")


def python(*arguments: object) -> Timing:
    """The wall time and peak memory of a new process."""
    start = time.perf_counter()
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return Timing(time.perf_counter() - start, int(result.stdout.split()[-1]) * 1024)


def bundle(config: Path, **options: object) -> Timing:
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    return python("-m", "monai.bundle", "run", "--config_file", config, *flags)


def predictions(work: str, model: Path, images: Path, folder: Path) -> Row:
    """Our inference config and a stock one, with the same network, weights and windows."""
    folder.mkdir()
    (folder / "stock.json").write_text(json.dumps(stock_configs.inference(TrainedModel(model), images, folder)))
    ours = partial(bundle, OWN_BUNDLE / "configs/inference.json", model=model, device="cpu")
    ours(input=min(images.iterdir()), output_dir=folder / "warm-up")  # fills the kernels' cache
    return work, ours(input=images, output_dir=folder / "ours"), "a stock MONAI config", bundle(folder / "stock.json")


def ct_rows(folder: Path) -> Iterator[Row]:
    """A phantom enlarged to the size of an MM-WHS scan, and a `tiny` model at the spacing planned for those."""
    image, labels, affine = make_case(np.random.default_rng(99))
    zoom = np.divide(CT_SHAPE, image.shape)
    noise = np.random.default_rng(0).integers(-30, 30, CT_SHAPE, dtype=np.int16)
    scan = nib.Nifti1Image(ndimage.zoom(image, zoom, order=0) + noise, affine @ np.diag([*1 / zoom, 1]))
    (folder / "ct").mkdir()
    nib.save(scan, folder / "ct/heart.nii.gz")
    task = json.loads((OWN_BUNDLE / "configs/task_mmwhs.json").read_text()) | {"spacing": [1.6] * 3}
    (folder / "task.json").write_text(json.dumps(task))
    training = {"task": folder / "task.json", "iterations": 150, "device": "cpu", "cache_dir": folder / "cache"}
    bundle(OWN_BUNDLE / "configs/train.json", output_dir=folder / "run", **training, **{"train#trainer#max_epochs": 1})
    yield predictions("512x512x300 CT, file to mask", folder / "run", folder / "ct", folder / "ct-masks")

    names, values = zip(*task["labels"].items(), strict=True)
    index = np.zeros(max(values) + 1, np.uint8)
    index[list(values)] = range(len(values))
    predicted = index[np.asarray(nib.load(folder / "ct-masks/ours/heart_seg.nii.gz").dataobj)]  # type: ignore[attr-defined]
    reference, spacing = np.asfortranarray(ndimage.zoom(index[labels], zoom, order=0)), scan.header.get_zooms()
    ours = once(partial(score_case, predicted, reference, names[1:], spacing))
    yield (
        "All scores for that mask",
        ours,
        "MONAI's metrics",
        once(partial(monai_scores, predicted, reference, spacing)),
    )


def monai_scores(predicted: np.ndarray, reference: np.ndarray, spacing: tuple[float, ...]) -> None:
    for index in range(1, CLASSES):
        pair = [torch.from_numpy(classes == index)[None, None] for classes in (predicted, reference)]
        sizes = [float(size) for size in spacing]
        compute_dice(pair[0], pair[1])
        for percentile in (None, 95):
            compute_hausdorff_distance(pair[0], pair[1], True, percentile=percentile, spacing=sizes)
        compute_average_surface_distance(pair[0], pair[1], True, symmetric=True, spacing=sizes)


def once(work: Callable[[], object]) -> Timing:
    start = time.perf_counter()
    work()
    return Timing(time.perf_counter() - start, None)


def picture_rows(pictures: Path, folder: Path) -> Iterator[Row]:
    count = len(list(pictures.iterdir()))
    yield predictions(f"{count} pictures, folder to masks", OWN_BUNDLE, pictures, folder / "masks")
    one = bundle(OWN_BUNDLE / "configs/inference.json", input=min(pictures.iterdir()), output_dir=folder / "one")
    yield "One picture, from start to exit", one, "`import monai.bundle`", python("-c", "import monai.bundle")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=["pictures", "ct", "network"], nargs="+", default=["pictures", "ct", "network"]
    )
    parser.add_argument("--pictures", type=Path, help="a folder of dermoscopy JPEGs, without which they are skipped")
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} thread(s); torch {torch.__version__}\n")
    print_row(["Work", "Ours", "Against", "Theirs", "Speed-up"])
    print_row(["---"] * 5)
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "pictures": picture_rows(options.pictures, Path(folder)) if options.pictures else (),
            "ct": ct_rows(Path(folder)),
            "network": network_rows(),
        }
        for part in options.only:
            for work, ours, peer, theirs in parts[part]:
                print_row([work, str(ours), peer, str(theirs), f"{theirs.seconds / ours.seconds:.1f}x"])


if __name__ == "__main__":
    main()
