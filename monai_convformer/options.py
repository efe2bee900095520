"""Every command's options: their types, defaults and help. The parser and the configs both take them from here.

Nothing here imports torch before a value is checked, so that `--help` answers at once.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from monai_convformer.utils.errors import UserError, first_line
from monai_convformer.utils.validation import Checked, checked

MODEL = "a run's folder, a shipped model such as isic2017 or acdc, an archive, or hf:OWNER/NAME"
DATASET = "a folder of images and masks, a datalist or a CSV"
INPUT = "files, DICOM series, folders of them, or a CSV file or datalist"
PIXEL_SPACING = "of pictures, in mm: one number, or those between rows and between columns; by default the task's"
BASELINES = ("dynunet", "segresnet", "swinunetr")  # each has a config of its name
MIRROR = "also predict the mirror images, on the axes that training mirrored; slower"
NO_ENCODER = Path("none")


def types_in(annotation: Any) -> list[Any]:
    """Such as tuple and Path, for `Locations | None`."""
    return [get_origin(annotation) or annotation, *(kind for part in get_args(annotation) for kind in types_in(part))]


def option(help: str, default: Any = None) -> Any:
    """A `default` of `...` makes the option required."""
    return Field(default, description=help)


def _path(value: Any) -> Any:
    """The command line turns an option without a value into True, and 1.10 within a list into 1.1."""
    if isinstance(value, float):
        raise ValueError(f"{value} was read as a number. Put the path in quotes.")
    if isinstance(value, bool) or value == "":
        raise ValueError("needs a path.")
    return Path(str(value)).expanduser() if isinstance(value, str | int | Path) else value


def _encoder(value: Any) -> Any:
    return NO_ENCODER if value is not None and str(value).lower() in ("none", "false") else value


def _several(value: Any) -> Any:
    if isinstance(value, list | tuple) and not value:
        raise ValueError("needs a path, or a list of them.")
    return value if isinstance(value, list | tuple) else [value]


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("needs a number.")
    return value


def _spacing(value: Any) -> Any:
    steps = value if isinstance(value, list | tuple) else [value]
    if len(steps) not in (1, 2):
        raise ValueError("needs one number, or two: the millimetres between rows and between columns.")
    return [*map(_number, steps)]


def _like(pattern: str, form: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"must be {form}, not {text!r}.")
        return text

    return AfterValidator(check)


def _key_of(table: str) -> AfterValidator:
    def check(name: str) -> str:
        from monai_convformer import networks

        if name not in (names := getattr(networks, table)):
            raise ValueError(f"must be one of {', '.join(names)}, not {name!r}.")
        return name

    return AfterValidator(check)


def _device(name: Any) -> Any:
    """The named device, or else this process's GPU, or else the CPU."""
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UserError(f"{name or 'cuda'} cannot be used here: {first_line(error)}") from error
    return device


Location = Annotated[Path, BeforeValidator(_path)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_several)]
Number = BeforeValidator(_number)
PixelSpacing = Annotated[tuple[PositiveFloat, ...], BeforeValidator(_spacing)]


class Options(Checked):
    model_config = ConfigDict(validate_default=True, defer_build=True)

    device: Annotated[Any, BeforeValidator(_device)] = option("cpu, cuda or cuda:N; by default a GPU if there is one")

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def changed(self) -> list[str]:
        """The options, other than the device, that are not at their defaults."""
        fields = type(self).model_fields
        return [name for name, value in self if name != "device" and value != fields[name].default]


class DatasetOptions(Options):
    dataset_dir: Location | None = option(DATASET)
    cache_dir: Location | None = option("where preprocessed cases are kept; by default in ~/.cache")

    @property
    def cache(self) -> Path:
        from monai_convformer.data.cache import cache_folder

        return cache_folder(self.cache_dir)


class PrecisionOptions(Options):
    amp: bool = option("mixed precision, on a GPU and on a CPU with bfloat16", True)


class PlanOptions(DatasetOptions):
    task: Location | None = option("mmwhs, mmwhs-mr, isic2017, ultrasound or a task file; by default planned")
    preset: Annotated[str, _key_of("PRESETS")] | None = option("tiny, small or paper; by default what suits the budget")
    variant: Annotated[str, _key_of("VARIANTS")] | None = option("a row of the paper's Table 4")
    pretrained: Annotated[Location, BeforeValidator(_encoder)] | None = option(
        "an encoder to start from in 2D: a Hugging Face name, a folder or none; by default one where it pays"
    )
    iterations: Annotated[PositiveInt, Number] | None = option("the budget in steps")
    minutes: Annotated[PositiveFloat, Number] | None = option("the budget in minutes of training")
    seed: Annotated[int, Field(ge=0, lt=2**32), Number] | None = option("of the split and of training; by default 0")
    fold: Annotated[NonNegativeInt, Number] | None = option("the fold of a cross-validation to validate on, from 0")
    folds: Annotated[int, Field(ge=2, le=100), Number] | None = option("how many; by default the dataset's own, or 5")


class CheckOptions(PlanOptions):
    """Report every problem in a dataset, or else the plan for it."""

    dataset_dir: Location = option(DATASET, ...)


class TrainOptions(PrecisionOptions, PlanOptions):
    """Train a model; without --dataset_dir, on a heart phantom."""

    output_dir: Location | None = option("the bundle to write; by default a new folder under runs/")
    resume: bool = option("go on with the run in --output_dir", False)
    finetune: Location | None = option("a run's folder or a shipped model to start from")
    baseline: Literal[*BASELINES] | None = option(  # type: ignore[valid-type]
        f"one of MONAI's networks in ConvFormer's place: {', '.join(BASELINES)}"
    )
    compile: bool | None = option("use torch.compile; by default for long runs on a GPU")
    checkpointing: bool = option("use less memory and more time", False)
    cache_gb: Annotated[NonNegativeFloat, Number] = option("above this, the least used of the cache goes", 20)
    num_workers: Annotated[NonNegativeInt, Number] | None = option("processes that cut patches")
    val_interval: Annotated[PositiveInt, Number] = option("validate after every so many of the ten epochs", 1)
    checkpoint_minutes: Annotated[NonNegativeFloat, Number] = option("the time between checkpoints", 2)

    @property
    def workers(self) -> int:
        """On a CPU, cutting patches takes less time than workers would take from the network."""
        default = min(4, (os.cpu_count() or 1) - 1) if self.on_gpu else 0
        return default if self.num_workers is None else self.num_workers


class ModelOptions(PrecisionOptions):
    model: Locations | None = option(f"{MODEL}; several make an ensemble; by default a small skin-lesion model")
    mirror: bool = option(MIRROR, False)
    keep_largest: bool = option("remove stray specks that are far smaller than any structure that was learned", True)


class LoadOptions(ModelOptions):
    any_scan: bool = option("also segment scans that are far from those that the model learned", False)


class PredictOptions(LoadOptions):
    """Write a mask for each image."""

    input: Locations | None = option(INPUT)
    dataset_dir: Location | None = option("the Model Zoo's name for --input")
    output_dir: Location = option("for the masks", "predictions")
    pixel_spacing: PixelSpacing | None = option(PIXEL_SPACING)
    preview: bool = option("write a picture of each mask on its image", True)
    probabilities: bool = option("also write each class's probability", False)
    uncertainty: bool = option("also write a map of the model's uncertainty", False)
    slicer: bool = option("also write a .seg.nrrd with names and colours, for 3D Slicer", False)
    dicom_seg: bool = option("also write a DICOM SEG for each DICOM series", False)
    rtstruct: bool = option("also write an RT Structure Set for each DICOM series", False)
    overwrite: bool = option("replace masks in --output_dir that another model or other settings made", False)


class ScoringOptions(DatasetOptions):
    output_dir: Location = option("for the scores and the report", "evaluation")
    tolerance: Annotated[NonNegativeFloat, Number] = option("of the surface Dice, in mm or else in pixels", 2.0)
    pixel_spacing: PixelSpacing | None = option(PIXEL_SPACING)


class EvaluateOptions(ScoringOptions, ModelOptions):
    """Score a model on held-out cases."""

    save_masks: bool = option("also write each case's mask, under predictions/ in --output_dir", False)


class CrossvalOptions(TrainOptions, ScoringOptions):
    """Train the folds of a cross-validation, and score each case with the fold that never saw it."""

    output_dir: Location = option("for the folds and their scores; the same command goes on where it stopped", ...)
    resume: bool = option("take the plan, the budget, the seed and the folds from --output_dir if not given", False)
    fold: Annotated[NonNegativeInt, Number] | None = option("train only this fold, as one of several jobs")
    mirror: bool = option(MIRROR, False)


class ScoreOptions(ScoringOptions):
    """Score another tool's masks against a labelled dataset."""

    masks: Location = option("a folder with a mask for each case", ...)
    dataset_dir: Location = option(DATASET, ...)
    model: Location | None = option("score the cases and classes that evaluate would for this model")
    task: Location | None = option("a task file that names the labels; by default found from the data")


class CompareOptions(Checked):
    """Compare evaluations of the same cases with the first of them."""

    positional: ClassVar[str] = "evaluations"

    evaluations: Locations = option("output folders of evaluate or score; the first is the baseline", ...)
    output_dir: Location = option("for the tables and the report", Path("comparison"))
    names: tuple[str, ...] | None = option("one for each evaluation; by default those of their folders")
    scores: tuple[str, ...] | None = option("columns of cases.csv; by default dice, surface_dice and hd95")


class AttentionOptions(Options):
    """Draw where the deformable attention samples for a point."""

    model: Location | None = option(f"{MODEL}; by default a small skin-lesion model")
    input: Locations = option(INPUT, ...)
    point: tuple[int, ...] | None = option("row and column, or a voxel's three indices; by default the mask's middle")
    output_dir: Location = option("for the pictures", "attention")


class PackageOptions(DatasetOptions):
    """Make a Model Zoo archive of a model, or a folder for the Hugging Face Hub."""

    model: Location = option(MODEL, ...)
    output_dir: Location = option("for the archive", "dist")
    hub: bool = option("write a folder to upload to the Hugging Face Hub, in place of the archive", False)
    name: Annotated[str, _like(r"\w[\w-]*", "made of letters, digits, _ and -")] | None = option(
        "of the bundle; by default convformer_ and the name of the model's folder"
    )
    version: Annotated[str, _like(r"\d+\.\d+\.\d+", "three numbers, such as 1.0.0")] = option("of the bundle", "0.1.0")
    authors: str | None = option("of the model")
    data_license: Location | None = option("a text file with the credit and terms of the training data")
    evaluation: Location | None = option("the output folder of evaluate, for the card's scores; by default evaluation/")
    dataset_dir: Location | None = option("a labelled dataset to score now, in place of --evaluation")
    picture: Location | None = option("an example for the card, which will be as public as the archive")
    weights_url: str = option("where the zoo is to fetch weights of more than 25 MB", "")


def train_options(**typed: Any) -> TrainOptions:
    return checked(TrainOptions, typed, "--")


def predict_options(**typed: Any) -> PredictOptions:
    return checked(PredictOptions, typed, "--")
