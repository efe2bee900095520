"""Checking what users type against a pydantic model, with errors that name the key."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from monai_convformer.utils.errors import UserError, did_you_mean


class Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


Model = TypeVar("Model", bound=Checked)


def checked(model: type[Model], values: Mapping[str, Any], prefix: str) -> Model:
    """`values` as a `model`. Each complaint starts with `prefix`, followed by the key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(prefix + _complaint(item, model.model_fields) for item in error.errors())) from error


def _complaint(error: Mapping[str, Any], keys: Iterable[str]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{key}: there is no such key.{did_you_mean(key, keys)}"
    if error["type"] == "value_error":
        return f"{key}{': ' * bool(key)}{error['ctx']['error']}"
    return (
        f"{key}: {error['msg']}." if error["type"] == "missing" else f"{key}: {error['msg']}, not {error['input']!r}."
    )
