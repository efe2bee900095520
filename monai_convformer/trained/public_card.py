"""The card of a model that is passed on, with its scores, pictures and terms."""

import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from monai_convformer.reports.charts import ACCENT, Strip, curve, strips
from monai_convformer.trained.card import COMMANDS, SCORED, code_block, read_card
from monai_convformer.trained.locations import (
    CARD,
    CHART,
    CODE_LICENSE,
    DATA_TERMS,
    HUB_CARD,
    LICENSE,
    LOSS,
    PICTURE,
    SCORES,
)
from monai_convformer.trained.terms import Terms
from monai_convformer.utils.errors import UserError, first_line
from monai_convformer.utils.storage import write_text


@dataclass(frozen=True)
class Evidence:
    scores: dict[str, Any] | None
    loss: Sequence[tuple[int, float]]
    picture: Path | None


def write_public_card(bundle: Path, evidence: Evidence, terms: Terms, for_hub: bool) -> None:
    """Add the pictures, the scores, the commands and the data's terms to what the bundle's card says of the model."""
    place = HUB_CARD if for_hub else CARD

    def link(text: object, target: Path) -> str:
        return f"[{text}]({posixpath.relpath(target.as_posix(), place.parent.as_posix())})"

    parts = []
    if evidence.picture:
        _copy_pixels(evidence.picture, bundle / PICTURE)
        parts.append(f"!{link('An example', PICTURE)}")
    parts.append(SCORED)
    if scores := evidence.scores:
        write_text(bundle / CHART, _chart(scores))
        parts += [_method(scores, link(SCORES.as_posix(), SCORES)), _table(scores)]
        parts += ["Mean Dice, with its interval:", f"!{link('Mean Dice', CHART)}"]
    else:
        parts.append("These weights have not been scored on held-out cases.")
    if evidence.loss:
        write_text(bundle / LOSS, curve("Training loss", evidence.loss))
        parts += ["## Training loss", f"!{link('The training loss at each step', LOSS)}"]
    parts += [
        "## Use",
        "With `monai-convformer` installed, this runs none of the bundle's own code:",
        f"    convformer predict --model {'hf:OWNER/NAME' if for_hub else 'ARCHIVE.zip'} --input IMAGES",
        "The bundle also carries its code. Install the packages that `configs/metadata.json` lists, then predict,\n"
        "evaluate or fine-tune from the bundle's folder:",
        COMMANDS,
        "## Data and terms",
        code_block([str(terms)]),
        f"The weights carry {link('these terms', DATA_TERMS)}. The code is under {link('Apache 2.0', CODE_LICENSE)}.",
        "## Reference",
        "Gu et al., ConvFormer: Combining CNN and Transformer for Medical Image Segmentation. arXiv:2211.08564.",
    ]
    card = read_card(bundle)._replace(generated="\n\n".join(parts))
    (bundle / CARD).unlink()  # where there is one, MONAI's `push_to_hf_hub` puts it in place of the Hub's card
    write_text(bundle / place, f"{_hub_header(terms) if for_hub else ''}{card}")


def _hub_header(terms: Terms) -> str:
    other = {"license": "other", "license_name": "terms-of-the-training-data", "license_link": LICENSE.name}
    fields: dict[str, Any] = {"license": terms.licence} if terms.licence else other
    fields |= {"library_name": "monai", "pipeline_tag": "image-segmentation", "tags": ["monai", "medical"]}
    lines = (f"{key}: {value if isinstance(value, str) else json.dumps(value)}" for key, value in fields.items())
    return "\n".join(["---", *lines, "---", "", ""])


def _method(scores: dict[str, Any], link: str) -> str:
    choosers = scores["cases_that_chose_weights"]
    return (
        f"Means over {scores['cases']} cases that were not trained on, each scored on its label's own grid"
        + (", by the one member that did not learn it" if scores.get("out_of_fold") else "")
        + f".\nThe ranges are 95% bootstrap intervals. {link} has every score."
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
    return code_block("   ".join(map(str.ljust, row, widths)) for row in table)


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
