"""A published encoder's files, read as data: DINOv2's safetensors, as the transformers or timm libraries save them."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from monai_convformer.data.planning.encoder import DEFAULT, backbone
from monai_convformer.networks import Backbone, VisionTransformer
from monai_convformer.utils.errors import UserError, first_line
from monai_convformer.utils.storage import read_json

CONFIG, CARD, TENSORS = "config.json", "README.md", "model.safetensors"
FAMILY = re.compile(r"dinov2(_with_registers)?|vit_(small|base|large)_patch14(_reg4)?_dinov2")
TIMM_HEAD_WIDTH = 64  # its configs do not give the heads
OUR_NAMES = {  # for those of transformers, then timm
    r"^dinov2(_with_registers)?\.": "",
    r"^(embeddings\.patch_embeddings\.projection|patch_embed\.proj)": "embedding",
    r"^(embeddings\.position_embeddings|pos_embed)": "positions",
    r"^(embeddings\.register_tokens|reg_token)": "registers",
    r"^embeddings\.cls_token": "cls_token",
    r"^(encoder\.layer|blocks)": "layers",
    r"attention\.output\.dense|attn\.proj": "out",
    r"attention\.attention\.|attn\.|mlp\.": "",
    r"(?:layer_scale|ls)(\d)\.(?:lambda1|gamma)": r"scale\1",
}


def read_config(folder: Path, origin: str) -> dict:
    config = read_json(folder / CONFIG)
    kind = str(config.get("model_type") or config.get("architecture")) if isinstance(config, dict) else None
    if not FAMILY.fullmatch(kind or "") or config.get("use_swiglu_ffn") or config.get("hidden_act", "gelu") != "gelu":
        raise UserError(
            f"{origin}: is a {kind!r} model. A pretrained encoder must be a DINOv2 of the small, base or large kind, "
            f"such as {DEFAULT.name}."
        )
    return config


def read_backbone(folder: Path, origin: str) -> Backbone:
    config = read_config(folder, origin)
    with _reading(origin):
        tensors = _tensors(folder)
        width, _, patch, _ = tensors["embedding.weight"].shape
        size = backbone(
            depth=sum(name.endswith(".scale1") for name in tensors),
            patch=patch,
            width=width,
            heads=int(config.get("num_attention_heads", width // TIMM_HEAD_WIDTH)),
            hidden=len(tensors["layers.0.fc1.weight"]),
            grid=tensors["positions"].shape[-1],
            extra_tokens=tensors["extra_tokens"].shape[1],
        )
    return size


def read_licence(folder: Path) -> str | None:
    """The Hub's name for it, from the head of the model's card."""
    from huggingface_hub import metadata_load  # slow to import
    from yaml import YAMLError

    with suppress(OSError, ValueError, YAMLError):
        head = metadata_load(folder / CARD) or {}
        licence = head.get("license_name") or head.get("license")
        names = licence if isinstance(licence, list) else [licence]
        return " AND ".join(name for name in names if name and re.fullmatch(r"[\w.+-]+", str(name))) or None
    return None


def load_backbone(network: VisionTransformer, folder: Path, origin: str) -> None:
    with _reading(origin):
        tensors = _tensors(folder)
        network.load_state_dict({name: tensors[name] for name in network.state_dict()})


@contextmanager
def _reading(origin: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"{origin}: its {TENSORS} is missing or damaged ({first_line(error)}).") from error
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).splitlines()[-1].strip()[:200]
        raise UserError(f"{origin}: its {TENSORS} does not fit the encoder: {reason}") from error


def _tensors(folder: Path) -> dict[str, Tensor]:
    """Under the names, and in the shapes, of `VisionTransformer`."""
    tensors = {}
    for name, tensor in load_file(folder / TENSORS).items():
        for theirs, ours in OUR_NAMES.items():
            name = re.sub(theirs, ours, name)
        tensors[name] = tensor
    for name in [name for name in tensors if ".query." in name]:
        parts = [tensors[name.replace("query", part)] for part in ("query", "key", "value")]
        tensors[name.replace("query", "qkv")] = torch.cat(parts)
    positions, first = tensors["positions"].float(), tensors["cls_token"].float()
    side = math.isqrt(positions.shape[1])
    if positions.shape[1] > side**2:  # the class token has a position too, unless it was added in already
        first, positions = first + positions[:, :1], positions[:, 1:]
    extra = torch.cat([first, tensors.get("registers", first[:, :0]).float()], dim=1)
    return tensors | {"extra_tokens": extra, "positions": positions.mT.unflatten(2, (side, side))}
