"""Trains and scores the seeds of one of the paper's tables, and prints it. Repeat the command to go on after a stop."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch

from monai_convformer.reports.evaluation import Evaluation
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.explain import explain
from scripts.tables.paper import ABLATION, DATASETS, STRUCTURES, TASKS
from scripts.tables.report import Seeds, over_patients, print_ablation, print_results
from scripts.tables.runs import Trial


def main(arguments: Sequence[str] | None = None) -> None:
    sys.excepthook = explain
    warnings.filterwarnings("ignore", "parsing config_file")  # MONAI's caution about other people's configs
    settings = vars(_parser().parse_args(arguments))
    table, root, seeds = (settings.pop(name) for name in ("table", "output_dir", "seeds"))
    if seeds < 1:
        raise UserError("--seeds: must be 1 or more.")
    settings["task"] = settings["task"] or TASKS[table]
    variants = list(ABLATION) if table == 4 else ["full"]

    with redirect_stdout(sys.stderr):  # only the table goes to the standard output
        # Every run that is there is checked before any is trained.
        trials = {name: [Trial(root, name, seed, settings) for seed in range(seeds)] for name in variants}
        first = trials["full"][0]
        if table == 2 and (missing := [name for name in STRUCTURES if name not in first.plan.task.labels]):
            raise UserError(f"--task: Table 2 needs labels named {', '.join(missing)}.")
        scores = {name: [trial.scores() for trial in runs] for name, runs in trials.items()}

    print(f"{_caption(table, first, scores['full'])}\n")
    if table == 4:
        print_ablation(scores, {name: runs[0].cost() for name, runs in trials.items()})
        gpu = first.options.on_gpu and torch.cuda.get_device_name(first.options.device)
        print(f"Steps were timed on {gpu or f'{torch.get_num_threads()} CPU thread(s)'}.")
        comparison = over_patients(
            {name: [Evaluation.read(run.scores_folder) for run in trials[name]] for name in trials}
        )
        with redirect_stdout(sys.stderr):
            comparison.write(root / "comparison")
        print(f"\nWith each seed's prediction of an image as a case:\n\n{comparison.markdown()}")
    else:
        print_results(table, scores["full"])


def _caption(table: int, trial: Trial, seeds: Seeds) -> str:
    data, task = trial.typed["dataset_dir"].resolve().name, trial.plan.task
    optimistic = task.keep == "best" and any(seed["cases_that_chose_weights"] for seed in seeds)
    return (
        f"Table {table}: mean ± standard deviation over {len(seeds)} seed(s). Ours is the `{task.preset}` preset after "
        f"{trial.iterations} steps on `{data}`, trained on {len(trial.plan.split.train)} cases and scored on "
        f"{seeds[0]['cases']}. The paper's figures are on {DATASETS[TASKS[table]]}."
        + (" Scored cases also chose the weights, so ours are optimistic." if optimistic else "")
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m scripts.tables", description=__doc__, allow_abbrev=False)
    parser.add_argument("table", type=int, choices=list(TASKS))
    parser.add_argument("--dataset_dir", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True, help="gets VARIANT/seedK and VARIANT/seedK-scores")
    parser.add_argument("--preset", default="paper", help="tiny, small or paper; by default paper")
    parser.add_argument("--iterations", type=int, help="by default the preset's")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0; by default 3")
    parser.add_argument("--task", type=Path, help="a task file in place of the paper's")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    parser.add_argument("--cache_dir", type=Path, help="where preprocessed cases are kept")
    return parser


if __name__ == "__main__":
    main()
