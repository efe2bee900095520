"""The `convformer` command: the bundle's workflows under short names, and the commands that are no workflow."""

import argparse
import logging
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from monai_convformer import options
from monai_convformer.utils.errors import UserError, did_you_mean
from monai_convformer.utils.process import act_as_command, import_monai
from monai_convformer.utils.validation import Checked

# Each command's options, and its config or its function in `commands`, which is imported when it is called.
COMMANDS: dict[str, tuple[type[Checked], str]] = {
    "train": (options.TrainOptions, "train.json"),
    "crossval": (options.CrossvalOptions, "crossval:crossval"),
    "predict": (options.PredictOptions, "inference.json"),
    "evaluate": (options.EvaluateOptions, "evaluate.json"),
    "check": (options.CheckOptions, "check:check"),
    "score": (options.ScoreOptions, "score:score_masks"),
    "compare": (options.CompareOptions, "compare:compare"),
    "attention": (options.AttentionOptions, "attention:save_attention"),
    "package": (options.PackageOptions, "package:package"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parsed, unknown = _parser().parse_known_args(arguments)
    act_as_command()
    typed = {name: value for name, value in vars(parsed).items() if value is not None}
    command = typed.pop("command")
    declared, work = COMMANDS[command]
    if unknown:
        known = (f"--{name}" for name in declared.model_fields)
        raise UserError(f"{unknown[0]}: there is no such option.{did_you_mean(unknown[0], known)}")
    import_monai(only_to_predict=command in ("predict", "evaluate"))
    if work.endswith(".json"):
        from monai.bundle import run

        from monai_convformer.trained.locations import OWN_BUNDLE

        run(
            "run_with_workers" if command == "predict" else "run",
            config_file=str(OWN_BUNDLE / "configs" / work),
            **typed,
        )
    else:
        logging.basicConfig(format="%(message)s", stream=sys.stdout)
        logging.getLogger(__package__).setLevel(logging.INFO)
        pkgutil.resolve_name(f"{__package__}.commands.{work}")(**typed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="convformer", description="Medical image segmentation with ConvFormer.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (declared, _) in COMMANDS.items():
        command = commands.add_parser(name, help=declared.__doc__, description=declared.__doc__, allow_abbrev=False)
        for option, field in declared.model_fields.items():
            if option == getattr(declared, "positional", None):
                command.add_argument(option, **_argument(field))
            else:
                command.add_argument(f"--{option}", required=field.is_required(), **_argument(field))
    return parser


def _argument(field: FieldInfo) -> dict[str, Any]:
    """Values stay text, for the options to check. A Path keeps MONAI from evaluating a name with $ or @ in front."""
    types, shows_default = options.types_in(field.annotation), field.default and not field.is_required()
    return {
        "help": field.description + f"; by default {field.default}" * bool(shows_default),  # type: ignore[operator]
        **({"nargs": "?", "const": True} if bool in types else {}),
        **({"nargs": "+"} if tuple in types else {}),
        **({"type": _path} if Path in types else {}),
    }


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("needs a path")
    return Path(text)
