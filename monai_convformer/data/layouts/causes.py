"""Reporting one cause once, however many files have it."""

import re
from collections.abc import Sequence

from monai_convformer.data.layouts.pairing import grouped

_SHOWN_IN_FULL, _NAMED = 3, 20
_PARTICULAR = re.compile(r"\S*(?:[\d/\\]|\w\.\w)\S*")  # a word that is a number or a path


def each_cause_once(problems: Sequence[str]) -> list[str]:
    """Problems that read `FILE: cause` and differ only in their files and numbers, as the first and a count."""

    def cause(problem: str) -> tuple[str, ...]:
        return tuple(_PARTICULAR.sub("", problem.partition(": ")[2] or problem).split())

    lines = []
    for first, *others in grouped(dict.fromkeys(problems), cause).values():
        if len(others) < _SHOWN_IN_FULL:
            lines += [first, *others]
        else:
            named = "; ".join(filter(None, map(_subject, others[:_NAMED])))
            such_as = f"{', such as' if len(others) > _NAMED else ':'} {named}" if named else ""
            lines.append(f"{first} The same holds for {len(others)} more{such_as}.")
    return lines


def _subject(problem: str) -> str:
    word = _PARTICULAR.search(problem)
    return problem.partition(": ")[0] if ": " in problem else word[0].strip("().,") if word else ""
