"""An evaluation's folder: `metrics.json`, `cases.csv`, the report, a picture of each case and any masks."""

import csv
import io
import logging
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from monai_convformer.data.outputs import OutputFolder
from monai_convformer.metrics import SCORES, intervals, summarise
from monai_convformer.metrics.case import COLUMNS
from monai_convformer.metrics.lesions import LESION_COUNTS
from monai_convformer.reports.folder import as_bytes, write_results
from monai_convformer.reports.page import HEADINGS, REPORT, Results, examples, report
from monai_convformer.reports.sections import Section
from monai_convformer.reports.tables import as_csv, read_csv
from monai_convformer.utils.errors import UserError, first_line
from monai_convformer.utils.storage import read_json, to_json

logger = logging.getLogger(__name__)

METRICS, CASES, PICTURES, MASKS = "metrics.json", "cases.csv", "pictures.zip", "predictions"
METHOD = ("weights", "mirror", "keep_largest", "amp", "overrides", "tolerance")  # in metrics.json
CASE_COLUMNS = ("case", *COLUMNS, "unit", "volume_unit", "chose_weights", "patient")
_PARSERS = dict.fromkeys((*SCORES, "reference_volume", "predicted_volume"), float) | dict.fromkeys(LESION_COUNTS, int)


@dataclass(frozen=True)
class Evaluation:
    """Rows of the `CASE_COLUMNS`, the `METHOD` behind them, JPEGs by `picture_name`, and masks' files by name."""

    rows: Sequence[Mapping[str, Any]]
    method: Mapping[str, Any]
    pictures: Mapping[str, bytes] = field(default_factory=dict)
    masks: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, masks: bool = False) -> Self:
        """What an earlier release did not write is None or empty."""
        if not ((folder / CASES).is_file() and (folder / METRICS).is_file()):
            raise UserError(f"{folder}: has no {CASES} and {METRICS}. Give an output folder of evaluate or score.")
        summary, path, pictures = read_json(folder / METRICS), folder / CASES, {}
        try:
            rows = [*map(_parsed, read_csv(path))]
            if not rows or len({(row["case"], row["class"]) for row in rows}) < len(rows):
                raise ValueError("it needs one row for each case and class")
            if (path := folder / PICTURES).is_file():
                with zipfile.ZipFile(path) as archive:  # ours are not compressed, so none outgrows the file
                    pictures = {one.filename: archive.read(one) for one in archive.infolist() if not one.compress_type}
        except (OSError, ValueError, csv.Error, zipfile.BadZipFile) as error:
            raise UserError(f"{path}: is not as evaluate or score wrote it: {first_line(error)}.") from error
        saved = {name: (folder / name).read_bytes() for name in _saved_masks(folder)} if masks else {}
        return cls(rows, {key: summary[key] for key in METHOD if key in summary}, pictures, saved)

    @property
    def patients(self) -> dict[str, str]:
        """By case. One that names no patient is its own."""
        return {row["case"]: row["patient"] or row["case"] for row in self.rows}

    @property
    def classes(self) -> list[str]:
        return [*dict.fromkeys(row["class"] for row in self.rows)]

    def picture(self, case: str) -> bytes | None:
        return self.pictures.get(picture_name(case))

    def unit(self, column: str = "unit") -> str:
        return " and ".join(sorted({row[column] for row in self.rows if row[column]}))

    def write(
        self, folder: Path, title: str, facts: Mapping[str, str], sections: Sequence[Section] = ()
    ) -> dict[str, Any]:
        """Returns the content of `metrics.json`. The report states the `facts`, and ends with the `sections`."""
        rows = sorted(self.rows, key=lambda row: row["case"])
        choosers = len({row["case"] for row in rows if row["chose_weights"]})
        summary = summarise(rows) | {
            "unit": self.unit(),
            "volume_unit": self.unit("volume_unit"),
            "cases_that_chose_weights": choosers,
            "intervals": intervals(rows, self.patients),
            **self.method,
        }
        notes = [f"{choosers} of these cases chose the weights in validation, so the scores are optimistic."]
        notes *= bool(choosers)
        shown = {case: picture for case in examples(rows).values() if (picture := self.picture(case))}
        files = {
            **self.masks,
            PICTURES: self._zipped_pictures(),
            CASES: as_bytes(as_csv(CASE_COLUMNS, rows)),
            REPORT: as_bytes(report(title, facts, notes, Results(rows, summary, shown), sections=sections)),
            METRICS: as_bytes(to_json(summary)),
        }
        write_results(folder, files, (METRICS, CASES), _saved_masks(folder))
        units = f"Unit of distances: {summary['unit']}. Tolerance of the surface Dice: {summary.get('tolerance')}."
        where = f"All scores are in {folder / METRICS}, and the report is {folder / REPORT}."
        logger.info("\n".join([_table(summary), units, where, *notes]))
        return summary

    def _zipped_pictures(self) -> bytes:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, picture in sorted(self.pictures.items()):
                archive.writestr(zipfile.ZipInfo(name), picture)
        return buffer.getvalue()


def pooled(parts: Sequence[Evaluation]) -> Evaluation:
    """Evaluations of different cases as one, such as those of the folds of a cross-validation."""
    owners = Counter(case for part in parts for case in part.patients)
    if repeated := [case for case, times in owners.items() if times > 1]:
        raise UserError(f"{repeated[0]}: is in several of the evaluations, so they cannot be pooled.")
    settings = [{**part.method, "weights": None, "classes": part.classes} for part in parts]
    if differing := [
        key for key in ("classes", *METHOD) if any(one.get(key) != settings[0].get(key) for one in settings)
    ]:
        raise UserError(f"The evaluations differ in {', '.join(differing)}, so they cannot be pooled.")
    return Evaluation(
        [row for part in parts for row in part.rows],
        {**parts[0].method, "weights": [weights for part in parts for weights in part.method.get("weights", ())]},
        {name: picture for part in parts for name, picture in part.pictures.items()},
        {name: mask for part in parts for name, mask in part.masks.items()},
    )


def picture_name(case: str) -> str:
    return f"{quote(as_bytes(case), safe='')}.jpg"


def _saved_masks(folder: Path) -> list[str]:
    ledger, files = OutputFolder(folder), filter(Path.is_file, sorted((folder / MASKS).rglob("*")))
    return [path.relative_to(folder).as_posix() for path in files if ledger.wrote(path)]


def _parsed(cells: Mapping[str, str]) -> dict[str, Any]:
    if missing := [column for column in ("case", "class", "status", "reference_volume") if column not in cells]:
        raise ValueError(f"it has no column {missing[0]}")
    row = {column: _PARSERS.get(column, str)(cells[column]) if cells.get(column) else None for column in CASE_COLUMNS}
    return row | {"chose_weights": cells.get("chose_weights", "").lower() == "true"}


def _table(summary: Mapping[str, Any]) -> str:
    def line(name: str, cells: Iterable[str]) -> str:
        return f"{name:<{width}}" + "".join(
            f"  {cell:>{max(9, len(key))}}" for cell, key in zip(cells, HEADINGS, strict=True)
        )

    rows = [*summary["classes"].items(), ("mean", summary["mean"])]
    width = max(len(name) for name, _ in rows)
    lines = [line(name, ("-" if own[key] is None else f"{own[key]:.4f}" for key in HEADINGS)) for name, own in rows]
    return "\n".join([line("", HEADINGS), *lines])
