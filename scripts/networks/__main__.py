"""Trains several networks for the same time, and prints their scores. Repeat the command to go on after a stop."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from monai_convformer.utils.errors import UserError
from monai_convformer.utils.explain import explain
from monai_convformer.utils.process import keep_freed_memory
from scripts.networks.report import print_dataset, print_leads
from scripts.networks.runs import NETWORKS, on_test_split, over_folds
from scripts.settings import keep_settings
from scripts.tables.report import over_patients


def main(arguments: Sequence[str] | None = None) -> None:
    sys.excepthook = explain
    options = {name: value for name, value in vars(_parser().parse_args(arguments)).items() if value is not None}
    root, folders, seeds, others = (options.pop(name) for name in ("output_dir", "dataset_dir", "seeds", "networks"))
    if seeds < 1 or len({folder.resolve().name for folder in folders}) < len(folders):
        raise UserError("Give one seed or more, and datasets whose folders have different names.")
    keep_settings(root, {name: str(options.get(name)) for name in ("minutes", "folds", "preset", "task")})
    keep_freed_memory()
    run, datasets = over_folds if "folds" in options else on_test_split, {}
    for folder in folders:
        name, data = folder.resolve().name, options | {"dataset_dir": folder}
        with redirect_stdout(sys.stderr):  # only the tables go to the standard output
            results = datasets[name] = {
                network: [run(network, root / name / network / f"seed{k}", data | {"seed": k}) for k in range(seeds)]
                for network in dict.fromkeys(["full", *others])
            }
            comparison = over_patients({one: [seed.scores for seed in results[one]] for one in results}, ["dice"])
            comparison.write(root / name / "comparison")
        print(f"{name}: {options['minutes']:g} minutes a run, and the mean over {seeds} seed(s).\n")
        print_dataset(results)
        print(f"\n{comparison.markdown()}\n")
    print_leads(datasets)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m scripts.networks", description=__doc__, allow_abbrev=False)
    parser.add_argument("--dataset_dir", type=Path, nargs="+", required=True)
    parser.add_argument("--output_dir", type=Path, required=True, help="gets DATASET/NETWORK/seedK")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, required=True, help="to set against full")
    parser.add_argument("--minutes", type=float, required=True, help="of each run")
    parser.add_argument("--seeds", type=int, default=1, help="how many, counted from 0; by default 1")
    parser.add_argument("--folds", type=int, help="cross-validate; by default the test split is scored")
    parser.add_argument("--preset", help="tiny, small or paper; by default what suits the budget")
    parser.add_argument("--task", type=Path, help="a task file; by default planned")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    parser.add_argument("--cache_dir", type=Path, help="where preprocessed cases are kept")
    return parser


if __name__ == "__main__":
    main()
