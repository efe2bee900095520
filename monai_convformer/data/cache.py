"""Cases preprocessed once, kept on disk and read memory-mapped."""

import io
import mmap
import os
import pickle
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, RandomizableTrait
from monai.utils import ensure_tuple

from monai_convformer.data.files import content_digest
from monai_convformer.data.files.frame_links import remove_links
from monai_convformer.data.files.values import count_values
from monai_convformer.data.label_space import UNLABELLED
from monai_convformer.data.parallel import map_cases
from monai_convformer.data.steps import listed
from monai_convformer.utils.distributed import rank, world_size
from monai_convformer.utils.errors import UserError, refuse
from monai_convformer.utils.storage import atomic_write, digest

VERSION = "3"  # part of the key: raise it when the readers or the transforms change their results
POINTS_PER_CLASS = 256
UNUSED_DAYS = 30
ENTRY = re.compile(r"[0-9a-f]{24}(\.(case|json|(image|label|points)\.npy))")  # the folder may hold users' files too
DAMAGED = (OSError, ValueError, EOFError)  # what numpy raises for a missing, overwritten or shortened file


def cache_folder(chosen: Path | None) -> Path:
    """The folder is private to its owner, since it holds copies of the images."""
    folder = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monai_convformer"
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{folder}: the cache of preprocessed cases cannot be written there. Give another --cache_dir.")
    return folder


def trim_cache(folder: Path, most_bytes: float, in_use_since: float) -> int:
    """Remove what was long unused and, above `most_bytes`, what was used longest ago. Returns the size that is left."""
    remove_links(folder, stale := in_use_since - UNUSED_DAYS * 86400)
    entries = []
    for path in folder.iterdir():
        with suppress(OSError):  # another run may be trimming too
            entries += [(path.stat().st_mtime, path.stat().st_size, path)] * bool(ENTRY.fullmatch(path.name))
    total = sum(size for _, size, _ in entries)
    for used, size, path in sorted(entries):
        if used < stale or (total > most_bytes and used < in_use_since):
            with suppress(OSError):
                path.unlink()
                total -= size
    return total


class CachedCases(torch.utils.data.Dataset):
    """`data`, a list of {"image", "label"} paths, after `transform`. The key covers the files and the transforms."""

    def __init__(self, data: Sequence[Mapping[str, Any]], transform: Compose, cache_dir: Path) -> None:
        self.data, self.transform, self.folder = data, transform, Path(cache_dir)
        self.steps = digest(VERSION, *map(_fingerprint, listed(transform)))
        first = len(data) * rank() // world_size()  # each rank starts elsewhere, and finds the others' cases done
        turn = [*data[first:], *data[:first]]
        keys, problems = map_cases(self._prepare, turn, "Preparing")
        refuse(problems)
        self.keys = [keys[index - first] for index in range(len(keys))]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image, label, _, known = self.arrays(index)
        arrays = {"image": image.astype(np.float32), "label": np.array(label)}
        meta = {"filename_or_obj": self.name(index)}
        return {key: MetaTensor(array, meta=dict(meta)) for key, array in arrays.items()} | {"known": known.tolist()}

    def name(self, index: int) -> str:
        return _name(self.data[index])

    def arrays(self, index: int) -> list[np.ndarray]:
        """The image, the class map, equally many voxels of each class, and for a partial task the drawn structures."""
        with suppress(*DAMAGED):
            return self._open(self.keys[index])
        if self._prepare(self.data[index]) != self.keys[index]:  # another run may have trimmed the cache
            raise UserError(f"{self.name(index)}: was changed while in use, and its preprocessed copy is gone.")
        return self._open(self.keys[index])

    def _open(self, key: str) -> list[np.ndarray]:
        """An entry is four arrays in NumPy's format, one after another."""
        arrays: list[np.ndarray] = []
        with (self.folder / f"{key}.case").open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            for _ in range(4):
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                arrays.append(np.frombuffer(mapped, dtype, prod(shape), file.tell()).reshape(shape))
                file.seek(arrays[-1].nbytes, os.SEEK_CUR)
        return arrays

    def _prepare(self, case: Mapping[str, Any]) -> str:
        key = digest(self.steps, content_digest(case["image"]), content_digest(case["label"]))
        with suppress(*DAMAGED):
            self._open(key)
            (self.folder / f"{key}.case").touch()
            return key
        sample: Any = self.transform(case)
        image, label = np.asarray(sample["image"]), np.asarray(sample["label"], dtype=np.uint8)
        if not (largest := float(np.abs(image).max())) <= float(np.finfo(np.float16).max):
            raise UserError(
                f"{_name(case)}: reaches {largest:g} after preprocessing, which float16 cannot hold. "
                "End the preprocessing with a transform that normalises the intensities."
            )
        known = sample["truth"].known if sample["label_space"].partial else np.ones(0, bool)
        with atomic_write(self.folder / f"{key}.case") as partial, partial.open("wb") as file:
            for array in (image.astype(np.float16), label, _class_points(label[0]), known):
                np.save(file, np.ascontiguousarray(array))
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
    found = count_values(classes).keys()
    # Where few voxels are labelled, those of the background are worth finding too.
    for index in sorted(found - {UNLABELLED if UNLABELLED in found else 0}):
        voxels = np.unravel_index(random.choice(np.flatnonzero(classes == index), POINTS_PER_CLASS), classes.shape)
        rows.append(np.column_stack(voxels))
    return np.concatenate(rows).astype(np.int32)
