"""Datasets that a user lists: a MONAI datalist or a CSV file of paths."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count, takewhile, zip_longest
from pathlib import Path
from typing import Any

from monai_convformer.data.files import is_image_file, split_suffix
from monai_convformer.data.layouts.description import exists, identified_cases, listed_path, read_text
from monai_convformer.data.layouts.entries import Entry, describe
from monai_convformer.data.layouts.pairing import as_case, grouped, joinable
from monai_convformer.data.layouts.predicted import own_outputs
from monai_convformer.data.layouts.records import Case, Findings, Side
from monai_convformer.data.layouts.series import MANY
from monai_convformer.data.layouts.structures import is_structure, without_mask_words
from monai_convformer.data.layouts.tools import coco
from monai_convformer.data.layouts.words import FIELD_OF_VIEW, IMAGE, MASK, MODALITY, SIDES, spaced, whole
from monai_convformer.utils.errors import UserError

Fields = Sequence[tuple[str, Any]]  # a case's values, each with the name of its column or key

_HEADER_WITHIN = 100  # lines
_PATH_ENDING = re.compile(r"[ _-](?:paths?|files?|file[ _-]?names?)$", re.IGNORECASE)
_PATH = r"(?: ?(?:paths?|files?|file ?names?|names?))?"
_NUMBER = r" ?(?:id|no|nr|num|number|code)"
# The surest first.
_PATIENT_COLUMNS = {
    "patient": rf"(?:patient|subject|participant)(?:{_NUMBER})?|(?:p|pat|subj?) ?id",
    "name": r"(?:patient|subject) ?name",
    "case": rf"case{_NUMBER}",
    "group": r"group(?: ?id)?",
}
# A group column with fewer values than this is more likely control and tumour than people.
_MANY_GROUPS = 10
_COLUMNS = {
    "label": rf"(?:\w+ )?(?:{MASK}|rt ?struct){_PATH}(?: ?\d+)?",
    "image": rf"(?:(?:{MODALITY}) )?(?:{IMAGE}|{MODALITY}|input|channel){_PATH}(?: ?\d+| (?:{MODALITY}))?",
    "split": r"split|set|subset|partition",
    "fold": rf"(?:k ?|cv ?|val(?:idation)? )?fold(?:{_NUMBER}| ?index| ?idx)?",
    **_PATIENT_COLUMNS,
}
_NO_VALUE = re.compile(r"nan?|#?n/a|none|null|unknown|[-?]|#[\w/]+[!?]", re.IGNORECASE)  # the last is Excel's error
_FOLD = re.compile(r"(?:fold[ _-]?)?(\d{1,6})(?:[.,]0+)?|-1(?:[.,]0+)?|", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """One listed case. `where` is its place in the list, for messages."""

    where: str
    images: tuple[Path, ...]
    labels: tuple[Path, ...]
    split: Side | None
    ids: Mapping[str, str]  # by the kind of column that may name the patient
    fold: int | None
    structures: tuple[str, ...]  # of each label; empty for a label map


def json_rows(description: Mapping[str, Any], path: Path, findings: Findings) -> list[Row]:
    listed: list[tuple[str, Fields, Side | None]] = []
    for section, items in description.items():
        if isinstance(items, list) and (section.lower() in SIDES or section == "cases"):
            for number, item in enumerate(items, 1):
                fields = list(item.items()) if isinstance(item, dict) else [("image", item)]
                listed.append((f'{path.name}, entry {number} of "{section}"', fields, SIDES.get(section.lower())))
    for name, case in identified_cases(description).items():
        listed.append((f'{path.name}, "{name}" of "dataset"', list(case.items()), "train"))
    return _rows(listed, path.parent, findings)


def csv_rows(path: Path, findings: Findings, labelled: bool = True) -> list[Row]:
    """The rows under the first line that names an image and a label column, which also settles the delimiter."""
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, cells) for cells in reader]
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}.") from error
        if (start := _header_index([cells for _, cells in lines], labelled)) is not None:
            header, lines = lines[start][1], lines[start + 1 :]
            break
    else:
        columns = "columns 'image' and 'label' (optional: split, patient)" if labelled else "column 'image'"
        raise UserError(f"{path} needs a header line with the {columns}.")
    names = _without_descriptive_columns(header, [cells for _, cells in lines if cells != header])
    listed: list[tuple[str, Fields, Side | None]] = []
    for number, cells in lines:
        where = f"{path.name}, line {number}"
        if any(cell.strip() for cell in cells[len(header) :]):
            findings.problems.append(f"{where}: more cells than the header. Quote values that hold '{delimiter}'.")
        elif any(cell.strip() for cell in cells) and cells != header:
            listed.append((where, list(zip_longest(names, cells, fillvalue="")), None))
    return _rows(listed, path.parent, findings)


def _header_index(lines: Sequence[list[str]], labelled: bool) -> int | None:
    """The first line that names an image and a label column or, as structures have any name, an image and another."""
    kinds = [{_column(cell) for cell in cells if cell.strip()} for cells in lines[:_HEADER_WITHIN]]
    wanted: list[set[str | None]] = [{"image", "label"}, {"image", None} if labelled else {"image"}]
    return next((index for needed in wanted for index, found in enumerate(kinds) if needed <= found), None)


def _rows(listed: Sequence[tuple[str, Fields, Side | None]], folder: Path, findings: Findings) -> list[Row]:
    structures = _structure_columns([field for _, fields, _ in listed for field in fields])
    return [row for where, fields, side in listed for row in _row(where, fields, side, structures, folder, findings)]


def _structure_columns(fields: Fields) -> dict[str, str]:
    """The structure of each column that holds one: `liver_mask` beside `spleen_mask`, or `liver` without a `label`."""
    labels = dict.fromkeys(name for name, _ in fields if _column(name) == "label")
    others = dict.fromkeys(n for n, value in fields if n and not _column(n) and any(map(is_image_file, _texts(value))))
    names = {column: without_mask_words(re.sub(_PATH_ENDING, "", column.strip())) for column in labels | others}
    masks = [column for column in names if whole(MASK).search(spaced(column))]
    if len(labels) == len(masks) == 1 or not all(is_structure(names[column]) for column in labels):
        return {}
    return {column: name for column, name in names.items() if is_structure(name)}


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [text for item in items if item is not None and (text := str(item).strip())]


def listed_cases(rows: Sequence[Row], findings: Findings) -> list[Case]:
    """The cases of the labelled rows. Their splits come from the list alone, whatever their folders are named."""
    labelled = {None, "train"} | {row.split for row in rows if row.labels}
    findings.left_out([row.images[0] for row in rows if row.split not in labelled], "no image of that split has a mask")
    rows = [row for row in rows if row.split in labelled and _is_complete(row, findings)]
    own = own_outputs((path for row in rows for path in row.labels), findings)
    rows = [row for row in rows if own.isdisjoint(row.labels)]
    column = _patient_column(rows, findings)
    if column and (unknown := [row.where for row in rows if column not in row.ids]):
        findings.notes.append(
            f"{unknown[0]}: no patient is given, so the case may be split from that patient's others."
        )
    # Apart, so that the folders between the images and masks that lie elsewhere stay out of the names.
    entries = _described([p for row in rows for p in row.labels]) | _described([p for row in rows for p in row.images])
    is_coco = set(filter(coco.is_coco, {path for row in rows for path in row.labels}))
    cases = []
    for first, *repeats in grouped(rows, lambda row: row.images).values():
        images = [entries[path] for path in first.images]
        masks = [(entries[p], s) for row in (first, *repeats) for p, s in zip(row.labels, row.structures, strict=True)]
        split, group = first.split, first.ids.get(column)
        said = {(row.split, row.ids.get(column), row.fold) for row in (first, *repeats)}
        if len(said) > 1 or any(row.labels == first.labels for row in repeats):
            places = "; ".join(row.where for row in (first, *repeats))
            findings.problems.append(f"{findings.show(*first.images)} is listed more than once ({places}). Keep one.")
        elif joinable(images[0], masks, findings):
            case = as_case(images, masks, as_channels=len(images) > 1 or images[0].channel[1] == "0000")
            labels = (coco.entry_for(Path(one), case.images[0]) if one in is_coco else one for one in case.labels)
            cases.append(replace(case, labels=tuple(labels), split=split, group=group, fold=first.fold))
    return cases


def _described(paths: Sequence[Path]) -> dict[Path, Entry]:
    top = Path(os.path.commonpath([path.parent for path in paths] or [Path()]))
    return {entry.path: entry for entry in describe(paths, top)}


def _patient_column(rows: Sequence[Row], findings: Findings) -> str:
    """The kind of column that names the patients, or an empty string."""
    for kind in _PATIENT_COLUMNS:
        values = {row.images: row.ids[kind] for row in rows if kind in row.ids}.values()
        distinct = len(set(values))
        # A case number for each scan ties none together, where the files' names may.
        if not values or (kind in ("case", "group") and distinct == len(values)):
            continue
        # Cohorts are found on every side of a split, and patients on one.
        apart = len({(row.ids[kind], row.split, row.fold) for row in rows if kind in row.ids}) == distinct
        if kind != "group" or distinct >= (MANY if apart else _MANY_GROUPS):
            return kind
        findings.notes.append(
            f"The 'group' column has only {distinct} value(s), so it is taken for cohorts and does not bind the split. "
            "If it holds patients, name it 'patient'."
        )
    return ""


def _without_descriptive_columns(header: list[str], lines: Sequence[list[str]]) -> list[str]:
    """Blank a column that holds no paths where another of its kind does: `label` (benign, ...) beside `mask`."""
    kinds = list(map(_column, header))
    columns = zip_longest(*lines, fillvalue="")
    paths = {
        i for i, cells in enumerate(columns) if any(is_image_file(c.strip()) or re.search(r"[/\\]", c) for c in cells)
    }
    served = {kind for i, kind in enumerate(kinds) if i in paths} & {"image", "label"}
    return ["" if kinds[i] in served and i not in paths else name for i, name in enumerate(header)]


@lru_cache(maxsize=256)
def _column(name: str) -> str | None:
    words = re.sub(r"[\W_]+", " ", spaced(name)).strip().lower()
    if FIELD_OF_VIEW.search(words):
        return "field of view"
    return next((kind for kind, pattern in _COLUMNS.items() if re.fullmatch(pattern, words)), None)


def _row(
    where: str, fields: Fields, split: Side | None, structures: Mapping[str, str], folder: Path, findings: Findings
) -> Iterator[Row]:
    values: dict[str | None, list[str]] = defaultdict(list)
    masks: list[tuple[str, str]] = []
    for name, value in fields:
        if name in structures or _column(name) == "label":
            for structure, item in value.items() if isinstance(value, dict) else [(structures.get(name, ""), value)]:
                masks += [(text, structure) for text in _texts(item) if not (structure and _NO_VALUE.fullmatch(text))]
        elif kind := _column(name):
            optional = kind == "fold" or kind in _PATIENT_COLUMNS
            values[kind] += [text for text in _texts(value) if not (optional and _NO_VALUE.fullmatch(text))]
    side, fold = next(iter(values["split"]), None), next(iter(values["fold"]), "")
    if fold.lower() in SIDES:  # some call their splits folds
        side, fold = side or fold, ""
    number = _FOLD.fullmatch(fold)
    if not values["image"]:
        findings.problems.append(f"{where}: no image is given.")
    elif len(values["image"]) < sum(_column(name) == "image" for name, _ in fields):
        findings.problems.append(f"{where}: an image column is empty. Every case needs the same channels.")
    elif side and side.lower() not in SIDES:
        findings.problems.append(f"{where}: the split '{side}' should be train, val or test.")
    elif not number:
        findings.problems.append(f"{where}: the fold '{fold}' should be a whole number, or empty.")
    else:
        images = tuple(file for text in values["image"] for file in _channel_files(listed_path(text, folder)))
        labels = tuple(listed_path(text, folder) for text, _ in masks)
        ids = {kind: values[kind][0] for kind in _PATIENT_COLUMNS if values[kind]}
        split, own_fold = SIDES[side.lower()] if side else split, int(number[1]) if number[1] else None
        yield Row(where, images, labels, split, ids, own_fold, tuple(structure for _, structure in masks))


def _channel_files(path: Path) -> list[Path]:
    """nnU-Net v1 lists case.nii.gz for the files case_0000.nii.gz, case_0001.nii.gz, ..."""
    if exists(path):
        return [path]
    stem = split_suffix(path.name)[0]
    numbered = (path.with_name(f"{stem}_{number:04}{path.name[len(stem) :]}") for number in count())
    return list(takewhile(exists, numbered)) or [path]


def _is_complete(row: Row, findings: Findings) -> bool:
    faults = [f"{findings.show(path)} does not exist" for path in (*row.images, *row.labels) if not exists(path)]
    if not row.labels:
        faults.append(f"{findings.show(row.images[0])} has no label")
    faults += [f"{findings.show(path)} is both image and label" for path in row.labels if path in row.images]
    findings.problems += [f"{row.where}: {fault}." for fault in faults]
    return not faults
