"""Names and checks that concern a dataset's cases together, however they were found."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from monai_convformer.data.files import is_dicom_file
from monai_convformer.data.files.sources import Source
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.records import Case, Findings

_FIRST_CHANNEL = re.compile(r"_0000\.(nii|nrrd|mha)")


def uniquely_named(cases: Sequence[Case]) -> list[Case]:
    """Sorted by name. Namesakes are told apart by their split, or else by the paths that differ."""
    named = []
    for name, namesakes in grouped(cases, lambda case: case.name).items():
        names = _apart(namesakes) if len(namesakes) > 1 else [name]
        named += [replace(case, name=new) for case, new in zip(namesakes, names, strict=True)]
    return sorted(named, key=lambda case: case.name)


def check_cases(cases: Sequence[Case], modalities: Sequence[str], findings: Findings) -> None:
    findings.problems += _shared(cases, findings)
    findings.problems += _odd_channel_counts(cases, modalities, findings)
    if several := [case for case in cases if sum(map(_is_plain_mask, case.labels)) > 1]:
        example = findings.show(*several[0].labels)
        findings.notes.append(f"Numbered masks are joined into one label in {len(several)} of the cases: {example}.")


def _is_plain_mask(label: Source) -> bool:
    return isinstance(label, Path) and not is_dicom_file(label)


def _apart(namesakes: Sequence[Case]) -> list[str]:
    names = [f"{case.split or 'train'}/{case.name}" for case in namesakes]
    if len(set(names)) == len(names):
        return names
    top = os.path.commonpath([case.images[0].parent for case in namesakes])
    return [case.images[0].relative_to(top).as_posix() for case in namesakes]


def _shared(cases: Sequence[Case], findings: Findings) -> Iterator[str]:
    for namesakes in grouped(cases, lambda case: case.name).values():
        if len(namesakes) > 1:
            yield f"{findings.show(*(case.images[0] for case in namesakes))}: have the same case name. Rename one."
    uses = [(path, case) for case in cases for path in (*case.images, *case.labels)]
    for path, users in grouped(uses, lambda use: use[0]).items():
        if len(users) > 1:
            others = dict.fromkeys(file for _, case in users for file in (*case.images, *case.labels) if file != path)
            yield f"{findings.show(path)}: is used more than once, with {findings.show(*others)}. Keep one pairing."


def _odd_channel_counts(cases: Sequence[Case], modalities: Sequence[str], findings: Findings) -> Iterator[str]:
    counts = Counter(len(case.images) for case in cases)
    # One file may hold all the channels, unless it is a volume that is numbered as the first of them.
    if set(counts) <= {1} and not any(_FIRST_CHANNEL.search(case.images[0].name) for case in cases):
        return
    expected = len(modalities) or counts.most_common(1)[0][0]
    for case in cases:
        if len(case.images) != expected:
            yield f"{findings.show(*case.images)}: {len(case.images)} channel file(s) where {expected} are expected."
