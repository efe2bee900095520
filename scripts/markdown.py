"""Markdown tables, printed row by row."""

from collections.abc import Sequence


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print_row(cells)
    print_row(["---"] * len(cells))
