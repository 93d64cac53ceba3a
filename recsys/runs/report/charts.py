"""Line charts as inline SVG. Titles and legends are left to the page, where text can wrap."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

COLORS = ("#1f6fb5", "#e07b12", "#2a9160", "#c8384a", "#8559b8", "#8a5a44", "#d26bb0", "#17a2b0")
GREY = "#b9bfc7"

_MOST_POINTS = 600
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "xtick.color": "#59616b",
    "ytick.color": "#59616b",
    "axes.labelcolor": "#59616b",
}


@dataclass(frozen=True)
class Line:
    """One series of a chart."""

    label: str
    color: str
    x: Sequence[float]
    y: Sequence[float]
    star: float | None = None
    """The x of a point to mark."""
    breaks: Sequence[float] = ()
    """Where its run's learning rates were changed."""


@dataclass(frozen=True)
class Chart:
    """Some series on shared axes."""

    title: str
    lines: Sequence[Line]
    x_label: str = "step"
    y_label: str = ""
    diagonal: bool = False
    logarithmic: bool = False
    counts: bool = False

    @property
    def legend(self) -> list[Line]:
        return list({line.label: line for line in self.lines if line.label}.values())

    def svg(self) -> str:
        # Imported here, so that it does not delay a run's first step.
        import matplotlib
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter, MaxNLocator

        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            figure = Figure(figsize=(4.4, 2.9))
            axes = figure.add_axes((0.16, 0.16, 0.80, 0.81))
            axes.set(xlabel=self.x_label, ylabel=self.y_label)
            for line in reversed(self.lines):
                x, y = _thin(line.x), _thin(line.y)
                marker = "o" if len(x) <= 30 else ""
                axes.plot(x, y, color=line.color, lw=1.4, marker=marker, markersize=3)
                for place in line.breaks:
                    axes.axvline(place, color=line.color, lw=0.9, linestyle="--")
                if line.star is not None and line.star in line.x:
                    height = line.y[line.x.index(line.star)]
                    axes.plot(line.star, height, "*", color=line.color, markersize=11)
            if self.diagonal:
                top = max(max(*line.x, *line.y) for line in self.lines)
                axes.plot([0, top], [0, top], ":", color=GREY, zorder=1.9)
            else:
                axes.set_xlim(left=0)
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            heights = [y for line in self.lines for y in line.y if y > 0]
            if self.logarithmic and heights and max(heights) > 30 * min(heights):
                axes.set_yscale("log", nonpositive="mask")
                axes.minorticks_off()
            elif self.counts or self.logarithmic:
                axes.set_ylim(0, 1.08 * max(heights, default=1))
                if self.counts:
                    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
            text = io.StringIO()
            nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(text, format="svg", metadata=nothing)
        svg = text.getvalue()
        return svg[svg.index("<svg") :]


def _thin(values: Sequence[float]) -> Sequence[float]:
    """Means of neighbours, so that a long run's page stays small."""
    width = math.ceil(len(values) / _MOST_POINTS)
    groups = [values[first : first + width] for first in range(0, len(values), width)]
    return [sum(group) / len(group) for group in groups]
