"""Plots as SVG paths in a box of 100 × 100, which the page stretches to fit."""

from __future__ import annotations

import math

from qat.report.contents import INNER_BINS, MARGIN_BINS, Course, Histogram

_BIN_WIDTH = 100 / (INNER_BINS + 2 * MARGIN_BINS)
RANGE_START = MARGIN_BINS * _BIN_WIDTH
RANGE_WIDTH = INNER_BINS * _BIN_WIDTH


def bars(histogram: Histogram) -> tuple[str, str]:
    """The bars inside the range, and those outside. Heights are logarithmic, so that single values show."""
    peak = math.log1p(max(histogram.counts)) or 1.0
    tops = [round(100 - 96 * math.log1p(count) / peak) for count in histogram.counts]

    def outline(start: int, stop: int) -> str:
        if not any(histogram.counts[start:stop]):
            return ""
        steps = "".join(f"V{top}h{_BIN_WIDTH:.3f}" for top in tops[start:stop])
        return f"M{start * _BIN_WIDTH} 100{steps}V100z"

    end = MARGIN_BINS + INNER_BINS
    return outline(MARGIN_BINS, end), outline(0, MARGIN_BINS) + outline(end, len(tops))


def band(course: Course) -> str:
    """The area between the two ends of a range, over the steps."""
    first, last, bottom, top = course.steps[0], course.steps[-1], min(course.low), max(course.high)
    edges = [*zip(course.steps, course.high, strict=True), *zip(course.steps[::-1], course.low[::-1], strict=True)]
    points = (
        f"{100 * (s - first) / (last - first):.0f} {96 - 92 * (v - bottom) / (top - bottom):.0f}" for s, v in edges
    )
    return f"M{' '.join(points)}z"


def noise_width(sqnr: float, worst: float) -> float:
    """A layer's noise as a percentage of the worst layer's."""
    if sqnr == math.inf:
        return 0.0
    return 100.0 if sqnr <= worst else round(100 * 10 ** ((worst - sqnr) / 10), 1)
