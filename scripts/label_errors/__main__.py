"""Spoils a tenth of a dataset's masks, cross-validates on it, and counts how many of those rank in the worst fifth."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from monai_convformer import crossval
from monai_convformer.commands.crossval.folds import EVALUATION
from monai_convformer.commands.crossval.suspects import LABEL_ERRORS
from monai_convformer.reports.tables import Table, read_csv
from monai_convformer.utils.explain import explain
from scripts.label_errors.spoil import FAULTS, spoil

WORST = 0.2


def main(arguments: Sequence[str] | None = None) -> None:
    sys.excepthook = explain
    options = vars(_parser().parse_args(arguments))
    dataset, folder = options.pop("dataset_dir"), options.pop("output_dir")
    with redirect_stdout(sys.stderr):  # only the table goes to the standard output
        cases, faults = spoil(dataset, folder / "data", options["seed"])
        rows = read_csv(crossval(cases, folder / "crossval", **options) / EVALUATION / LABEL_ERRORS)
    by_dice = sorted(rows, key=lambda row: (float(row["dice"] or 1), row["case"]))
    worst = round(WORST * len(rows))
    found = [[name, *_found(order[:worst], faults)] for name, order in (("Contradiction", rows), ("Dice", by_dice))]
    caption = f"Spoiled masks among the worst {worst} of {len(rows)} cases, with seed {options['seed']}."
    print(Table(caption, ["Ranked by", *map(str.capitalize, FAULTS), "All"], found).markdown())


def _found(worst: Sequence[Mapping[str, str]], faults: Mapping[str, str]) -> list[str]:
    kinds = [{case for case in faults if faults[case] == fault} for fault in FAULTS]
    return [f"{sum(row['case'] in cases for row in worst)} of {len(cases)}" for cases in (*kinds, faults)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m scripts.label_errors", description=__doc__, allow_abbrev=False)
    parser.add_argument("--dataset_dir", type=Path, required=True, help="its test split is left out")
    parser.add_argument("--output_dir", type=Path, required=True, help="gets the masks and the cross-validation")
    parser.add_argument("--seed", type=int, default=0, help="of the faults, the folds and the training; by default 0")
    parser.add_argument("--folds", type=int, default=3, help="by default 3")
    parser.add_argument("--iterations", type=int, default=600, help="of each fold; by default 600")
    parser.add_argument("--task", type=Path, help="a task file; by default planned")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default every GPU if there is one")
    return parser


if __name__ == "__main__":
    main()
