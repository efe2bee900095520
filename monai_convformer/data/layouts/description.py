"""What the JSON file of a Decathlon, nnU-Net or MONAI dataset says about its labels and channels."""

import json
import os
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_convformer.utils.errors import UserError

DESCRIPTION = "dataset.json"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def listed_path(text: str, folder: Path) -> Path:
    """The list may come from another system: Windows writes backslashes, and macOS spells accents its own way."""
    path = os.path.normpath(folder / text.replace("\\", "/"))
    spellings = [Path(path), *(Path(unicodedata.normalize(form, path)) for form in ("NFC", "NFD"))]
    return next(filter(exists, spellings), spellings[0])


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a cell too long to be a name)


def read_description(path: Path) -> dict[str, Any]:
    """The file's object. A bare list of cases becomes {"cases": [...]}."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(content, list):
        return {"cases": content}
    if not isinstance(content, dict):
        raise UserError(f'{path} should hold an object such as {{"training": [{{"image": ..., "label": ...}}]}}.')
    return content


def identified_cases(description: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """nnU-Net's "dataset" key: the "images" and "label" of each training case, by its identifier."""
    cases = description.get("dataset")
    return {name: case for name, case in cases.items() if isinstance(case, dict)} if isinstance(cases, dict) else {}


@dataclass(frozen=True)
class Legend:
    """What the stored values mean. See `Listing`."""

    names: dict[int, str]
    regions: dict[str, tuple[int, ...]]
    ignore: tuple[int, ...]


def legend(description: dict[str, Any], path: Path) -> Legend:
    """From the Decathlon's {"1": "liver"}, or nnU-Net v2's {"liver": 1} and {"whole liver": [1, 2]}."""
    members: dict[str, tuple[int, ...]] = {}
    names: dict[int, str] = {}
    ignore: tuple[int, ...] = ()
    for key, value in _mapping(description.get("labels"), "labels", path).items():
        number, name = (key, value) if key.isdecimal() and isinstance(value, str) else (value, key)
        texts = [str(item).removesuffix(".0") for item in (number if isinstance(number, list) else [number])]
        values = tuple(sorted({int(text) for text in texts})) if all(map(str.isdecimal, texts)) else ()
        if not values or values in (ignore, *members.values()) or (len(values) == 1 and values[0] in names):
            raise UserError(f"{path}: the label '{name}' needs a whole number of its own, not {number!r}.")
        if name == "ignore":
            ignore = values
            continue
        members[name] = values
        if len(values) == 1:
            names[values[0]] = name
    if both := [name for name, values in members.items() if {*values} & {*ignore}]:
        raise UserError(f"{path}: the label '{both[0]}' holds the value of 'ignore'. Give that a number of its own.")
    regions = {name: values for name, values in members.items() if values != (0,)}
    if all(len(values) == 1 for values in regions.values()):
        return Legend(dict(sorted(names.items())), {}, ignore)
    return Legend(_with_region_parts(names, regions, description.get("regions_class_order")), regions, ignore)


def _with_region_parts(names: dict[int, str], regions: dict[str, tuple[int, ...]], order: Any) -> dict[int, str]:
    """A value is named for the region that nnU-Net paints with it, or else for the smallest one that holds it."""
    painted = zip(order if isinstance(order, list) else (), regions, strict=False)
    names = {value: name for value, name in painted if value in regions[name] and name not in names.values()} | names
    for name, values in sorted(regions.items(), key=lambda region: len(region[1])):
        for value in values:
            names.setdefault(value, f"{name} {value}" if name in names.values() else name)
    return dict(sorted(names.items()))


def modalities(description: dict[str, Any], path: Path) -> tuple[str, ...]:
    key = "channel_names" if "channel_names" in description else "modality"
    value = description.get(key)
    names = _mapping([value] if isinstance(value, str) else value, key, path)
    return tuple(str(names[number] or "") for number in sorted(names, key=lambda number: number.zfill(4)))


def _mapping(value: Any, key: str, path: Path) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(number): item for number, item in enumerate(value)}
    if value is not None and not isinstance(value, dict):
        raise UserError(f'{path}: "{key}" should be an object such as {{"0": "name"}}, not {value!r}.')
    return value or {}
