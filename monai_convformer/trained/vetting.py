"""What a stranger's record may ask for. MONAI evaluates its network and preprocessing, so they could run any code."""

import re
from collections.abc import Iterator
from typing import Any

from monai import transforms

from monai_convformer.networks.peers import PEERS
from monai_convformer.trained.locations import stock_config
from monai_convformer.trained.record import Record
from monai_convformer.trained.upgrade import FACE

NETWORKS = {"monai_convformer.ConvFormer", "ConvFormer", *(f"{FACE}.{peer.__name__}" for peer in PEERS)}
# Transforms of arrays alone. MONAI's others include some that write files or call any function.
ARRAY_TRANSFORMS = {f"monai.transforms.{kind}.dictionary" for kind in ("intensity", "spatial", "croppad")}
INERT = re.compile(r"@plan|\$@(plan|options)\.[a-z]\w*|(?![$%@])[^%@]*")
PLAIN_KEY = re.compile(r"_target_|_desc_|_disabled_|[^\W_]\w*")


def code_in(record: Record) -> list[str]:
    """The parts of the record that are more than our networks, plain transforms and values."""
    return [*_code([record.network_def, record.preprocessing, record.config.get("network_def")])]


def _code(config: Any) -> Iterator[str]:
    if isinstance(config, str) and not INERT.fullmatch(config):
        yield config
    elif isinstance(config, list):
        for item in config:
            yield from _code(item)
    elif isinstance(config, dict):
        if "_target_" in config and not _is_harmless(str(config["_target_"])):
            yield str(config["_target_"])
        yield from (key for key in config if not PLAIN_KEY.fullmatch(key))
        yield from _code([*config.values()])


def _is_harmless(target: str) -> bool:
    ours = {step["_target_"] for step in stock_config("inference")["preprocessing"]["transforms"]}
    theirs = getattr(transforms, target.removeprefix("monai.transforms."), None)
    is_transform = isinstance(theirs, type) and (theirs is transforms.Compose or theirs.__module__ in ARRAY_TRANSFORMS)
    return is_transform or target in NETWORKS | ours
