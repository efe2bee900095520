"""Model cards. Users' text stands in code blocks, so that it stays text."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from monai_convformer.data.planning import describe
from monai_convformer.data.task import Task
from monai_convformer.reports.charts import ACCENT, Strip, curve, strips
from monai_convformer.trained.locations import CARD, DATA_TERMS, SCORES
from monai_convformer.trained.record import Record
from monai_convformer.utils.errors import UserError, first_line
from monai_convformer.utils.storage import write_text

MARK = "<!-- `convformer package` keeps what is above this line, and writes the rest anew. -->"
CHART, LOSS, PICTURE = map(CARD.with_name, ("scores.svg", "loss.svg", "picture.png"))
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
    if cleaned := [task.class_names[index] for index in (*progress.speck_voxels, *progress.largest_component)]:
        facts.append(f"masks    stray specks of {', '.join(cleaned)} are removed")
    return f"""# ConvFormer model

For research, not for clinical use. The weights carry the terms of the data that they were trained on.

{_block(facts)}

A validation score that chose the weights is optimistic.

{MARK}

With `monai-convformer` installed, from this folder:

{COMMANDS}

`configs/task.json` holds the task, and `configs/run.json` the versions, seed, split and configuration.
"""


def write_zoo_card(
    bundle: Path, scores: dict[str, Any] | None, loss: Sequence[tuple[int, float]], picture: Path | None
) -> None:
    """Add the pictures, the scores, the commands and the data's terms to what the bundle's card says of the model."""
    parts = [(bundle / CARD).read_text(encoding="utf-8", errors="replace").partition(MARK)[0].rstrip(), MARK]
    if picture:
        _copy_pixels(picture, bundle / PICTURE)
        parts.append(f"![An example]({PICTURE.name})")
    parts.append("## Measured scores")
    if scores:
        write_text(bundle / CHART, _chart(scores))
        parts += [_method(scores), _table(scores), "Mean Dice, with its interval:", f"![Mean Dice]({CHART.name})"]
    else:
        parts.append("These weights have not been scored on held-out cases.")
    if loss:
        write_text(bundle / LOSS, curve("Training loss", loss))
        parts += ["## Training loss", f"![The training loss at each step]({LOSS.name})"]
    parts += [
        "## Use",
        "The bundle carries its own code. Install the packages that `configs/metadata.json` lists, then predict,\n"
        "evaluate or fine-tune from the bundle's folder:",
        COMMANDS,
        "## Data and terms",
        _block([(bundle / DATA_TERMS).read_text(encoding="utf-8")]),
        f"The weights carry [these terms]({DATA_TERMS.name}). The code is under the Apache 2.0 [licence](../LICENSE).",
        "## Reference",
        "Gu et al., ConvFormer: Combining CNN and Transformer for Medical Image Segmentation. arXiv:2211.08564.",
    ]
    write_text(bundle / CARD, "\n\n".join(parts) + "\n")


def _block(texts: Iterable[str]) -> str:
    return "\n".join(f"    {line}".rstrip() for text in texts for line in text.splitlines())


def _method(scores: dict[str, Any]) -> str:
    choosers = scores["cases_that_chose_weights"]
    return (
        f"Means over {scores['cases']} cases that were not trained on, each scored on its label's own grid"
        + (" with mirrored predictions" if scores.get("mirror") else "")
        + f".\nThe ranges are 95% bootstrap intervals. [{SCORES}](../{SCORES}) has every score."
        + (f"\n{choosers} of the cases chose the weights in validation, so the scores are optimistic." * bool(choosers))
    )


def _rows(scores: dict[str, Any]) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    """The name, means and intervals of each class and, where there are several, of their mean."""
    rows = [(name, means, scores["intervals"]["classes"][name]) for name, means in scores["classes"].items()]
    return rows + [("mean", scores["mean"], scores["intervals"]["mean"])] * (len(rows) > 1)


def _table(scores: dict[str, Any]) -> str:
    def cell(mean: float | None, interval: list[float] | None) -> str:
        return "-" if mean is None else f"{mean:.3f}" + (" ({:.3f} to {:.3f})".format(*interval) if interval else "")

    headings = {"dice": "Dice", "iou": "Jaccard", "hd95": f"HD95 ({scores['unit']})"}
    table = [["", *headings.values()]]
    table += [[name, *(cell(means[key], spans.get(key)) for key in headings)] for name, means, spans in _rows(scores)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return _block("   ".join(map(str.ljust, row, widths)) for row in table)


def _chart(scores: dict[str, Any]) -> str:
    rows = [
        Strip(name, ACCENT, {"mean": means["dice"]}, means["dice"], spans.get("dice"))
        for name, means, spans in _rows(scores)
        if means["dice"] is not None
    ]
    return strips("Mean Dice", rows)


def _copy_pixels(source: Path, destination: Path) -> None:
    """A picture's tags can hold names, dates and places."""
    try:
        with Image.open(source) as image:
            pixels = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"--picture: {source} must be a PNG or JPEG file ({first_line(error)}).") from error
    pixels.info.clear()
    pixels.save(destination)
