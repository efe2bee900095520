"""The bundle that a run writes: configs, metadata, terms and model card."""

import shutil
from pathlib import Path
from typing import Any

from monai_convformer.data.task import Task
from monai_convformer.trained.card import copy_card, update_card
from monai_convformer.trained.locations import (
    CARD,
    CHART,
    DATA_TERMS,
    LOSS,
    METADATA,
    OWN_BUNDLE,
    RECORD,
    SCORES,
    SPLIT,
    TASK,
    WEIGHTS,
)
from monai_convformer.trained.members import ITSELF, list_members, member_names
from monai_convformer.trained.metadata import edits, metadata, write_metadata
from monai_convformer.trained.model import TrainedModel
from monai_convformer.trained.record import HOLDS_MODEL, Record, read_record
from monai_convformer.trained.terms import Terms, new_terms, write_licence
from monai_convformer.utils.storage import atomic_write, read_json, write_json, write_text

COPIED = ("configs/logging.conf", "configs/multi_gpu_train.json")
WORKFLOWS = ("configs/train.json", "configs/evaluate.json", "configs/inference.json")


def write_bundle(folder: Path, task: Task, record: Record) -> None:
    """Everything but the weights. The record comes last: where it exists, the rest does, and may have been edited."""
    if not (folder / RECORD).is_file():
        _write_configs(folder, task, record, {})
        write_json(folder / TASK, task.model_dump(mode="json"))
        new_terms(folder, record).save(folder)
    write_progress(folder, task, record)


def write_progress(folder: Path, task: Task, record: Record) -> None:
    """Say that `folder` holds the weights of `record`: its own run's latest, or those of a round of fine-tuning."""
    before = read_record(folder) if (folder / RECORD).is_file() else record
    is_new_model = (before.data, before.learned_before) != (record.data, record.learned_before)
    if is_new_model or not (folder / DATA_TERMS).is_file():
        new_terms(folder, record).save(folder)
        write_licence(folder)
    if (folder / SCORES).is_file() and (folder / METADATA).is_file():
        described = read_json(folder / METADATA)
        write_metadata(folder, {key: value for key, value in described.items() if key != "eval_metrics"})
    for name in (SCORES, CHART, LOSS):  # an archive's, which were about the earlier weights
        (folder / name).unlink(missing_ok=True)
    if before.split != before.aliases and not (folder / SPLIT).is_file():  # an earlier release's, with the only names
        write_json(folder / SPLIT, {side: [*cases] for side, cases in before.split.items()})
    update_card(folder, task, record, len(member_names(folder)), is_new_model)
    record.save(folder)


def copy_bundle(source: Path, destination: Path, terms: Terms | None = None) -> None:
    """A complete bundle, with this release's configs, of any model. No logs, case names or checkpoint.

    An ensemble's first member is the bundle's own model, and each other one lies in a subfolder.
    """
    model = TrainedModel(source)
    terms, names = terms or model.terms, [f"member{number}" for number in range(1, len(model.members))]
    for name, other in zip(names, model.others, strict=True):
        _copy_model(other, destination / name, terms)
    if names:
        list_members(destination, [ITSELF, *names])
    described = next((folder for folder in (model.source, model.folder) if (folder / CARD).is_file()), model.folder)
    copy_card(described, destination, model.task, model.record, len(model.members))
    _write_configs(destination, model.task, model.record, edits(model.folder, model.task, model.record))
    if (model.source / SCORES).is_file():
        _copy_file(model.source / SCORES, destination / SCORES)
    _copy_model(model, destination, terms)


def _write_configs(folder: Path, task: Task, record: Record, edited: dict[str, Any]) -> None:
    write_licence(folder)
    for name in COPIED:
        write_text(folder / name, (OWN_BUNDLE / name).read_text(encoding="utf-8"))
    for name in WORKFLOWS:
        write_json(folder / name, read_json(OWN_BUNDLE / name) | record.entries | {HOLDS_MODEL: True})
    write_metadata(folder, metadata(task, record) | edited)


def _copy_model(model: TrainedModel, folder: Path, terms: Terms) -> None:
    """The weights come last: where they exist, the rest does."""
    terms.save(folder)
    write_json(folder / TASK, model.task.model_dump(mode="json"))
    model.record.model_copy(update={"inherited_terms": terms.inherited}).save(folder)
    _copy_file(model.weights, folder / WEIGHTS)


def _copy_file(source: Path, destination: Path) -> None:
    with atomic_write(destination) as partial:
        shutil.copyfile(source, partial)
