"""Layout of line charts in SVG coordinates, which `template.html` renders."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 480, 280
LEFT, RIGHT, TOP, BOTTOM = 52, 468, 12, 240
# The Okabe-Ito palette is colorblind-safe. Further series repeat it with the next dash pattern.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_DASH_PATTERNS = ("", "7 4", "2 3")


@dataclass(frozen=True)
class Line:
    label: str
    color: str
    dash_pattern: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x_label: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def build_line_chart(title: str, caption: str, x_label: str, series: Mapping[str, Mapping[int, float]]) -> Chart | None:
    """Return a chart of `series`, which maps each label to {x: y}, or None if no y value is finite.

    An empty series still takes a color, so that each label has the same color in every chart.
    """
    finite_series = {label: {x: y for x, y in points.items() if math.isfinite(y)} for label, points in series.items()}
    x_values = [x for points in finite_series.values() for x in points]
    if not x_values:
        return None
    x_ticks = _compute_ticks(x_values, min_step=1)
    y_ticks = _compute_ticks([y for points in finite_series.values() for y in points.values()], min_step=1e-9)

    def scale_x(x: float) -> float:
        return _scale_to_pixels(x, x_ticks, LEFT, RIGHT)

    def scale_y(y: float) -> float:
        return _scale_to_pixels(y, y_ticks, BOTTOM, TOP)

    lines = [
        Line(
            label,
            _COLORS[index % len(_COLORS)],
            _DASH_PATTERNS[index // len(_COLORS) % len(_DASH_PATTERNS)],
            [(scale_x(x), scale_y(y)) for x, y in points.items()],
        )
        for index, (label, points) in enumerate(finite_series.items())
        if points
    ]
    x_tick_labels = [(scale_x(x), f"{x:g}") for x in x_ticks]
    y_tick_labels = [(scale_y(y), f"{y:g}") for y in y_ticks]
    return Chart(title, caption, x_label, lines, x_tick_labels, y_tick_labels)


def _compute_ticks(values: Sequence[float], min_step: float) -> list[float]:
    """Return ticks that span `values`, with a step of 1, 2 or 5 times a power of ten and at least `min_step`."""
    minimum, maximum = min(values), max(values)
    target_step = max((maximum - minimum or abs(maximum) or 1) / 6, min_step)
    magnitude = 10 ** math.floor(math.log10(target_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= target_step)
    first_index = math.floor(minimum / step)
    return [step * index for index in range(first_index, max(math.ceil(maximum / step), first_index + 1) + 1)]


def _scale_to_pixels(value: float, ticks: list[float], start_pixel: float, end_pixel: float) -> float:
    return round(start_pixel + (end_pixel - start_pixel) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)
