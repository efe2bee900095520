"""Charts as SVG text, to stand in a page or in a file of their own."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

MOST_POINTS = 250  # of a curve; more are averaged
ACCENT, GREY = "#3b74e0", "#7b8494"  # both read on white and on black


class Strip(NamedTuple):
    """One row of `strips`."""

    name: str
    colour: str
    scores: dict[str, float]  # by case
    mean: float | None
    interval: Sequence[float] | None


def curve(title: str, points: Sequence[tuple[float, float]], marked: float | None = None) -> str:
    """A line through (step, value) points, with a ring at the step `marked`. What is not finite is left out."""
    width, height, left, right, top, bottom = 360, 230, 52, 342, 12, 192
    finite = np.array([point for point in points if math.isfinite(point[1])]).reshape(-1, 2)
    if not len(finite):
        return _svg(title, width, height, [_text(width / 2, height / 2, "no values", "middle")])
    line = np.array([part.mean(axis=0) for part in np.array_split(finite, min(len(finite), MOST_POINTS))])
    last, levels = max(finite[:, 0].max(), 1), ticks(line[:, 1].min(), line[:, 1].max())

    def place(step: float, value: float) -> tuple[float, float]:
        return left + step / last * (right - left), float(np.interp(value, [levels[0], levels[-1]], [bottom, top]))

    parts = [_text((left + right) / 2, height - 4, "step", "middle")]
    for level in levels:
        y = place(0, level)[1]
        parts += [_rule(left, y, right, y), _text(left - 7, y + 4, f"{level:.4g}", "end")]
    steps = [step for step in ticks(0, last) if step <= last and step == int(step)]
    parts += [_text(place(step, 0)[0], bottom + 17, f"{step:,.0f}", "middle") for step in steps]
    path = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in line)
    parts.append(f'<polyline points="{path}" fill="none" stroke="{ACCENT}" stroke-width="2" stroke-linejoin="round"/>')
    for step, value in line if len(line) <= 25 else ():
        parts.append(_dot(*place(step, value), 3, f'fill="{ACCENT}"', f"step {step:,.0f}: {value:.4g}"))
    for step, value in finite[finite[:, 0] == marked]:
        parts.append(_dot(*place(step, value), 7, f'fill="none" stroke="{ACCENT}"', f"kept: {value:.4g}"))
    return _svg(title, width, height, parts)


def strips(title: str, rows: Sequence[Strip], differences: bool = False) -> str:
    """Each case's score as a dot in its class's row, under the mean and its interval.

    Scores run up to 1. `differences` lie about a line at 0, and the title names their axis.
    """
    width, right = 1040, 1024
    pitch = 72 if len(rows) <= 3 else 44
    labels = [row.name if len(row.name) <= 28 else f"{row.name[:27]}…" for row in rows]
    left, bottom = 24 + 7.5 * max(map(len, labels), default=0), pitch * len(rows)
    drawn = (score for row in rows for score in (*row.scores.values(), *(row.interval or ()), row.mean))
    values = [score for score in drawn if score is not None] or [0]
    reach = max(map(abs, values)) / 10 or 0.1
    levels = ticks(min(*values, -reach), max(*values, reach), 8) if differences else ticks(min(*values, 0.9), 1, 8)

    def x(score: float) -> float:
        return float(np.interp(score, [levels[0], levels[-1]], [left, right]))

    parts = []
    if differences:
        parts += [_line(x(0), 0, x(0), bottom), _text((left + right) / 2, bottom + 38, title, "middle")]
    for level in levels:
        parts += [_rule(x(level), 0, x(level), bottom), _text(x(level), bottom + 17, f"{level:.4g}", "middle")]
    for index, (label, row) in enumerate(zip(labels, rows, strict=True)):
        y = pitch * (index + 0.5)
        parts.append(_text(left - 14, y + 4, label, "end"))
        style = f'fill="{row.colour}" opacity="{0.75 if len(row.scores) < 100 else 0.45}"'
        for number, (case, score) in enumerate(row.scores.items()):
            spread = ((0.5 + number * 0.618034) % 1 - 0.5) * 0.6 * pitch
            parts.append(_dot(x(score), y + spread, 4, style, f"{case}: {score:.3f}"))
        if row.mean is not None:
            low, high = map(x, row.interval or (row.mean, row.mean))
            marks = f"M{low:.1f} {y}H{high:.1f}M{x(row.mean):.1f} {y - 11}v22"
            parts.append(f'<path d="{marks}" stroke="currentColor" stroke-width="2.5" pointer-events="none"/>')
    return _svg(title, width, bottom + (46 if differences else 24), parts)


def bland_altman(
    title: str, pairs: Mapping[str, tuple[float, float]], bias: float, limits: Sequence[float], unit: str, colour: str
) -> str:
    """Of each case's (predicted, reference), the difference against the mean, with lines at `bias` and `limits`."""
    width, height, left, right, top, bottom = 360, 240, 62, 338, 12, 200
    points = {case: ((ours + theirs) / 2, ours - theirs) for case, (ours, theirs) in pairs.items()}
    sizes, gaps = zip(*points.values(), strict=True)
    reach = max(sizes) / 100
    across, levels = ticks(min(sizes), max(sizes), 4), ticks(min(*gaps, *limits, -reach), max(*gaps, *limits, reach))

    def x(size: float) -> float:
        return float(np.interp(size, [across[0], across[-1]], [left, right]))

    def y(gap: float) -> float:
        return float(np.interp(gap, [levels[0], levels[-1]], [bottom, top]))

    parts = [_text((left + right) / 2, height - 4, f"mean of both ({unit})", "middle")]
    parts += [_text(x(size), bottom + 17, f"{size:,.7g}", "middle") for size in across]
    for level in levels:
        parts += [_rule(left, y(level), right, y(level)), _text(left - 7, y(level) + 4, f"{level:,.7g}", "end")]
    parts += [_line(left, y(level), right, y(level), dashed=level != bias) for level in (bias, *limits)]
    for case, (size, gap) in points.items():
        parts.append(_dot(x(size), y(gap), 3.5, f'fill="{colour}" opacity="0.7"', f"{case}: {gap:+.4g} {unit}"))
    return _svg(title, width, height, parts)


def ticks(low: float, high: float, count: int = 5) -> list[float]:
    """About `count` round numbers, evenly spaced, that enclose the range."""
    rough = max(high - low, 1e-3 * abs(high), 1e-12) / count
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    first = math.floor(low / step + 1e-9)
    return [index * step for index in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]


def _svg(title: str, width: int, height: int, parts: Sequence[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{escape(title)}" font-family="system-ui, sans-serif" font-size="12">{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{GREY}">{escape(text)}</text>'


def _rule(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{GREY}" opacity="0.22"/>'


def _line(x1: float, y1: float, x2: float, y2: float, dashed: bool = False) -> str:
    dashes = ' stroke-dasharray="5 4"' * dashed
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{GREY}" stroke-width="1.5"{dashes}/>'


def _dot(x: float, y: float, radius: float, style: str, tip: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" {style}><title>{escape(tip)}</title></circle>'
