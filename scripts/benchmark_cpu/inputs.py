"""Generated scans and pictures, and models that are trained on them. Each is made once."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from monai.bundle import run
from PIL import Image
from scipy import ndimage

from monai_convformer.data.phantom import make_case, write_phantom
from monai_convformer.trained.locations import OWN_BUNDLE, WEIGHTS
from monai_convformer.utils.storage import atomic_write, read_json, write_json
from scripts.benchmark_cpu.bench import Bench

HEART_TASK = read_json(OWN_BUNDLE / "configs/task_mmwhs.json")


def phantoms(bench: Bench) -> Path:
    folder = bench.folder / "phantoms"
    return folder if folder.exists() else write_phantom(folder, cases=2 if bench.quick else 5)


def ct_shape(bench: Bench) -> tuple[int, int, int]:
    return (64, 64, 48) if bench.quick else (512, 512, 300)


def ct(bench: Bench) -> tuple[Path, Path]:
    """A phantom enlarged to the size of an MM-WHS scan, alone in its folder, and its labels."""
    scan, reference, shape = bench.folder / "ct/heart.nii.gz", bench.folder / "heart_label.nii", ct_shape(bench)

    def write() -> None:
        image, labels, affine = make_case(np.random.default_rng(99))
        zoom = np.divide(shape, image.shape)
        noise = np.random.default_rng(0).integers(-30, 30, shape, dtype=np.int16)
        for path, voxels, added in ((reference, labels, 0), (scan, image, noise)):
            enlarged = ndimage.zoom(voxels, zoom, order=0) + added
            with atomic_write(path) as partial:
                nib.save(nib.Nifti1Image(enlarged, affine @ np.diag([*1 / zoom, 1])), partial)

    if not scan.exists():
        bench.forked(write)
    return scan, reference


def voxels(path: Path) -> np.ndarray:
    return np.asarray(nib.Nifti1Image.from_filename(path).dataobj)


def classes(path: Path) -> np.ndarray:
    """A mask with MM-WHS's label values, as classes from 0 to 7."""
    values = list(HEART_TASK["labels"].values())
    index = np.zeros(max(values) + 1, np.uint8)
    index[values] = range(len(values))
    return index[voxels(path).T].T


def train(bench: Bench, name: str, keys: dict[str, Any], **options: Any) -> None:
    """Run train.json on the phantoms, in this process, with `keys` in the task."""
    task = bench.folder / f"{name}.json"
    write_json(task, HEART_TASK | keys | {"validation_fraction": 0})
    folders: dict[str, Any] = {
        "dataset_dir": phantoms(bench),
        "output_dir": bench.folder / name,
        "cache_dir": bench.folder / "cache",
    }
    run(config_file=str(OWN_BUNDLE / "configs/train.json"), task=task, device="cpu", **folders, **options)


def heart_model(bench: Bench, preset: str, spacing: float, iterations: int, **keys: Any) -> Path:
    """Briefly trained, because the time to write and score a mask depends on its boundaries."""
    if not (bench.folder / preset / WEIGHTS).exists():
        options = {"preset": preset, "iterations": iterations, "train#trainer#max_epochs": 1}
        bench.forked(lambda: train(bench, preset, {"spacing": [spacing] * 3, **keys}, **options))
    return bench.folder / preset


def pictures(bench: Bench) -> Path:
    """The user's, or else dark blots on skin."""
    folder = bench.pictures or bench.folder / "pictures"
    if not folder.exists():
        folder.mkdir()
        random = np.random.default_rng(0)
        for number in range(3 if bench.quick else 600):
            away = np.hypot(*(np.indices((192, 256)).T - random.uniform(70, 130, 2)).T) > random.uniform(20, 70)
            pixels = np.where(away[..., None], (210, 170, 150), (110, 70, 50)) + random.integers(20, size=(192, 256, 1))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg")
    return folder
