"""LabelMe: a JSON file for each picture, and the folder that its export makes of one."""

import re
from pathlib import Path, PureWindowsPath

from monai_convformer.data.files.annotations.labelme import read_labelme
from monai_convformer.data.files.guards import reading
from monai_convformer.data.files.sources import Annotation
from monai_convformer.data.layouts.description import listed_path, read_text
from monai_convformer.data.layouts.entries import describe
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.layouts.tools.claims import Claim, Pair, beginning, closest
from monai_convformer.data.layouts.walk import Tree, stem_of
from monai_convformer.data.layouts.words import folded
from monai_convformer.utils.errors import UserError

_ENDING = re.compile(r"(?<=.)[_.]json$")


def annotated(tree: Tree, findings: Findings) -> Claim:
    """A file's picture is its namesake beside it, or else the one that it names, or else the closest namesake."""
    by_stem, scans, claim = grouped(tree.scans, lambda scan: folded(stem_of(scan))), set(tree.scans), Claim()
    for path in tree.others:
        namesakes = by_stem.get(folded(path.stem), [])
        if not _is_labelme(path) or (not namesakes and _is_exported(path)):
            continue
        images = [image for image in namesakes if image.parent == path.parent]
        if len(images) != 1:
            try:
                with reading(path):
                    stated = read_labelme(path).imagePath or ""
            except UserError as error:
                findings.problems.append(str(error))
                continue
            namesakes = namesakes or by_stem.get(folded(PureWindowsPath(stated).stem), [])
            images = [*{listed_path(stated, path.parent)} & scans] or closest(path, namesakes)
        if len(images) == 1:
            claim.pairs.append(Pair((images[0],), (path,)))
        else:
            cause = f"could belong to any of {findings.show(*images)}" if images else "its picture is missing"
            findings.problems.append(f"{findings.show(path)}: {cause}. Put it beside its picture, under the same name.")
    return claim


def exported(tree: Tree, findings: Findings) -> Claim:
    """Each folder numbers only the classes that its picture has, in the order of its label_names.txt."""
    by_folder, claim = grouped(tree.scans, lambda scan: scan.parent), Claim()
    originals = {scan.with_name(stem_of(scan)) for scan in tree.scans}
    names = {entry.path: entry for entry in describe(tree.scans, tree.root)}
    for legend in (path for path in tree.others if path.name == "label_names.txt"):
        image, mask = legend.with_name("img.png"), legend.with_name("label.png")
        if not {image, mask} <= {*by_folder.get(legend.parent, ())}:
            continue
        claim.products.update({*by_folder[legend.parent]} - {image})
        original = legend.parent.parent / _ENDING.sub("", legend.parent.name)
        if original in originals and _is_labelme(original.with_name(f"{original.name}.json")):
            claim.products.add(image)  # a copy of the picture, whose own file is read
            continue
        classes = tuple(enumerate(line.strip() for line in read_text(legend).splitlines() if line.strip()))
        name = "/".join((*names[image].folders[:-1], original.name))
        claim.pairs.append(Pair((image,), (Annotation(mask, names=classes or ((0, "background"),)),), name=name))
    return claim


def _is_labelme(path: Path) -> bool:
    return path.suffix.lower() == ".json" and bool(re.search(rb'"(shapes|imagePath|imageData)"\s*:', beginning(path)))


def _is_exported(path: Path) -> bool:
    return any((path.with_name(path.stem + ending) / "label_names.txt").is_file() for ending in ("", "_json"))
