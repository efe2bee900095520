"""The cases of a folder: those that an annotation tool's files declare, and those whose names pair."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from monai_convformer.data.layouts.branches import match_branches
from monai_convformer.data.layouts.description import DESCRIPTION
from monai_convformer.data.layouts.entries import Entry, Match, describe, side_of
from monai_convformer.data.layouts.field_of_view import fields_of_view
from monai_convformer.data.layouts.guess import Guess, best_guess
from monai_convformer.data.layouts.lists import Row, listed_cases
from monai_convformer.data.layouts.pairing import check_unpaired, grouped, match_masks, pair
from monai_convformer.data.layouts.predicted import own_outputs
from monai_convformer.data.layouts.records import Case, Findings, Side
from monai_convformer.data.layouts.tools import DRAWINGS, EXPORTS, coco
from monai_convformer.data.layouts.tools.claims import Claim, Pair
from monai_convformer.data.layouts.tools.known import without_alternatives, without_mmwhs_extras
from monai_convformer.data.layouts.unread import passed_over
from monai_convformer.data.layouts.walk import Tree, list_tree
from monai_convformer.data.layouts.words import MASK, whole
from monai_convformer.utils.errors import UserError

LOOKED_FOR = (
    "Looked for images/ beside labels/ or masks/, for names such as NAME.png with NAME_mask.png (or _seg, _gt, "
    "_label), for a folder per patient, for the Decathlon, nnU-Net and BIDS layouts, and for DICOM, LabelMe, CVAT and "
    "COCO annotations. For any other, give a CSV file with the columns image and label."
)

Matches = dict[Entry, Match | None]


def folder_cases(tree: Tree, rows: Sequence[Row], findings: Findings) -> tuple[list[Case], Guess]:
    """The cases and, if some are in doubt, a guess at all. `rows` are those of the folder's dataset.json."""
    tree = replace(tree, scans=[*_without_predictions(tree.scans, findings)])
    entries = without_mmwhs_extras(describe(tree.scans, findings.root), findings)
    findings.problems += [f"{findings.show(e.path)}: a link to a missing file." for e in entries if not e.path.exists()]
    if any(row.labels for row in rows):
        return _described_cases(entries, rows, findings), ()

    entries = _with_named_splits(without_alternatives(entries, findings), findings)
    known, earlier = {entry.path: entry for entry in entries}, len(findings.problems)
    claim = Claim.of(reader(tree, findings) for reader in EXPORTS)
    entries, matches = _matched(_without(entries, claim.files), findings)
    masked = {image.path for match in matches.values() if match for image in match.images}
    drawings = _drawings(replace(tree, scans=[entry.path for entry in entries if not entry.is_mask]), masked, findings)
    twice = [mask.path for mask, match in matches.items() if match and match.images[0].path in drawings.files]
    findings.left_out(twice, "the image's annotation is used")
    entries = _without(entries, {*drawings.files, *twice})
    matches = {mask: matches[mask] for mask in entries if mask in matches}

    cases = [_case(one, known) for one in (*claim.pairs, *drawings.pairs)]
    if not cases and len(findings.problems) == earlier and len(matches) in (0, len(entries)):
        return [], _without_pairs(tree, entries, findings)
    cases += pair(matches, findings)
    lone, so_far = _lone(entries, matches), len(findings.problems)
    check_unpaired(lone, _splits(matches) | {case.split for case in cases}, findings)
    if len(findings.problems) > so_far or None in matches.values():
        findings.problems[so_far:so_far] = passed_over(tree, lone, findings)
    is_doubtful = len(findings.problems) > earlier and not claim.pairs and not drawings.pairs
    return cases, best_guess(entries, matches) if is_doubtful else ()


def images_of(tree: Tree) -> list[Path]:
    """The scans without those that are masks of the others, or a tool's further products."""
    findings = Findings(tree.root)  # nothing that is wrong with the labels stands in a prediction's way
    claim = Claim.of(reader(tree, findings) for reader in EXPORTS)
    labels = claim.products - {image for pair in claim.pairs for image in pair.images}
    entries = _without(without_alternatives(describe(tree.scans, tree.root), findings), claim.files)
    entries, matches = _matched(entries, findings)
    images = {entry.path for entry in entries if not matches.get(entry)} | (claim.files - labels)
    return [scan for scan in tree.scans if scan in images]


def coco_cases(path: Path, findings: Findings) -> list[Case]:
    """The cases of one COCO file, whatever else lies around it."""
    entries = describe(list_tree(findings.root).scans, findings.root)
    claim = coco.annotated(Tree(findings.root, [e.path for e in entries if not e.is_mask], [], [path]), findings)
    known = {entry.path: entry for entry in entries}
    return [_case(one, known) for one in claim.pairs]


def _described_cases(entries: Sequence[Entry], rows: Sequence[Row], findings: Findings) -> list[Case]:
    """The list decides the splits that it labels. The Decathlon's never mentions labelsTs."""
    sides = {row.split for row in rows if row.labels}
    rows = [row for row in rows if row.split in sides]
    rest = _without(entries, {path for row in rows for path in (*row.images, *row.labels)})
    decided = sides | {None, "train"}
    findings.left_out([entry.path for entry in rest if entry.split in decided], f"not listed in {DESCRIPTION}")
    rest = [entry for entry in rest if entry.split not in decided]
    cases, matches = listed_cases(rows, findings), match_masks(rest)
    cases += pair(matches, findings)
    check_unpaired(_lone(rest, matches), _splits(matches), findings)
    return cases


def _lone(entries: Sequence[Entry], matches: Matches) -> list[Entry]:
    paired = {image for match in matches.values() if match for image in match.images}
    return [entry for entry in entries if not entry.is_mask and entry not in paired]


def _splits(matches: Matches) -> set[Side | None]:
    return {entry.split for mask, match in matches.items() for entry in (mask, *(match.images if match else ()))}


def _matched(entries: list[Entry], findings: Findings) -> tuple[list[Entry], Matches]:
    """The entries in the roles that turn out to be theirs, and the images of each mask."""
    matched, matches = match_branches(entries, match_masks(entries), findings.root)
    if fields := fields_of_view(matches):
        findings.left_out(fields, "a mask of the field of view is no label")
        return _matched(_without(entries, set(fields)), findings)
    return matched, matches


def _drawings(tree: Tree, masked: Collection[Path], findings: Findings) -> Claim:
    """Masks that were exported from the drawings are used instead of them, unless some drawings have none."""
    if masked and len(masked) == len(tree.scans):
        return Claim()
    own = Findings(findings.root)
    claim = Claim.of(reader(tree, own) for reader in DRAWINGS)
    if masked and all(pair.images[0] in masked for pair in claim.pairs):
        return Claim()
    findings.problems += own.problems
    findings.notes += own.notes
    return claim


def _case(pair: Pair, known: dict[Path, Entry]) -> Case:
    image = known[pair.images[0]]
    name = pair.name or image.case_name(len(pair.images) > 1)
    return Case(name, pair.images, pair.labels, pair.split or image.split, pair.group)


def _without(entries: Sequence[Entry], paths: Collection[Path]) -> list[Entry]:
    return [entry for entry in entries if entry.path not in paths]


def _without_pairs(tree: Tree, entries: Sequence[Entry], findings: Findings) -> Guess:
    """Say what a folder holds in which nothing pairs. Without even a guess, it is no dataset."""
    if unread := passed_over(tree, entries, findings):
        raise UserError(" ".join([f"Found no case in {findings.root}.", *unread, *findings.notes]))
    folders = grouped(entries, lambda entry: entry.path.parent)
    seen = [f"{len(files)} such as {findings.show(files[0].path)}" for files in [*folders.values()][:3]]
    seen += [f"{len(folders) - 3} more folders"] * (len(folders) > 3)
    if guess := best_guess(entries, {}):
        findings.problems.append(f"{findings.root}: the names do not tell images from masks. Saw {', '.join(seen)}.")
        return guess
    is_masks = entries and all(entry.is_mask or whole(MASK).fullmatch(entry.path.parent.name) for entry in entries)
    found = "only masks" if is_masks else "images but no masks" if entries or findings.notes else "no images"
    saw = f": {', '.join(seen)}" * bool(seen)
    raise UserError(f"Found {found} in {findings.root}{saw}. {' '.join(findings.notes) or LOOKED_FOR}")


def _without_predictions(scans: Sequence[Path], findings: Findings) -> Sequence[Path]:
    """An image whose only mask is a prediction goes with it, so that the corrected cases can be trained on."""
    own = own_outputs(scans, findings)
    if not own:
        return scans
    matches = match_masks(describe(scans, findings.root))
    pairs = [(image.path, mask.path) for mask, match in matches.items() if match for image in match.images]
    waiting = {image for image, _ in pairs} - {image for image, mask in pairs if mask not in own} - own
    findings.left_out(sorted(waiting), "the only mask is an uncorrected prediction")
    return [scan for scan in scans if scan not in own and scan not in waiting]


def _with_named_splits(entries: list[Entry], findings: Findings) -> list[Entry]:
    """train_001.png beside test_001.png. One such word alone may just be what the files are called."""
    named = [replace(entry, split=side_of(entry.stem)) for entry in entries]
    sides = sorted({entry.split for entry in named if entry.split})
    if len(sides) < 2 or any(entry.split for entry in entries):
        return entries
    findings.notes.append(f"The splits ({', '.join(sides)}) are taken from the files' names.")
    return named
