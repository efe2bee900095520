"""Markdown tables, printed row by row."""

from collections.abc import Sequence

from monai_convformer.reports.tables import markdown_row


def print_row(cells: Sequence[str]) -> None:
    print(markdown_row(cells), flush=True)


def print_header(cells: Sequence[str]) -> None:
    print_row(cells)
    print_row(["---"] * len(cells))
