"""The `convformer` command: the bundle's workflows under short names."""

import argparse
import logging
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_convformer.utils.errors import UserError, did_you_mean
from monai_convformer.utils.startup import import_monai_to_predict, program

COMMON = {"device": "cpu, cuda or cuda:N; by default a GPU if there is one"}
ONE_MODEL = "a run's folder, or isic2017, busi, acdc or hippocampus"
MODELS = {
    "model": f"{ONE_MODEL}; several make an ensemble; by default a small skin-lesion model",
    "mirror": "also predict the mirror images, on the axes that training mirrored; slower",
    "keep_largest": "keep only the largest component of a class where validation chose that; by default True",
}
DATASET = {
    "dataset_dir": "a folder of images and masks, a datalist or a CSV",
    "cache_dir": "where preprocessed cases are kept",
}
PLAN = {
    "task": "mmwhs, mmwhs-mr, isic2017, ultrasound or a task file; by default planned from the data",
    "preset": "tiny, small or paper; by default what suits the hardware and the budget",
    "iterations": "the budget in steps",
    "minutes": "the budget in minutes of training",
    "seed": "of the split and of training; by default 0",
    "fold": "0 to 4, for five-fold cross-validation",
}
TRAINING = {
    "output_dir": "the bundle to write; by default a new folder under runs/",
    "variant": "a row of the paper's Table 4",
    "resume": "go on with the run in --output_dir",
    "checkpoint_minutes": "the time between checkpoints; by default 2",
    "finetune": "a run's folder or a shipped model to start from",
    "checkpointing": "use less memory and more time",
    "compile": "use torch.compile; by default for long runs on a GPU",
    "val_interval": "validate after every so many of the ten epochs",
    "num_workers": "processes that cut patches",
}
INPUT = {"input": "files, DICOM series or folders of them", "dataset_dir": "the Model Zoo's name for --input"}
OUTPUTS = {
    "output_dir": "by default predictions/",
    "preview": "write a picture of each mask on its image; by default True",
    "probabilities": "also write each class's probability",
    "uncertainty": "also write a map of the model's uncertainty",
    "slicer": "also write a .seg.nrrd with names and colours, for 3D Slicer",
    "dicom_seg": "also write a DICOM SEG for each DICOM series",
}
AMP = {"amp": "mixed precision on a GPU; by default True"}
SCORE = {
    "masks": "a folder with a mask for each case",
    "model": "score the cases and classes that evaluate would for this model",
    "task": "a task file that names the labels; by default found from the data",
    "output_dir": "by default evaluation/",
}
ATTENTION = {
    "model": f"{ONE_MODEL}; by default a small skin-lesion model",
    "input": INPUT["input"],
    "point": "row and column, or a voxel's three indices; by default the middle of the predicted mask",
    "output_dir": "by default attention/",
}
PACKAGE = {
    "model": ONE_MODEL,
    "output_dir": "by default dist/",
    "name": "of the bundle; by default convformer_ and the name of the model's folder",
    "version": "of the bundle; by default 0.1.0",
    "authors": "of the model",
    "data_license": "a text file with the credit and terms of the training data",
    "evaluation": "the output folder of evaluate, for the card's scores; by default evaluation/",
    "dataset_dir": "or else a labelled dataset to score now",
    "cache_dir": DATASET["cache_dir"],
    "picture": "an example for the card, which will be as public as the archive",
    "weights_url": "where the zoo is to fetch weights of more than 25 MB",
}
COMMANDS = {
    "train": ("Train a model; without --dataset_dir, on a heart phantom.", DATASET | PLAN | TRAINING | AMP),
    "predict": ("Write a mask for each image.", MODELS | INPUT | OUTPUTS | AMP),
    "evaluate": ("Score a model on held-out cases.", MODELS | DATASET | {"output_dir": "by default evaluation/"} | AMP),
    "check": ("Report every problem in a dataset, or else the plan for it.", DATASET | PLAN),
    "score": ("Score another tool's masks against a labelled dataset.", DATASET | SCORE),
    "attention": ("Draw where the deformable attention samples for a point.", ATTENTION),
    "package": ("Make a Model Zoo archive of a model.", PACKAGE),
}
CONFIGS = {"train": "train.json", "predict": "inference.json", "evaluate": "evaluate.json"}
FUNCTIONS = {  # imported when they are called
    "check": "cli:check",
    "score": "commands.score:score_masks",
    "attention": "workflows.attention:save_attention",
    "package": "commands.package:package",
}
REQUIRED = {"check": {"dataset_dir"}, "score": {"masks", "dataset_dir"}, "attention": {"input"}, "package": {"model"}}
SEVERAL = {"predict": {"model", "input"}, "evaluate": {"model"}, "attention": {"input", "point"}}
SWITCHES = {"resume", "mirror", "keep_largest", "checkpointing", "compile", "amp", *OUTPUTS.keys() - {"output_dir"}}
PATHS = {"model", "input", "dataset_dir", "cache_dir", "output_dir", "task", "finetune"}
PATHS |= {"masks", "data_license", "evaluation", "picture"}


def main(arguments: Sequence[str] | None = None) -> None:
    typed, unknown = _parser().parse_known_args(arguments)  # first, since --help needs none of the slow imports
    if typed.command in ("predict", "evaluate") and program() == "convformer":
        import_monai_to_predict()

    from monai.bundle import run

    from monai_convformer.trained.locations import OWN_BUNDLE
    from monai_convformer.utils.explain import explain

    sys.excepthook = explain
    options = {name: value for name, value in vars(typed).items() if value is not None}
    command = options.pop("command")
    if unknown:
        known = (f"--{name}" for name in COMMANDS[command][1] | COMMON)
        raise UserError(f"{unknown[0]}: there is no such option.{did_you_mean(unknown[0], known)}")
    warnings.filterwarnings("ignore", "parsing config_file")  # MONAI's caution about other people's configs
    if command in CONFIGS:
        run(config_file=str(OWN_BUNDLE / "configs" / CONFIGS[command]), **options)
    else:
        logging.basicConfig(format="%(message)s", stream=sys.stdout)
        logging.getLogger(__package__).setLevel(logging.INFO)
        pkgutil.resolve_name(f"{__package__}.{FUNCTIONS[command]}")(**options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="convformer", description="Medical image segmentation with ConvFormer.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (description, options) in COMMANDS.items():
        command = commands.add_parser(name, help=description, description=description, allow_abbrev=False)
        for option, text in (options | COMMON).items():
            settings: dict[str, Any] = {"nargs": "?", "const": True} if option in SWITCHES else {}
            if option in PATHS:  # a Path, so that MONAI does not evaluate a name that starts with $ or @
                settings["type"] = _path
            if option == "point":
                settings["type"] = int
            if option in SEVERAL.get(name, ()):
                settings["nargs"] = "+"
            command.add_argument(f"--{option}", help=text, required=option in REQUIRED.get(name, ()), **settings)
    return parser


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("needs a path")
    return Path(text)


def check(**typed: Any) -> None:
    from monai_convformer.workflows import train_options
    from monai_convformer.workflows.dataset import study, typed_choices

    options = train_options(**typed)
    found = study(options, options.seed or 0, typed_choices(options), every_problem=True)
    print(f"No problems found. The plan:\n{found}")
