"""COCO: JSON files that each name and annotate many pictures."""

import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from monai_convformer.data.files.annotations.coco import read_coco
from monai_convformer.data.files.guards import reading
from monai_convformer.data.files.sources import Annotation
from monai_convformer.data.layouts.entries import side_of
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.layouts.tools.claims import Claim, Pair, beginning, closest
from monai_convformer.data.layouts.walk import Tree
from monai_convformer.data.layouts.words import MASK, folded, whole
from monai_convformer.utils.errors import UserError


def is_coco(path: Path) -> bool:
    """By its first keys, as the whole of it may be large."""
    text = beginning(path, 2**20) if path.suffix.lower() == ".json" else b""
    keys = set(re.findall(rb'"(images|annotations|categories|file_name|category_id)"\s*:', text))
    return {b"images", b"file_name"} <= keys or {b"annotations", b"category_id"} <= keys


def home_of(path: Path) -> Path:
    """The folder that holds a file's pictures, at any depth."""
    return path.parent.parent if whole(MASK).fullmatch(path.parent.name) else path.parent


def annotated(tree: Tree, findings: Findings) -> Claim:
    by_name = grouped(tree.scans, lambda scan: folded(scan.name))
    claim = Claim()
    for path in filter(is_coco, tree.others):
        try:
            with reading(path):
                names = read_coco(path).pictures
        except UserError as error:
            findings.problems.append(str(error))
            continue
        side = side_of(path.stem)
        for name in names:
            images = _best(by_name.get(folded(PureWindowsPath(name).name), []), name)
            in_split = [i for i in images if side and side in map(side_of, i.relative_to(tree.root).parts[:-1])]
            if len(images := closest(path, in_split or images)) == 1:
                claim.pairs.append(Pair((images[0],), (Annotation(path, item=name),), side))
            else:
                cause = f"could be any of {findings.show(*images)}" if images else "is missing"
                findings.problems.append(f"{name} in {findings.show(path)}: {cause}. Each listed picture needs a file.")
    for image, pairs in grouped(claim.pairs, lambda pair: pair.images[0]).items():
        if len(pairs) > 1:
            files = findings.show(*(pair.labels[0] for pair in pairs))
            findings.problems.append(f"{findings.show(image)}: is annotated in {files}. Give one as the dataset.")
    return Claim([*{pair.images: pair for pair in claim.pairs}.values()])


def entry_for(path: Path, image: Path) -> Annotation:
    """The annotation of an image that a list gives together with the file."""
    with reading(path):
        names = read_coco(path).by_name.get(image.name.casefold(), [])
    depths = {name: _shared_ending(image, name) for name in names}
    if len(best := [name for name in names if depths[name] == max(depths.values())]) != 1:
        raise UserError(f"{path}: lists {len(best)} pictures named {image.name}, where one is needed.")
    return Annotation(path, item=best[0])


def _best(images: Iterable[Path], name: str) -> list[Path]:
    depths = {image: _shared_ending(image, name) for image in images}
    most = max(depths.values(), default=0)
    return [image for image, depth in depths.items() if depth == most]


def _shared_ending(image: Path, name: str) -> int:
    pairs = zip(image.parts[::-1], PureWindowsPath(name).parts[::-1], strict=False)
    return [*(folded(ours) == folded(theirs) for ours, theirs in pairs), False].index(False)
