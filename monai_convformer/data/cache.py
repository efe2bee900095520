"""Cases preprocessed once, kept on disk and read memory-mapped."""

import io
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose
from monai.utils import ensure_tuple

from ..errors import UserError, refuse
from ..storage import atomic_write, digest, files_digest
from .parallel import map_cases

VERSION = "1"  # part of the key: raise it when the readers or the transforms change their results
POINTS_PER_CLASS = 256


def cache_folder(chosen: Path | None) -> Path:
    """The folder is private to its owner, since it holds copies of the images."""
    folder = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monai_convformer"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


class CachedCases(torch.utils.data.Dataset):
    """`data`, a list of {"image", "label"} paths, after `transform`. The key covers the files and the transforms."""

    def __init__(self, data: Sequence[Mapping[str, Any]], transform: Compose, cache_dir: Path) -> None:
        self.data, self.folder = data, Path(cache_dir)
        steps = digest(VERSION, *map(_fingerprint, transform.flatten().transforms))
        self.keys, problems = map_cases(lambda case: self._prepare(case, transform, steps), data, "Preparing")
        refuse(problems)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        image, label, _ = self.arrays(index)
        return {"image": torch.from_numpy(image.astype(np.float32)), "label": torch.from_numpy(np.array(label))}

    def arrays(self, index: int) -> list[np.ndarray]:
        """The image, the class map, and the indices of equally many voxels of each class that is present."""
        try:
            return [np.load(path, mmap_mode="r") for path in self._paths(self.keys[index])]
        except (OSError, ValueError, EOFError) as error:
            raise UserError(
                f"{ensure_tuple(self.data[index]['image'])[0]}: its preprocessed copy is missing or damaged. "
                f"Delete {self.folder} and run again."
            ) from error

    def _paths(self, key: str) -> list[Path]:
        return [self.folder / f"{key}.{part}.npy" for part in ("image", "label", "points")]

    def _prepare(self, case: Mapping[str, Any], transform: Compose, steps: str) -> str:
        key = digest(steps, *(files_digest(map(Path, ensure_tuple(case[part]))) for part in ("image", "label")))
        if not all(path.is_file() for path in self._paths(key)):
            sample: Any = transform(case)
            image, label = np.asarray(sample["image"], dtype=np.float16), np.asarray(sample["label"], dtype=np.uint8)
            for path, array in zip(self._paths(key), (image, label, _class_points(label[0])), strict=True):
                with atomic_write(path) as partial:
                    np.save(partial, np.ascontiguousarray(array))
        return key


def _fingerprint(transform: object) -> bytes:
    """Pickled without the memo, which would make equal values differ by whether they are one object."""
    pickler = pickle.Pickler(buffer := io.BytesIO(), protocol=5)
    pickler.fast = True
    pickler.dump(transform)
    return buffer.getvalue()


def _class_points(classes: np.ndarray) -> np.ndarray:
    random = np.random.default_rng(0)
    rows = [np.empty((0, classes.ndim))]
    for index in range(1, int(classes.max()) + 1):
        if len(members := np.flatnonzero(classes == index)):
            voxels = np.unravel_index(random.choice(members, POINTS_PER_CLASS), classes.shape)
            rows.append(np.column_stack(voxels))
    return np.concatenate(rows).astype(np.int32)
