"""The options that users type, checked before any work starts."""

import os
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from monai_convformer.data.cache import cache_folder
from monai_convformer.data.task import PresetName, VariantName
from monai_convformer.utils.distributed import is_distributed
from monai_convformer.utils.errors import UserError, first_line
from monai_convformer.utils.validation import Checked, checked


def _path(value: Any) -> Any:
    """The command line turns a folder called 2024 into a number, and an option without a value into True."""
    if isinstance(value, bool) or value == "":
        raise ValueError("needs a path.")
    return Path(str(value)).expanduser() if isinstance(value, str | int | float | Path) else value


def _paths(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _models(value: Any) -> Any:
    if value is None:
        return None
    models = tuple(map(_path, _paths(value)))
    if not models or not all(isinstance(model, Path) for model in models):
        raise ValueError("needs a path, or a list of them.")
    return models if len(models) > 1 else models[0]


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("needs a number.")
    return value


def choose_device(name: Any) -> torch.device:
    """The named device, or else this process's GPU, or else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UserError(f"{name or 'cuda'} cannot be used here: {first_line(error)}") from error
    return device


Location = Annotated[Path, BeforeValidator(_path)]
Number = BeforeValidator(_number)


class Options(Checked):
    model_config = ConfigDict(arbitrary_types_allowed=True, validate_default=True)

    dataset_dir: Location | None = None
    output_dir: Location | None = None
    cache_dir: Location | None = None
    device: Annotated[torch.device, BeforeValidator(choose_device)] = None  # type: ignore[assignment]
    amp: bool = True

    @property
    def cache(self) -> Path:
        return cache_folder(self.cache_dir)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


class TrainOptions(Options):
    task: Location | None = None
    preset: PresetName | None = None
    variant: VariantName | None = None
    iterations: Annotated[PositiveInt, Number] | None = None
    minutes: Annotated[PositiveFloat, Number] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32), Number] | None = None
    fold: Annotated[NonNegativeInt, Number] | None = None
    resume: bool = False
    finetune: Location | None = None
    compile: bool | None = None
    checkpointing: bool = False
    num_workers: Annotated[NonNegativeInt, Number] | None = None
    val_interval: Annotated[PositiveInt, Number] = 1
    checkpoint_minutes: Annotated[NonNegativeFloat, Number] = 2

    @property
    def workers(self) -> int:
        """On a CPU, cutting patches takes less time than workers would take from the network."""
        default = min(4, (os.cpu_count() or 1) - 1) if self.on_gpu else 0
        return default if self.num_workers is None else self.num_workers


class PredictOptions(Options):
    model: Annotated[Any, BeforeValidator(_models)] = None  # a path, or a tuple of them for an ensemble
    input: Annotated[tuple[Location, ...], BeforeValidator(_paths)] | None = None
    mirror: bool = False
    keep_largest: bool = True
    preview: bool = True
    probabilities: bool = False
    uncertainty: bool = False
    slicer: bool = False
    dicom_seg: bool = False


def train_options(**typed: Any) -> TrainOptions:
    return checked(TrainOptions, typed, "--")


def predict_options(**typed: Any) -> PredictOptions:
    return checked(PredictOptions, typed, "--")


def refuse_lone_rank() -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_distributed():
        raise UserError("Under torchrun, add configs/multi_gpu_train.json to the list in --config_file.")
