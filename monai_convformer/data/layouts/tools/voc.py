"""Pascal VOC's layout, in which CVAT and LabelMe export masks: JPEGImages beside SegmentationClass."""

import re
from pathlib import Path

from monai_convformer.data.files.annotations.drawn import IGNORE
from monai_convformer.data.files.sources import Annotation
from monai_convformer.data.files.values import COLOUR
from monai_convformer.data.layouts.description import read_text
from monai_convformer.data.layouts.entries import describe, side_of
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.records import Findings, Side
from monai_convformer.data.layouts.tools.claims import Claim, Pair
from monai_convformer.data.layouts.walk import Tree, stem_of
from monai_convformer.data.layouts.words import folded
from monai_convformer.utils.errors import UserError

_CLASSES = ("SegmentationClass", "SegmentationClassPNG")
_PRODUCT = re.compile(r"Segmentation(Class|Object)\w*|AnnotationsVisualization")
_LABEL = re.compile(r"([^:]+?)\s*:\s*(?:(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3}))?\s*(?::[^:]*){0,2}")
_VOID = {255: IGNORE, COLOUR + 0xE0E0C0: IGNORE}


def exported(tree: Tree, findings: Findings) -> Claim:
    homes = {folder.parent for folder in {f for scan in tree.scans for f in scan.parents} if folder.name in _CLASSES}
    return Claim.of(_export(home, tree, findings) for home in sorted(homes) if home.is_relative_to(tree.root))


def _export(home: Path, tree: Tree, findings: Findings) -> Claim:
    parts = {scan: scan.relative_to(home).parts for scan in tree.scans if scan.parent.is_relative_to(home)}
    keys = {scan: folded("/".join((*own[1:-1], stem_of(scan)))) for scan, own in parts.items()}
    claim = Claim(products={scan for scan, own in parts.items() if _PRODUCT.fullmatch(own[0])})
    pictures = [scan for scan in parts if parts[scan][0] == "JPEGImages"]
    images = grouped(pictures or [scan for scan in parts if scan not in claim.products], keys.__getitem__)
    masks = {keys[scan]: scan for scan in parts if parts[scan][0] in _CLASSES}
    entries = {entry.path: entry for entry in describe([*parts], tree.root)}
    names, sides = _legend(home), _sides(home)
    for key, mask in masks.items():
        if len(found := images.get(key, [])) == 1:
            name = entries[found[0]].case_name(without_channel=False).replace("JPEGImages/", "")
            label = Annotation(mask, names=names) if names else mask
            claim.pairs.append(Pair((found[0],), (label,), sides.get(key), name))
        else:
            cause = f"could belong to any of {findings.show(*found)}" if found else "a mask without its picture"
            findings.problems.append(f"{findings.show(mask)}: {cause}. Keep one of the same name in JPEGImages.")
    if sides:
        claim.unused.update(found[0] for key, found in images.items() if key not in masks and key not in sides)
        findings.left_out(sorted(claim.unused), "not listed in ImageSets/Segmentation")
    return claim


def _legend(home: Path) -> tuple[tuple[int, str], ...]:
    """A mask holds the number of a class's line or, in CVAT's export, its colour."""
    path = next(filter(Path.is_file, (home / "labelmap.txt", home / "class_names.txt")), None)
    if path is None:
        return ()
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if path.name == "class_names.txt":
        return tuple((_VOID | dict(enumerate(line for _, line in lines))).items())
    by_line, by_colour = dict[int, str](), dict[int, str]()
    for number, line in lines:
        label = _LABEL.fullmatch(line)
        colour = [int(part) for part in label.groups()[1:] if part] if label else []
        if not label or max(colour, default=0) > 255:
            raise UserError(f"{path}, line {number}: should be a name and a colour, such as 'polyp:250,50,83::'.")
        by_line[len(by_line)] = label[1]
        if colour:
            value = colour[0] if len(set(colour)) == 1 else COLOUR + int.from_bytes(colour)
            if by_colour.setdefault(value, label[1]) != label[1]:
                raise UserError(f"{path}: {by_colour[value]} and {label[1]} have one colour. Export them with two.")
    return tuple((by_line | {v: n for v, n in _VOID.items() if v > 255 or not by_colour} | by_colour).items())


def _sides(home: Path) -> dict[str, Side | None]:
    """The listed pictures. One that is in a split's list and in `trainval` or `default` has that split."""
    sides: dict[str, Side | None] = {}
    for path in sorted((home / "ImageSets/Segmentation").glob("[!.]*.txt")):
        for key in filter(None, (folded(line.strip().strip('"')) for line in read_text(path).splitlines())):
            if len(both := {sides.get(key), side_of(path.stem)} - {None}) > 1:
                raise UserError(f"{path}: lists {key}, which is also in another split. Keep it in one.")
            sides[key] = both.pop() if both else None
    return sides
