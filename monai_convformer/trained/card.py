"""A model's card. We keep its block of facts and one marked section true, and the rest is the user's."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from monai_convformer.data.planning import describe
from monai_convformer.data.task import Task
from monai_convformer.trained.locations import CARD, DATA_TERMS, LOGS, shipped_models
from monai_convformer.trained.record import Record
from monai_convformer.utils.storage import write_text

START = "<!-- `convformer package` keeps what is above this line, and writes the section below anew. -->"
END = "<!-- `convformer package` keeps what is below this line too. -->"
ANY_START = r"<!-- `convformer package` keeps what is above this line.*"
UNMARKED_END = r"(?m)(?:split and configuration|arXiv:2211\.08564|\(data_license\.txt\))\.$"  # of cards without END
HUB_HEADER = r"(?s)\A---\n.*?\n---\n"
FACTS = re.compile(r"^    images   .*(?:\n    .*)*", re.MULTILINE)
OPTIONAL_FACTS = {"encoder", "masks", "members"}
SCORED = "## Measured scores"
COMMANDS = """\
    python -m monai.bundle run --config_file configs/inference.json --input IMAGES --output_dir MASKS
    python -m monai.bundle run --config_file configs/evaluate.json --dataset_dir DATA --output_dir SCORES
    python -m monai.bundle run --config_file configs/train.json --finetune . --dataset_dir DATA --output_dir RUN"""
USE = f"""\
With `monai-convformer` installed, from this folder:

{COMMANDS}

`configs/task.json` holds the task, and `configs/run.json` the versions, seed and configuration.
State the terms of your data in `{DATA_TERMS.as_posix()}`.
Case names and images are in `{LOGS}/` alone, so leave that out when you pass this folder on."""


class Card(NamedTuple):
    head: str
    generated: str = USE
    foot: str = ""

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (self.head, START, self.generated, END, self.foot))) + "\n"


def read_card(folder: Path) -> Card:
    """However an editor saved it, since a card must not stop a run."""
    content = (folder / CARD).read_bytes() if (folder / CARD).is_file() else b""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        text = content.decode("cp1252", errors="replace")
    head, *marked = re.split(ANY_START, re.sub(HUB_HEADER, "", text.replace("\r\n", "\n")), maxsplit=1)
    generated, is_closed, foot = "".join(marked).partition(END)
    if not is_closed and (last := re.search(UNMARKED_END, generated)):
        generated, foot = generated[: last.end()], generated[last.end() :]
    return Card(head.strip("\n"), generated.strip("\n") or USE, foot.strip("\n"))


def update_card(folder: Path, task: Task, record: Record, members: int, is_new_model: bool) -> None:
    """After some training. What the card said in prose of an earlier model does not pass for this one's."""
    card, facts = read_card(folder), _facts(task, record, members)
    if FACTS.search(card.head):
        head = _with_facts(card.head, facts)
    elif card.head and not is_new_model:
        head = f"{card.head}\n\n{code_block(facts)}"
    else:
        head = _new_head(facts) + _earlier_notes(card.head)
    is_stale = SCORED in card.generated or (is_new_model and COMMANDS not in card.generated)
    write_text(folder / CARD, str(Card(head, USE if is_stale else card.generated, card.foot)))


def copy_card(source: Path, destination: Path, task: Task, record: Record, members: int) -> None:
    """Without an archive's scores and pictures, which stay behind."""
    card, facts = read_card(source), _facts(task, record, members)
    head = _with_facts(card.head, facts) or _new_head(facts)
    write_text(destination / CARD, str(Card(head, USE if SCORED in card.generated else card.generated, card.foot)))


def code_block(texts: Iterable[str]) -> str:
    """In which users' text stays text."""
    return "\n".join(f"    {line}".rstrip() for text in texts for line in text.splitlines())


def _new_head(facts: list[str]) -> str:
    return f"""# ConvFormer model

For research, not for clinical use. The weights carry the terms of the data that they were trained on.

<!-- Training keeps these lines up to date. Write your own around them. -->

{code_block(facts)}

A validation score that chose the weights is optimistic."""


def _with_facts(head: str, facts: list[str]) -> str:
    ours = {fact.split()[0] for fact in facts} | OPTIONAL_FACTS

    def renewed(block: re.Match[str]) -> str:
        added = [line for line in block[0].split("\n") if ours.isdisjoint(line.split()[:1])]
        return "\n".join([code_block(facts), *added])

    return FACTS.sub(renewed, head, count=1)


def _earlier_notes(head: str) -> str:
    shipped = {paragraph for folder in shipped_models().values() for paragraph in read_card(folder).head.split("\n\n")}
    notes = "\n\n".join(paragraph for paragraph in head.split("\n\n") if paragraph not in shipped)
    return notes and "\n\n## Notes on the model that this one was fine-tuned from\n\n" + re.sub(r"(?m)^", "> ", notes)


def _facts(task: Task, record: Record, members: int) -> list[str]:
    progress = record.progress
    cases = ", ".join(f"{len(cases)} {side}" for side, cases in record.split.items())
    score = "none" if progress.validation_dice is None else f"{progress.validation_dice:.4f}"
    device = record.device if record.ranks == 1 else f"{record.ranks} processes, each with {record.device}"
    facts = [
        *describe(task).removeprefix("  ").split("\n  "),
        f"cases    {cases}{' (generated phantoms)' if record.phantom else ''}; seed {record.seed}",
        f"trained  {progress.iterations} steps in {progress.minutes:.1f} minutes on {device}"
        + (", from another model's weights" if record.learned_before else "")
        + ("" if progress.finished else "; not finished"),
        f"weights  {task.keep}, from step {progress.saved_iteration}; validation Dice on the working grid: {score}",
    ]
    cleaned_classes = sorted({*progress.speck_voxels, *progress.trace_voxels, *progress.largest_component})
    if cleaned := [task.class_names[index] for index in cleaned_classes]:
        facts.append(f"masks    stray specks of {', '.join(cleaned)} are removed")
    if members > 1:
        facts.append(f"members  {members} models, averaged; the lines above and models/model.pt are the first one's")
    return [" ".join(fact.splitlines()) for fact in facts]
