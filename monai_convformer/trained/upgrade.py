"""Configs as earlier releases stored them, in today's form. Runs keep copies of their configs, and record them."""

import re
from typing import Any

FACE = "monai_convformer.workflows"
DEEP_PATH = re.compile(
    r"^monai_convformer\.[\w.]+\.(CachedCases|DeepDiceCELoss|ForMonaiLabeld|KeepLargestd|LoadScand|NormalizeByRuled"
    r"|Patches|PlannedDynUNet|RandBatchAffined|RandBatchIntensityd|StepBatches|ToScanGridd|ToWorkingGridd"
    r"|TrainingReport|WeightAverage|make_optimizer)$"
)
GAINED = {  # arguments that came later
    f"{FACE}.DeepDiceCELoss": {"regions": "$@plan.region_classes"},
    f"{FACE}.make_optimizer": {"pretrained_rate": "$@plan.pretrained_rate"},
    f"{FACE}.ScoreWriter": {"config": "@config"},
    f"{FACE}.ToScanGridd": {"preprocessing": "@preprocessing"},
}
PLANNED_ENCODER = "$@plan.pretrained_shape"
TAKEN_OVER = ("$own_model.adopt()", "$workflows.adopt_preprocessing(@options.model)")  # by `prepare`
RECIPE = ("network_def", "loss", "optimizer", "average", "preprocessing", "train#augmentation")  # shapes the weights


def current_parts(config: Any) -> Any:
    """Any piece of a config, with its components under today's names and arguments."""
    if isinstance(config, list):
        return [*map(current_parts, config)]
    if not isinstance(config, dict):
        return config
    config = {key: current_parts(value) for key, value in config.items()}
    if not isinstance(config.get("_target_"), str):
        return config
    target = config["_target_"] = DEEP_PATH.sub(rf"{FACE}.\1", config["_target_"])
    if target == f"{FACE}.PolySchedule" and config.get("learning_rate") == "$@plan.learning_rate":
        del config["learning_rate"]
    if target == "monai_convformer.ConvFormer" and "$@plan." in str(config):  # and not as a run resolved it
        config.setdefault("pretrained", PLANNED_ENCODER)
    return config | {key: value for key, value in GAINED.get(target, {}).items() if key not in config}


def current_workflow(config: dict[str, Any], stock: dict[str, Any]) -> dict[str, Any]:
    """A whole config of format 1, with today's wiring from `stock` around the values that it was given."""
    config = _completed({key: value for key, value in config.items() if key not in ("options", "averager")}, stock)
    config.get("evaluator", {}).pop("averager", None)
    if config.get("train", {}).get("preprocessing") == "@preprocessing":
        config["train"]["preprocessing"] = stock["train"]["preprocessing"]
    # MONAI is walking through this list, so its length must stay.
    return config | {"initialize": ["" if line in TAKEN_OVER else line for line in config["initialize"]]}


def _completed(config: Any, stock: Any) -> Any:
    if not (isinstance(config, dict) and isinstance(stock, dict) and config.get("_target_") == stock.get("_target_")):
        return config
    return stock | {key: value if key in RECIPE else _completed(value, stock.get(key)) for key, value in config.items()}
