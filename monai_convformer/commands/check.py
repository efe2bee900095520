"""`convformer check`: every problem in a dataset, or else the plan for it."""

from typing import Any

from monai_convformer.options import CheckOptions
from monai_convformer.utils.validation import checked
from monai_convformer.workflows.dataset import study, typed_choices


def check(**typed: Any) -> None:
    options = checked(CheckOptions, typed, "--")
    found = study(options, options.seed or 0, typed_choices(options), every_problem=True)
    print(f"No problems found. The plan:\n{found}")
