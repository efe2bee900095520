"""Cases preprocessed once, kept on disk and read memory-mapped."""

import io
import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, RandomizableTrait
from monai.utils import ensure_tuple

from monai_convformer.data.files import content_digest
from monai_convformer.data.parallel import map_cases
from monai_convformer.data.steps import listed
from monai_convformer.utils.distributed import rank, world_size
from monai_convformer.utils.errors import UserError, refuse
from monai_convformer.utils.storage import atomic_write, digest

VERSION = "1"  # part of the key: raise it when the readers or the transforms change their results
POINTS_PER_CLASS = 256
DAMAGED = (OSError, ValueError, EOFError)  # what numpy raises for a missing, overwritten or shortened file


def cache_folder(chosen: Path | None) -> Path:
    """The folder is private to its owner, since it holds copies of the images."""
    folder = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monai_convformer"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


class CachedCases(torch.utils.data.Dataset):
    """`data`, a list of {"image", "label"} paths, after `transform`. The key covers the files and the transforms."""

    def __init__(self, data: Sequence[Mapping[str, Any]], transform: Compose, cache_dir: Path) -> None:
        self.data, self.folder = data, Path(cache_dir)
        steps = digest(VERSION, *map(_fingerprint, listed(transform)))
        first = len(data) * rank() // world_size()  # each rank starts elsewhere, and finds the others' cases done
        turn = [*data[first:], *data[:first]]
        keys, problems = map_cases(lambda case: self._prepare(case, transform, steps), turn, "Preparing")
        refuse(problems)
        self.keys = [keys[index - first] for index in range(len(keys))]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        image, label, _ = self.arrays(index)
        arrays, meta = (
            {"image": image.astype(np.float32), "label": np.array(label)},
            {"filename_or_obj": self.name(index)},
        )
        return {key: MetaTensor(array, meta=dict(meta)) for key, array in arrays.items()}

    def name(self, index: int) -> str:
        return _name(self.data[index])

    def arrays(self, index: int) -> list[np.ndarray]:
        """The image, the class map, and the indices of equally many voxels of each class that is present."""
        try:
            return self._open(self.keys[index])
        except DAMAGED as error:
            raise UserError(
                f"{self.name(index)}: its preprocessed copy in {self.folder} was removed or damaged while in "
                "use. Run again to have it made anew."
            ) from error

    def _open(self, key: str) -> list[np.ndarray]:
        return [np.lib.format.open_memmap(path, "r") for path in self._paths(key)]

    def _paths(self, key: str) -> list[Path]:
        return [self.folder / f"{key}.{part}.npy" for part in ("image", "label", "points")]

    def _prepare(self, case: Mapping[str, Any], transform: Compose, steps: str) -> str:
        key = digest(steps, content_digest(case["image"]), content_digest(case["label"]))
        with suppress(*DAMAGED):
            self._open(key)
            return key
        sample: Any = transform(case)
        image, label = np.asarray(sample["image"]), np.asarray(sample["label"], dtype=np.uint8)
        if not (largest := float(np.abs(image).max())) <= float(np.finfo(np.float16).max):
            raise UserError(
                f"{_name(case)}: reaches {largest:g} after preprocessing, which float16 cannot hold. "
                "End the preprocessing with a transform that normalises the intensities."
            )
        arrays = image.astype(np.float16), label, _class_points(label[0])
        for path, array in zip(self._paths(key), arrays, strict=True):
            with atomic_write(path) as partial:
                np.save(partial, np.ascontiguousarray(array))
        return key


def _name(case: Mapping[str, Any]) -> str:
    return str(ensure_tuple(case["image"])[0])


def _fingerprint(transform: object) -> bytes:
    """Pickled without the memo, which would make equal values differ by whether they are one object."""
    if isinstance(transform, RandomizableTrait):
        raise UserError(
            f"The preprocessing step {type(transform).__name__} is random, and preprocessing is done only once. "
            "Move it to train#augmentation."
        )
    pickler = pickle.Pickler(buffer := io.BytesIO(), protocol=5)
    pickler.fast = True
    try:
        pickler.dump(transform)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"The preprocessing step {type(transform).__name__} cannot be pickled, which the cache needs to tell "
            "whether it has changed. Use a class or a function of a module in place of a lambda."
        ) from error
    return buffer.getvalue()


def _class_points(classes: np.ndarray) -> np.ndarray:
    random = np.random.default_rng(0)
    rows = [np.empty((0, classes.ndim))]
    for index in range(1, int(classes.max()) + 1):
        if len(members := np.flatnonzero(classes == index)):
            voxels = np.unravel_index(random.choice(members, POINTS_PER_CLASS), classes.shape)
            rows.append(np.column_stack(voxels))
    return np.concatenate(rows).astype(np.int32)
