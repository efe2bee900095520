"""What the JSON file of a Decathlon, nnU-Net or MONAI dataset says about its labels and channels."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_convformer.utils.errors import UserError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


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


def label_names(description: dict[str, Any], path: Path) -> dict[int, str]:
    """Names by stored value, from the Decathlon's {"1": "liver"} or nnU-Net v2's {"liver": 1}."""
    names: dict[int, str] = {}
    for key, value in _mapping(description.get("labels"), "labels", path).items():
        number, name = (key, value) if key.isdecimal() and isinstance(value, str) else (value, key)
        if isinstance(number, list) and len(number) == 1:
            number = number[0]
        if isinstance(number, list):
            raise UserError(
                f"{path}: the label '{name}' is a region of several values, {number}. Region-based training is not "
                "supported: give each stored value its own name."
            )
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        if name == "ignore":
            raise UserError(f"{path}: nnU-Net's 'ignore' label is not supported. Use fully labelled cases.")
        if not str(number).isdecimal() or int(number) in names:
            raise UserError(f"{path}: the label '{name}' needs a whole number of its own, not {number!r}.")
        names[int(number)] = name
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
