"""The terms that weights carry: those of their own training data, and those of every model that they started from."""

import json
import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from monai_convformer.data.task import Pretrained
from monai_convformer.trained.locations import (
    CODE_LICENSE,
    DATA_TERMS,
    LICENSE,
    OWN_BUNDLE,
    PACKAGE,
    RECORD,
    shipped_models,
)
from monai_convformer.trained.record import Record, read_record
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import write_text

NOT_STATED = "The terms of the training data have not been stated. Ask the authors before using these weights."
PHANTOMS = "The training data are generated phantoms, which carry no terms."
INHERITED = "Fine-tuned from weights that carry these terms:"
# MONAI's `push_to_hf_hub` tags the weights with whichever licence it finds by its full name in LICENSE.
NOTICE = f"""\
The weights in this bundle carry the terms of the data that they were trained on: see {DATA_TERMS.as_posix()}.
Only the code and the configs are under Apache-2.0, whose text is in {CODE_LICENSE.as_posix()}.
"""
# A licence counts only where it is declared. One that is merely mentioned may come with further conditions.
DECLARED = re.compile(r"(?m)^SPDX-License-Identifier: *(.+?) *$|are under (CC[\w .-]+): https://creativecommons\.org/")
HUB_LICENCES = re.compile(r"cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|apache-2\.0|mit")


@dataclass(frozen=True)
class Terms:
    own: str
    inherited: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"\n\n{INHERITED}\n\n".join([self.own, *self.inherited]) + "\n"

    @property
    def licence(self) -> str | None:
        """The Hugging Face Hub's name for the one licence that covers all of these terms, if there is one."""
        own, *inherited = map(_licence, (self.own, *(terms for terms in self.inherited if terms != PHANTOMS)))
        return own if {*inherited} <= {own, "cc0-1.0"} else None

    def stating(self, own: str) -> "Terms":
        """With a user's statement, which cannot take a shipped model's terms off its weights."""
        is_shipped = any(self.own == read_terms(folder / DATA_TERMS) for folder in shipped_models().values())
        return replace(self, own=f"{self.own}\n\n{own}" if is_shipped and self.own not in own else own)

    def save(self, folder: Path) -> None:
        write_text(folder / DATA_TERMS, str(self))


def new_terms(folder: Path, record: Record) -> Terms:
    """Of weights whose data nobody has spoken for yet."""
    inherited = _traced(folder, record) if record.inherited_terms is None else record.inherited_terms
    return Terms(PHANTOMS if record.phantom else NOT_STATED, inherited)


def terms_of(folder: Path, record: Record) -> Terms:
    """The record's inherited terms, which outlast any edit, and what the folder's own file adds to them."""
    known = new_terms(folder, record)
    text = read_terms(folder / DATA_TERMS) if (folder / DATA_TERMS).is_file() else ""
    for terms in sorted(known.inherited, key=len, reverse=True):
        text = text.replace(f"{INHERITED}\n\n{terms}", "")
    own, *listed = map(str.strip, text.split(INHERITED))
    own = own.replace(NOT_STATED, "").strip()
    is_left_over = record.inherited_terms is None and own in known.inherited  # rounds once left the file as it was
    return Terms(known.own if is_left_over or not own else own, _distinct([*known.inherited, *listed]))


def shared_terms(each: Sequence[Terms]) -> Terms:
    """Of models that learned one dataset, for which the first statement speaks."""
    own = next((terms.own for terms in each if terms.own != NOT_STATED), NOT_STATED)
    return Terms(own, _distinct(text for terms in each for text in terms.inherited))


def handed_on(terms: Terms, record: Record, images: Set[str]) -> tuple[str, ...]:
    """What a model passes to one that is fine-tuned from it on `images`, whose own terms will cover those images."""
    is_covered = terms.own == NOT_STATED and images >= {*record.split["train"].values()}
    return _distinct([*([] if is_covered else [terms.own]), *terms.inherited])


def encoder_terms(encoder: Pretrained | None) -> tuple[str, ...]:
    """What a model inherits from the pretrained encoder that it starts with."""
    if encoder is None:
        return ()
    place = f"https://huggingface.co/{encoder.name}/tree/{encoder.revision}"
    source = f"from {place}" if encoder.is_on_hub else "from a folder"
    licence = f"SPDX-License-Identifier: {encoder.licence}" if encoder.licence else "Its licence is not stated."
    return (f"The pretrained encoder {encoder.name}, changed by training, {source}\n{licence}",)


def read_terms(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").strip()
    except (OSError, UnicodeError) as error:
        raise UserError(f"{path}: the data's terms must be a UTF-8 text file ({error}).") from error


def write_licence(folder: Path, terms: Terms | None = None) -> None:
    """A run's only points to the terms, which its user may still state. An archive's has them too."""
    apache, path = (OWN_BUNDLE / LICENSE).read_text(encoding="utf-8"), folder / LICENSE
    write_text(folder / CODE_LICENSE, apache)
    present = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else apache
    if present == apache or present.startswith(NOTICE):  # any other is the user's
        write_text(path, NOTICE + (f"\n{terms}".replace(" License", " license") if terms else ""))


def _traced(folder: Path, record: Record) -> tuple[str, ...]:
    """For a record that lists no terms: those of the models at hand whose training images it has inherited."""
    before, images = {*record.learned_before}, record.images
    if not before:
        return ()
    found: list[str] = []
    untraced = before - images
    for base in (*_known_models(), folder / "rounds/0", folder.resolve().parent.parent / "rounds/0"):
        if not (base / RECORD).is_file():
            continue
        earlier = read_record(base)
        if earlier.learned & before and {*earlier.learned_before} < before:  # so no model is its own ancestor
            found += handed_on(terms_of(base, earlier), earlier, images)
            untraced -= earlier.learned
    return _distinct([*found, *([NOT_STATED] if untraced else [])])


def _known_models() -> list[Path]:
    folders = (OWN_BUNDLE, *shipped_models().values(), PACKAGE.parent)  # the last, if an archive carries this code
    return [folder for folder in folders if (folder / DATA_TERMS).is_file()]


def _licence(terms: str) -> str | None:
    declared = {"".join(groups).lower().replace(" ", "-") for groups in DECLARED.findall(terms)}
    return name if len(declared) == 1 and HUB_LICENCES.fullmatch(name := declared.pop()) else None


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, dict.fromkeys(texts)))
