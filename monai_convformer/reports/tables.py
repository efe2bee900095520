"""Tables for spreadsheets, Markdown and LaTeX. In each, a name stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_FORMULA = re.compile(r"'*[=+\-@\t\r]")  # a spreadsheet would run a name such as =SUM(A1)
_MARKDOWN = re.compile(r"[\\`*_\[\]|~$&]|<(?! )")
_LATEX = str.maketrans(
    {mark: rf"\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # after a line break, these would be its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "\N{MINUS SIGN}": "$-$", "³": "$^3$", "²": "$^2$"}
)


class Table(NamedTuple):
    """Cells of plain text. The first `names` columns name a row, and the others hold figures."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1

    def markdown(self) -> str:
        def text(cell: str) -> str:
            return _MARKDOWN.sub(r"\\\g<0>", " ".join(cell.split()))

        rule = ["---" if column < self.names else "---:" for column in range(len(self.header))]
        lines = [map(text, self.header), rule, *(map(text, row) for row in self.rows)]
        return "\n".join([text(self.caption), "", *map(markdown_row, lines), ""])

    def latex(self) -> str:
        """It needs the booktabs package."""

        def text(cell: str) -> str:
            return " ".join(cell.split()).translate(_LATEX)

        header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (self.header, *self.rows))
        columns = ("l" * self.names).ljust(len(self.header), "r")
        opening = [r"\begin{table}", r"\centering\small", rf"\caption{{{text(self.caption)}}}"]
        body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([*opening, *body, r"\end{tabular}", r"\end{table}", ""])


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def number(value: float | None, sign: str = "") -> str:
    """With a `sign` of +, as a difference."""
    if value is None:
        return "\N{EN DASH}"
    return f"{value:{sign}.{3 if abs(value) < 10 else 1}f}".replace("-", "\N{MINUS SIGN}")


def p_text(p: float | None) -> str:
    return "< 0.001" if p is not None and p < 0.001 else number(p)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    path.write_text(as_csv(columns, rows), encoding="utf-8", errors="backslashreplace", newline="")


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    table = csv.writer(text := io.StringIO())
    table.writerow(columns)
    table.writerows([_inert(row[column]) for column in columns] for row in rows)
    return text.getvalue()


def read_csv(path: Path) -> list[dict[str, str]]:
    """The cells as `write_csv` was given them, as text."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        header, *rows = ([_as_given(cell) for cell in row] for row in csv.reader(file) if row)
    return [dict(zip(header, row, strict=True)) for row in rows]


def _inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _as_given(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
