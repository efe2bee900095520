"""Saving and loading tensors: whole, versioned, strict, and without running pickled code."""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_convformer.utils.errors import UserError, first_line
from monai_convformer.utils.storage import atomic_write, check_format

FORMAT_VERSION = 1
STAMP = "monai_convformer"


def save_state(path: Path, state: dict[str, Any]) -> None:
    """The version rides in torch's `_metadata`, so that a model stays the bare state dict that MONAI expects."""
    stamped: Any = OrderedDict(state)
    stamped._metadata = {**getattr(state, "_metadata", {}), STAMP: {"format_version": FORMAT_VERSION}}
    torch.save(stamped, buffer := io.BytesIO())  # written by Python, which says "disk full" where torch does not
    with atomic_write(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def save_weights(path: Path, network: nn.Module) -> None:
    state = network.state_dict()
    state.update({name: tensor.cpu() for name, tensor in state.items()})
    save_state(path, state)


def load_state(path: Path, cure: str = "") -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch stores checksums and does not read them
            if member := archive.testzip():
                raise ValueError(f"{member} fails its checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(state, dict):
            raise pickle.UnpicklingError
    except pickle.UnpicklingError as error:  # torch's own text advises loading the file unsafely
        raise UserError(f"{path}: holds something other than plain weights, so it is not loaded.{cure}") from error
    except Exception as error:
        raise UserError(f"{path}: is missing or damaged ({first_line(error)}).{cure}") from error
    check_format(getattr(state, "_metadata", {}).get(STAMP, {}).get("format_version"), FORMAT_VERSION, path)
    return state


def load_weights(network: nn.Module, path: Path) -> None:
    try:
        network.load_state_dict(load_state(path))
    except (RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[-1].strip()[:200]
        raise UserError(f"{path}: these weights are not this network's. {reason}") from error
