"""Generated scans and pictures, and models that are trained on them. Each is made once."""

import shutil
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai.bundle import run
from PIL import Image
from scipy import ndimage
from scipy.cluster.vq import kmeans2

from monai_convformer import load
from monai_convformer.data.phantom import make_case, write_phantom
from monai_convformer.trained.locations import OWN_BUNDLE, TASK, WEIGHTS
from monai_convformer.utils.storage import atomic_write, read_json, write_json
from scripts.benchmark_cpu.bench import Bench

HEART_TASK = read_json(OWN_BUNDLE / "configs/task_mmwhs.json")
SLIGHTLY, SPECK_VOXELS = 0.01, 20


def phantoms(bench: Bench) -> Path:
    folder = bench.folder / "phantoms"
    return folder if folder.exists() else write_phantom(folder, cases=2 if bench.quick else 5)


def ct_shape(bench: Bench) -> tuple[int, int, int]:
    return (64, 64, 48) if bench.quick else (512, 512, 300)


def ct(bench: Bench, repeats: int = 1) -> tuple[Path, Path]:
    """A phantom enlarged to the size of an MM-WHS scan, alone in its folder, and its labels.

    With 2 `repeats` along each axis, the same number of voxels spans a trunk's field of view.
    """
    scan, reference = bench.folder / f"ct{repeats}/heart.nii.gz", bench.folder / f"heart{repeats}_label.nii"

    def write() -> None:
        image, labels, affine = make_case(np.random.default_rng(99))
        zoom = np.divide(ct_shape(bench), image.shape) / repeats
        noise = np.random.default_rng(0).integers(-30, 30, ct_shape(bench), dtype=np.int16)
        for path, voxels, added in ((reference, labels, 0), (scan, image, noise)):
            enlarged = np.tile(ndimage.zoom(voxels, zoom, order=0), [repeats] * 3) + added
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


def split_model(bench: Bench, model: Path, parts: int) -> Path:
    """`model` with its structures split into `parts` classes in all, each of which has its specks removed.

    Training so many would take hours. A structure's parts are clusters of the features that the last layer is given.
    """
    folder = bench.folder / f"split{parts}"

    def write() -> None:
        predictor, seen = load(model, "cpu"), []
        last: Any = predictor.network.decoder.deconv_stem  # type: ignore[union-attr]
        last.register_forward_hook(lambda _, given, logits: seen.append((given[0], logits[..., ::2, ::2, ::2])))
        predictor.case(min((phantoms(bench) / "ct_train").iterdir()))
        features, logits = (torch.cat(part).float().movedim(1, -1).flatten(0, -2) for part in zip(*seen, strict=True))
        structures = len(predictor.task.labels) - 1
        wholes = [0, *(1 + index % structures for index in range(parts))]
        state, key = predictor.network.state_dict(), "decoder.deconv_stem.conv"
        weight, bias = state[f"{key}.weight"][:, wholes], state[f"{key}.bias"][wholes]
        for structure in range(1, structures + 1) if parts > structures else ():
            own = features[(logits[:, structure] - logits.amax(1)).topk(len(logits) // 200).indices]
            classes = np.flatnonzero(np.equal(wholes, structure))
            centres = torch.from_numpy(kmeans2((own - own.mean(0)).numpy(), len(classes), minit="++", seed=0)[0])
            # Slightly, so that the nearest centre wins within the structure and its outline stays.
            weight[:, classes] += SLIGHTLY * centres.T[..., None, None, None]
            bias[classes] -= SLIGHTLY * (centres @ own.mean(0) + centres.square().sum(1) / 2)
        heads = {name: tensor[wholes] for name, tensor in state.items() if name.startswith("decoder.coarse_heads.")}
        shutil.copytree(model, folder, ignore=shutil.ignore_patterns("checkpoint", "inference.json", "evaluate.json"))
        torch.save(state | heads | {f"{key}.weight": weight, f"{key}.bias": bias}, folder / WEIGHTS)
        labels = {"labels": {"background": 0} | {f"part {n}": n for n in range(1, parts + 1)}, "label_aliases": {}}
        record = read_json(folder / "configs/run.json")
        record["task"] |= labels
        record["network_def"]["out_channels"] = parts + 1
        record["progress"]["speck_voxels"] = dict.fromkeys(range(1, parts + 1), SPECK_VOXELS)
        write_json(folder / "configs/run.json", record)
        write_json(folder / TASK, read_json(folder / TASK) | labels)

    if not folder.exists():
        bench.forked(write)
    return folder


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
