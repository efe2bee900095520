"""What MONAI's bundle runner leaves out: the bundle's location, a check of the overrides, and a record of them."""

import inspect
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from monai.bundle import ConfigWorkflow

from monai_convformer.data.task import Task
from monai_convformer.utils.errors import UserError, did_you_mean
from monai_convformer.utils.explain import explain

LITERALS = {"true": True, "false": False, "null": None}
PATH = re.compile(r"""(^|['"])(/|~|[A-Za-z]:[/\\]|\\\\)""")  # absolute, also within an expression
ENTRY_POINTS = {"imports", "bundle_root", "training", "run", "initialize", "finalize", "save_execute_config"}
ENTRY_POINTS |= {"url"}  # `monai.bundle.load` passes the arguments of its download on


def prepare() -> None:
    """The first line of each config's `initialize`."""
    sys.excepthook = explain
    if int(os.environ.get("RANK", 0)):
        logging.getLogger("monai_convformer").setLevel(logging.WARNING)
    if workflow := running_workflow():
        parser = workflow.parser
        _refuse_unused(parser.get(), ENTRY_POINTS | {workflow.init_id, workflow.run_id, workflow.final_id})
        for key, value in list(_leaves(parser.get())):
            if isinstance(value, str) and value.lower() in LITERALS:  # the command line takes `false` for text
                parser[key] = LITERALS[value.lower()]
        if parser["bundle_root"] == "." and workflow.config_root_path.resolve().name == "configs":
            parser["bundle_root"] = workflow.config_root_path.resolve().parent
        parser.parse(reset=True)


def running_workflow() -> ConfigWorkflow | None:
    """The workflow whose config is being evaluated. MONAI gives an expression no handle on it but the call stack."""
    owners = (frame.f_locals.get("self") for frame in callers())
    return next((owner for owner in owners if isinstance(owner, ConfigWorkflow)), None)


def callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def running_config() -> dict[str, Any]:
    """The merged config with its overrides, as plain JSON and without any path to the user's files."""
    workflow = running_workflow()
    config = {key: value for key, value in workflow.parser.get().items() if key != "_meta_"} if workflow else {}
    return _without_paths(json.loads(json.dumps(config, default=str)))


def resolved_component(name: str) -> dict[str, Any]:
    """The running config's component `name`, with each argument as the plain value that it was given."""
    workflow = running_workflow()
    if workflow is None or not isinstance(workflow.parser[name], dict):
        raise UserError(f"The config's {name} must be a component with a _target_, so that the run can record it.")
    values = {key: workflow.parser.get_parsed_content(f"{name}#{key}") for key in workflow.parser[name]}
    try:
        return json.loads(json.dumps(values))
    except TypeError as error:
        raise UserError(f"The arguments of {name} must be plain values, so that the run can record them.") from error


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item, key) for key, item in value.items()}
    if isinstance(value, str) and PATH.search(value):
        return None
    if isinstance(value, str) and value.startswith(("@", "$")):
        return value
    if key.endswith("_dir") or key in ("bundle_root", "task", "finetune", "model", "input"):
        return None
    return [_without_paths(item) for item in value] if isinstance(value, list) else value


def _leaves(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(config, dict | list):
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from _leaves(value, f"{prefix}#{key}" if prefix else str(key))
    else:
        yield prefix, config


def _refuse_unused(config: dict[str, Any], entry_points: set[str]) -> None:
    """A value that nothing refers to is a mistyped option."""
    text = " ".join(value.replace("::", "#") for _, value in _leaves(config) if isinstance(value, str))
    used = entry_points | set(re.findall(r"[@%]([\w#]+)", text))
    sections = {f"{name}#{key}": value for name in ("train", "validate") for key, value in config.get(name, {}).items()}
    for key, value in (config | sections).items():
        is_value = not isinstance(value, dict) and not str(value).lstrip("['\"").startswith(("$", "@"))
        if is_value and not any(name == key or name.startswith(f"{key}#") for name in used):
            hint = did_you_mean(f"--{key}", (f"--{name}" for name in used))
            if key in Task.model_fields and "task" in used:
                hint = " Set it in a task file, and give that as --task."
            raise UserError(f"--{key}: there is no such option.{hint}")
