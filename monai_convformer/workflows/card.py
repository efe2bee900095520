"""Model cards. Users' text stands in code blocks, so that it stays text."""

from collections.abc import Iterable

from ..data.planning import describe
from ..data.task import Task
from .record import Record

MARK = "<!-- `convformer package` keeps what is above this line, and writes the rest anew. -->"
COMMANDS = """\
    python -m monai.bundle run --config_file configs/inference.json --input IMAGES --output_dir MASKS
    python -m monai.bundle run --config_file configs/evaluate.json --dataset_dir DATA --output_dir SCORES
    python -m monai.bundle run --config_file configs/train.json --finetune . --dataset_dir DATA --output_dir RUN"""


def model_card(task: Task, record: Record) -> str:
    """The card that training writes."""
    progress = record.progress
    cases = ", ".join(f"{len(cases)} {side}" for side, cases in record.split.items())
    score = "none" if progress.validation_dice is None else f"{progress.validation_dice:.4f}"
    device = record.device if record.ranks == 1 else f"{record.ranks} processes, each with {record.device}"
    facts = [
        *(line.removeprefix("  ") for line in describe(task).splitlines()),
        f"cases    {cases}{' (generated phantoms)' if record.phantom else ''}; seed {record.seed}",
        f"trained  {progress.iterations} steps in {progress.minutes:.1f} minutes on {device}"
        + (", from another model's weights" if record.learned_before else "")
        + ("" if progress.finished else "; not finished"),
        f"weights  {task.keep}, from step {progress.saved_iteration}; validation Dice on the working grid: {score}",
    ]
    return f"""# ConvFormer model

For research, not for clinical use. The weights carry the terms of the data that they were trained on.

{_block(facts)}

A validation score that chose the weights is optimistic.

{MARK}

With `monai-convformer` installed, from this folder:

{COMMANDS}

`configs/task.json` holds the task, and `configs/run.json` the versions, seed, split and configuration.
"""


def _block(texts: Iterable[str]) -> str:
    return "\n".join(f"    {line}".rstrip() for text in texts for line in text.splitlines())
