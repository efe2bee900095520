"""The config that MONAI is running: its options, a check of its overrides, and the model that it is about."""

import inspect
import json
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, TypeVar

from monai.bundle import ConfigParser, ConfigWorkflow

from monai_convformer.data.task import Task
from monai_convformer.options import EvaluateOptions, ModelOptions, Options, PredictOptions, TrainOptions, types_in
from monai_convformer.trained.locations import stock_config
from monai_convformer.trained.model import TrainedModel
from monai_convformer.trained.record import HOLDS_MODEL, for_images_alone
from monai_convformer.trained.upgrade import current_parts, current_workflow
from monai_convformer.utils.errors import UserError, did_you_mean
from monai_convformer.utils.process import act_as_command, is_bundle_command
from monai_convformer.utils.storage import check_format
from monai_convformer.utils.validation import checked
from monai_convformer.workflows.round_overrides import round_overrides

Declared = TypeVar("Declared", bound=Options)

FORMAT_VERSION = 2
LITERALS = {"true": True, "false": False, "null": None}
PATH = re.compile(r"""(^|['"])(/|~|[A-Za-z]:[/\\]|\\\\)""")  # absolute, also within an expression
UNREFERENCED = {"imports", "bundle_root", "training", "run", "initialize", "finalize", "format_version", HOLDS_MODEL}
UNREFERENCED |= {"_desc_", "save_execute_config", "url"}  # `monai.bundle.load` passes its download's arguments on
DERIVED = ("train#preprocessing", "validate#preprocessing")


def prepare() -> None:
    """The first line of each config's `initialize`."""
    config = Config.running()
    if is_bundle_command():
        act_as_command()
        config.parser.update(paths_as_typed(sys.argv[1:]))
    config.prepare()


def paths_as_typed(words: Sequence[str]) -> dict[str, Path]:
    """MONAI's command line reads values as Python, which makes `case` of `case#2` and 1.1 of `1.10`."""
    fields = TrainOptions.model_fields | PredictOptions.model_fields | EvaluateOptions.model_fields
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    paths = {}
    for flag, text in pairwise(words):
        name = flag[2:].replace("-", "_") if flag.startswith("--") else None
        types = [Path] if name == "bundle_root" else types_in(fields[name].annotation) if name in fields else []
        is_config = not text or text.startswith(("--", *"$@%[('\"")) or text.lower() in (*LITERALS, "none")
        is_list = tuple in types and "," in text and not Path(text).exists()
        is_no_encoder = name == "pretrained" and text == "None"  # as Python, that would ask for the default
        if name and Path in types and (is_no_encoder or not (is_config or is_list)):
            paths[name] = Path(text)
    return paths


class Config:
    """A parser, with the workflow that runs it if there is one. Configs hand it on to their parts as `@config`."""

    def __init__(self, parser: ConfigParser, workflow: ConfigWorkflow | None = None) -> None:
        self.parser, self.workflow = parser, workflow

    @classmethod
    def running(cls) -> Self:
        """The config that is being evaluated. MONAI gives an expression no handle on it but the call stack."""
        frame, parser = inspect.currentframe(), None
        while frame := frame and frame.f_back:
            owner = frame.f_locals.get("self")
            if isinstance(owner, ConfigWorkflow) and owner.parser is parser:
                return cls(owner.parser, owner)
            if isinstance(owner, ConfigParser) and parser is None:
                parser = owner
        if parser is None:
            raise RuntimeError("No config is being evaluated.")
        return cls(parser)

    def __getitem__(self, name: str) -> Any:
        return self.parser.get_parsed_content(name)

    def options(self, declared: type[Declared]) -> Declared:
        """Each option is a top-level id, which an override adds."""
        return checked(
            declared, {name: self[name] for name in declared.model_fields if name in self.parser.get()}, "--"
        )

    def with_values(self, **values: Any) -> "Config":
        return Config(ConfigParser(self.parser.get() | values))

    def plain(self) -> dict[str, Any]:
        """The merged config with its overrides, as plain JSON and without any path to the user's files."""
        config = {key: value for key, value in self.parser.get().items() if key != "_meta_"}
        return _without_paths(json.loads(json.dumps(config, default=str)))

    def resolved(self, name: str) -> dict[str, Any]:
        """The component `name`, with each argument as the plain value that it was given."""
        if not isinstance(self.parser[name], dict):
            raise UserError(f"The config's {name} must be a component with a _target_, so that the run can record it.")
        try:
            return json.loads(json.dumps({key: self[f"{name}#{key}"] for key in self.parser[name]}))
        except TypeError as error:
            raise UserError(
                f"The arguments of {name} must be plain values, so that the run can record them."
            ) from error

    def prepare(self) -> None:
        """Bring the config to today's form, refuse what is mistyped, and point it at the model that is meant."""
        parser, root = self.parser, self.workflow and self.workflow.config_root_path.resolve()
        check_format(parser.get("format_version"), FORMAT_VERSION, root or "The config")
        config = current_parts(parser.get())
        parser[""] = config if "format_version" in config else current_workflow(config, self._stock())
        for key, value in list(_leaves(parser.get())):
            if isinstance(value, str) and value.lower() in LITERALS:  # the command line takes `false` for text
                parser[key] = LITERALS[value.lower()]
        if str(parser["bundle_root"]) == "." and root and root.name == "configs":
            parser["bundle_root"] = root.parent
        options = self["options"]
        defaults = {name: field.default for name, field in type(options).model_fields.items()}
        self._refuse_unused(UNREFERENCED | defaults.keys())
        parser[""] = defaults | parser.get()  # so that overrides can refer to any option
        parser["preprocessing"] = for_images_alone(parser["preprocessing"])
        if isinstance(options, TrainOptions):
            self._prepare_training(options)
        else:
            self._prepare_prediction(options)
        parser.parse(reset=True)

    def _prepare_prediction(self, options: ModelOptions) -> None:
        if options.model:
            self._adopt(TrainedModel(options.model[0]), self._stock()["network_def"])
        else:
            self._adopt(self._own_model(), None if self.parser.get(HOLDS_MODEL) else self._stock()["network_def"])

    def _prepare_training(self, options: TrainOptions) -> None:
        """train.json plans a new model, except for MONAI Label's list of cases and for `monai.bundle.load`."""
        if any(self.parser.get(name) != ConfigParser(self._stock())[name] for name in DERIVED):
            raise UserError(
                f"Predictions would not repeat a change to {' or '.join(DERIVED)}. Change preprocessing, "
                "or put steps for training alone in train#augmentation."
            )
        is_round = isinstance(self.parser.get("train#dataset#data"), list)
        if is_round or (self.workflow and self.workflow.workflow_type and not options.changed):
            self._adopt(self._own_model())
        elif self.parser.get(HOLDS_MODEL):
            self._swap_network(self._own_model().record.config.get("network_def", self._stock()["network_def"]))
        if is_round:
            self.parser.update(round_overrides(self.parser))
        elif options.baseline:
            self._take_baseline(stock_config(options.baseline)["network_def"], options.variant)

    def _take_baseline(self, network_def: dict[str, Any], variant: str | None) -> None:
        if variant or self.parser["network_def"] not in (network_def, self._stock()["network_def"]):
            raise UserError("--baseline replaces the whole network, so leave out --variant and any other network_def.")
        self.parser["network_def"] = network_def

    def _adopt(self, model: TrainedModel, network_def: dict[str, Any] | None = None) -> None:
        """Take the network and the preprocessing that `model` was trained with. Overrides of the network stay."""
        wanted, unedited = model.record.entries, [self._stock()["preprocessing"]]
        if self.parser.get(HOLDS_MODEL):
            unedited.append(self._own_model().record.entries["preprocessing"])
        if self.parser["preprocessing"] in unedited:
            self.parser["preprocessing"] = wanted["preprocessing"]
        elif model.record.preprocessing and self.parser["preprocessing"] != wanted["preprocessing"]:
            raise UserError(f"{model.folder} was trained with its own preprocessing: use the configs in that folder.")
        self._swap_network(network_def or wanted["network_def"])
        self.parser[HOLDS_MODEL] = network_def is None

    def _swap_network(self, after: dict[str, Any]) -> None:
        now, holds_model = self.parser["network_def"], self.parser.get(HOLDS_MODEL)
        before = self._own_model().record.network_def if holds_model else self._stock()["network_def"]
        if isinstance(now, dict) and now.get("_target_") == before["_target_"]:  # or else it was replaced whole
            self.parser["network_def"] = after | {key: value for key, value in now.items() if value != before.get(key)}
        self.parser[HOLDS_MODEL] = False

    def _own_model(self) -> TrainedModel:
        return TrainedModel(None, self.parser["bundle_root"])

    def _stock(self) -> dict[str, Any]:
        ids = self.parser.get()
        return stock_config("train" if "this_run" in ids else "inference" if "masks" in ids else "evaluate")

    def _refuse_unused(self, known: set[str]) -> None:
        """A value that nothing refers to is a mistyped option."""
        config, workflow = self.parser.get(), self.workflow
        text = " ".join(value.replace("::", "#") for _, value in _leaves(config) if isinstance(value, str))
        used = known | set(re.findall(r"[@%]([\w#]+)", text))
        used |= {workflow.init_id, workflow.run_id, workflow.final_id} if workflow else set()
        inner = {
            f"{name}#{key}": value for name in ("train", "validate") for key, value in config.get(name, {}).items()
        }
        for key, value in (config | inner).items():
            is_value = not isinstance(value, dict) and not str(value).lstrip("['\"").startswith(("$", "@"))
            if is_value and not any(name == key or name.startswith(f"{key}#") for name in used):
                hint = did_you_mean(f"--{key}", (f"--{name}" for name in used))
                if key in Task.model_fields and "task" in used:
                    hint = " Set it in a task file, and give that as --task."
                raise UserError(f"--{key}: there is no such option.{hint}")


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item, key) for key, item in value.items()}
    if isinstance(value, str) and PATH.search(value):
        return None
    if isinstance(value, str) and value.startswith(("@", "$")):
        return value
    if key.endswith("_dir") or key in ("bundle_root", "task", "finetune", "pretrained", "model", "input"):
        return None
    return [_without_paths(item) for item in value] if isinstance(value, list) else value


def _leaves(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(config, dict | list):
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from _leaves(value, f"{prefix}#{key}" if prefix else str(key))
    else:
        yield prefix, config
