"""Parts that any report can hold, and those on lesions and volumes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from monai_convformer.metrics.lesions import DIAMETERS, LEAST_IOU, OUTCOMES
from monai_convformer.reports.charts import bland_altman
from monai_convformer.reports.tables import Table, number

TITLES = {
    "dice": "Dice",
    "iou": "IoU",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "specificity": "Specificity",
    "surface_dice": "Surface Dice",
    "hausdorff": "Hausdorff distance",
    "hd95": "HD95",
    "surface_distance": "Surface distance",
    "adb": "ADB",
    "lesion_precision": "Lesion precision",
    "lesion_recall": "Lesion recall",
    "lesion_f1": "Lesion F1",
    "volume_error": "Volume error",
    "relative_volume_error": "Relative volume error",
}


class Figure(NamedTuple):
    caption: str
    content: bytes | str  # a JPEG, or SVG from `charts`
    note: str = ""


class Section(NamedTuple):
    """Everything in it is shown as text, but for the SVG of `chart` and of figures."""

    heading: str
    text: str
    table: Table | None = None
    chart: str = ""
    figures: Sequence[Sequence[Figure]] = ()  # each group starts a new row
    legend: Mapping[str, str] = {}  # colours by name


def lesions_section(summary: Mapping[str, Any]) -> Section:
    low, high = DIAMETERS
    sizes = {"small": f"under {low}", "medium": f"{low} to {high}", "large": f"{high} and over", "all": "all"}
    rows = []
    for name, scores in summary["classes"].items():
        met = [size for size in sizes if scores["lesions"][size]["f1"] is not None]
        for size in met[:1] if len(met) == 2 else met:  # with one size, `all` would repeat it
            own = scores["lesions"][size]
            rates = (number(own[rate]) for rate in ("precision", "recall", "f1"))
            rows.append([name * (size == met[0]), sizes[size], *(str(own[outcome]) for outcome in OUTCOMES), *rates])
    header = ["Class", f"Diameter ({summary['unit']})", "Found", "Missed", "False", "Precision", "Recall", "F1"]
    text = (
        "Each connected part of a mask is a lesion, and those of all cases are counted together. "
        f"One is found if a predicted lesion of its own overlaps it with an IoU above {LEAST_IOU}."
    )
    return Section("Lesions", text, Table("", header, rows, 2))


def volumes_section(
    rows: Sequence[Mapping[str, Any]], summary: Mapping[str, Any], colours: Mapping[str, str]
) -> Section:
    unit, scale = ("ml", 1e-3) if summary["volume_unit"] == "mm3" else (summary["volume_unit"].replace("2", "²"), 1)
    pairs: dict[str, dict[str, tuple[float, float]]] = {name: {} for name in colours}
    for row in rows:
        if row["volume_error"] is not None:
            pairs[row["class"]][row["case"]] = row["predicted_volume"] * scale, row["reference_volume"] * scale
    figures = []
    for name, scores in summary["classes"].items():
        if pairs[name]:
            bias, limits = scores["volume_bias"] * scale, [end * scale for end in scores["volume_limits"] or ()]
            note = f"Error {number(scores['volume_error'] * scale)} {unit}, bias {number(bias, '+')}"
            note += f", limits {' to '.join(number(end, '+') for end in limits)}" * bool(limits)
            figures.append(Figure(name, bland_altman(name, pairs[name], bias, limits, unit, colours[name]), note))
    text = (
        "Bland-Altman plots: each case's predicted less its reference volume, against the mean of the two. "
        "The solid line is the bias, and the dashed ones are the 95% limits of agreement."
    )
    return Section("Volumes", text, figures=[figures])
