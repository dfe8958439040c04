"""Draws the benchmarks' results as SVG, with nothing to install."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

WIDTH, HEIGHT = 720, 340
LEFT, RIGHT, TOP, BOTTOM = 70, 510, 45, 300
CHARACTER_WIDTH = 8
MOST_LABELS = 8  # on the axis of sizes
# The Okabe-Ito palette, which readers with any kind of colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

Series = Mapping[str, Sequence[float]]


def format_size(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def ticks_around(low: float, high: float) -> list[float]:
    """Round values for a logarithmic axis, the first and last of which enclose the range."""
    multiples = (1,) if high > 100 * low else (1, 2, 5) if high > 5 * low else (1, 1.5, 2, 3, 5, 7)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    values = [multiple * 10.0**power for power in powers for multiple in multiples]
    first = max(value for value in values if value <= low)
    last = min(value for value in values if value >= high and value > first)
    return [value for value in values if first <= value <= last]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def chart(path: Path, title: str, unit: str, sizes: Sequence[int], series: Series) -> None:
    """A line for each series over the sizes, on a logarithmic axis that always includes 1."""
    values = [1.0, *(value for line in series.values() for value in line)]
    ticks = ticks_around(min(values), max(values))
    xs = [LEFT + (RIGHT - LEFT) * (index + 0.5) / len(sizes) for index in range(len(sizes))]

    def y_of(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * math.log(value / ticks[0], ticks[-1] / ticks[0])

    width = max(WIDTH, RIGHT + 30 + CHARACTER_WIDTH * max(map(len, series)))
    turned = f'text-anchor="middle" transform="rotate(-90 18 {(TOP + BOTTOM) // 2})"'
    parts = [
        f'<rect width="{width}" height="{HEIGHT}" fill="white"/>',
        text(LEFT, 25, title, 'font-weight="bold"'),
        text(18, (TOP + BOTTOM) // 2, unit, turned),
    ]
    for tick in ticks:
        shade = "#555" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{LEFT} {y_of(tick):.0f}H{RIGHT}" stroke="{shade}"/>')
        parts.append(text(LEFT - 6, y_of(tick) + 4, f"{tick:g}", 'text-anchor="end"'))
    stride = math.ceil(len(sizes) / MOST_LABELS)
    for x, size in zip(xs[::stride], sizes[::stride], strict=True):
        parts.append(text(x, BOTTOM + 20, format_size(size), 'text-anchor="middle"'))
    for index, (name, line) in enumerate(series.items()):
        colour = COLOURS[index % len(COLOURS)]
        points = [(round(x), round(y_of(value))) for x, value in zip(xs, line, strict=False)]
        outline = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{outline}" fill="none" stroke="{colour}"/>')
        for x, y in [*points, (RIGHT + 16, TOP + 20 * index)]:
            parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>')
        parts.append(text(RIGHT + 26, TOP + 20 * index + 4, name))

    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{HEIGHT}" '
        'font-family="sans-serif" font-size="13">'
    )
    path.write_text("\n".join([opening, *parts, "</svg>\n"]))
