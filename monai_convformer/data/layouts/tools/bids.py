"""BIDS, which keeps the masks under `derivatives`, named for the subject, session and scan that they were drawn on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_convformer.data.files.sources import Annotation
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.layouts.structures import is_structure
from monai_convformer.data.layouts.tools.claims import Claim, Pair
from monai_convformer.data.layouts.walk import Tree, stem_of
from monai_convformer.data.layouts.words import MASK, MODALITY, folded, whole

_MASK = whole(rf"{MASK}|dseg|msk|roi|lesions?|manual")
_FILLER = whole(rf"{MASK}|dseg|msk|roi|manual")
_BY_HAND = whole(r"labels?|manual|ground[ _-]?truth|gt|annotations?")
_OF_THE_SCAN = (
    "sub",
    "ses",
    "task",
    "acq",
    "ce",
    "rec",
    "trc",
    "dir",
    "run",
    "echo",
    "part",
    "chunk",
    "sample",
    "stain",
)
_DATA_TYPES = ("anat", "dwi", "perf", "pet", "ct")
_NOT_ANATOMY = ("func", "fmap")


@dataclass(frozen=True)
class _File:
    path: Path
    entities: dict[str, str]
    words: tuple[str, ...]  # the other parts of its name, such as T1w and seg
    pipeline: str | None  # the folder under derivatives, or None for raw data

    @property
    def visit(self) -> tuple[str | None, ...]:
        return self.entities["sub"], self.entities.get("ses")

    @property
    def is_mask(self) -> bool:
        return self.pipeline is not None and bool(_MASK.search(" ".join(self.words)))


def derived(tree: Tree, findings: Findings) -> Claim:
    """A mask belongs to the scan that it names. One that names none has all of its session's scans as channels."""
    files = [_file(scan, tree.root) for scan in tree.scans if re.match(r"sub-[^\W_]+_", scan.name)]
    masks = grouped((file for file in files if file.is_mask), lambda file: file.pipeline or "")
    if not masks:
        return Claim()
    claim = Claim(products={file.path for file in files if file.pipeline is not None})
    claim.unused.update(file.path for file in files if file.pipeline is None)
    chosen = [name for name in masks if _BY_HAND.search(name)] or [*masks]
    if len(chosen) > 1:
        findings.problems.append(
            f"derivatives: has masks in {', '.join(chosen)}. Keep one of these, or list the pairs in a CSV file."
        )
        return claim
    others = [mask.path for name, own in masks.items() if name not in chosen for mask in own]
    findings.left_out(others, f"the masks of derivatives/{chosen[0]} are used")
    images = grouped((file for file in files if not file.is_mask and _is_3d(file)), lambda file: file.visit)
    owners = {mask.path: _images_of(mask, images.get(mask.visit, [])) for mask in masks[chosen[0]]}
    names = {mask.path: _structure(mask, owners[mask.path]) for mask in masks[chosen[0]]}
    cases = grouped(owners, lambda mask: tuple(image.path for image in owners[mask]))
    by_structure = len({*names.values()}) > 1 and all(map(is_structure, names.values()))
    for paths, labels in cases.items():
        if not paths:
            findings.problems += [f"{findings.show(mask)}: a mask without a scan of its session." for mask in labels]
        elif len({image.words for image in owners[labels[0]]}) < len(paths):
            findings.problems.append(
                f"{findings.show(*labels)}: could belong to any of {findings.show(*paths)}. List it in a CSV file."
            )
        elif len({names[mask] if by_structure else "" for mask in labels}) < len(labels):
            findings.problems.append(
                f"{findings.show(*paths)}: has several masks, {findings.show(*labels)}. Keep one for each structure."
            )
        else:
            claim.pairs.append(Pair(paths, tuple(Annotation(m, names[m]) if by_structure else m for m in labels)))
    findings.left_out(sorted(claim.unused.difference(*cases)), "no mask in derivatives belongs to it")
    return claim


def without_data_type(path: Path) -> Path:
    """One session's scans lie in several folders, such as anat and dwi."""
    return (
        path.parent.with_name(path.name) if path.name.startswith("sub-") and path.parent.name in _DATA_TYPES else path
    )


def _file(path: Path, root: Path) -> _File:
    parts = stem_of(path).split("_")
    pairs = {part: re.fullmatch(r"([a-z]+)-(.+)", part) for part in parts}
    # seg-manual and lesion-manual are words from before BIDS had entities for them.
    entities = {pair[1]: pair[2] for pair in pairs.values() if pair and pair[2] != "manual"}
    words = tuple(part for part, pair in pairs.items() if not pair or pair[2] == "manual")
    folders = path.parent.relative_to(root).parts if path != root else ()
    below = folders[folders.index("derivatives") + 1 :] if "derivatives" in folders else None
    pipeline = None if below is None else below[0] if below and not below[0].startswith("sub-") else ""
    return _File(path, {"sub": ""} | entities, words, pipeline)


def _is_3d(file: _File) -> bool:
    has_gradients = file.path.with_name(f"{stem_of(file.path)}.bval").exists()
    return file.path.parent.name not in _NOT_ANATOMY and not has_gradients


def _images_of(mask: _File, images: Sequence[_File]) -> list[_File]:
    def space(file: _File) -> str:
        name = file.entities.get("space", "")
        return "" if name in ("orig", "individual", "native") or any(name in one.words for one in images) else name

    stated = [key for key in _OF_THE_SCAN if key in mask.entities]
    found = [
        i for i in images if space(i) == space(mask) and all(i.entities.get(k) == mask.entities[k] for k in stated)
    ]
    found = [image for image in found if image.pipeline is None] or found
    named = {*mask.words, mask.entities.get("space"), mask.entities.get("mod")}
    if own := [image for image in found if image.words and named.issuperset(image.words)]:
        return [i for i in own if all(key in stated for key in i.entities if key in _OF_THE_SCAN)] or own
    is_of_missing_scan = any(re.fullmatch(MODALITY, word, re.IGNORECASE) for word in mask.words)
    return [] if is_of_missing_scan else sorted(found, key=lambda image: folded("_".join(image.words)))


def _structure(mask: _File, images: Sequence[_File]) -> str:
    words = " ".join(word for word in mask.words if not any(word in image.words for image in images))
    rest = "_".join(re.findall(r"[^\W_]+", _FILLER.sub("", words)))
    return mask.entities.get("label") or rest or mask.entities.get("desc", "")
