"""What the plots share: their style, their axes, and the way from a figure to inline SVG."""

import html
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from attn_tune.text import printable

INK, MUTED = "#1d2433", "#5d6778"
# Okabe and Ito's colours, which stay distinct with colour blindness.
COLORS = ("#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9")
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "attn-tune",  # the same database gives the same page
    "text.parse_math": False,
    "font.size": 9.5,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": "#c3c9d4",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.handletextpad": 0.4,
}

MOST_MARKS = 300  # of workloads, in one plot or one row of it

Colors = dict[str, str]  # by family


def thinned[Mark](ordered: Sequence[Mark]) -> list[Mark]:
    """All, or else an even sample that keeps the first and the last."""
    places = np.linspace(0, len(ordered) - 1, min(len(ordered), MOST_MARKS))
    return [ordered[round(place)] for place in places]


def family_colors(families: Iterable[str]) -> Colors:
    return dict(zip(sorted(set(families)), cycle(COLORS)))


@contextmanager
def styled() -> Iterator[None]:
    """Leaves out the user's matplotlibrc, which could send names through TeX."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        yield


def _short(number: float, _position: int) -> str:
    scale, suffix = next((x for x in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if number >= x[0]), (1, ""))
    return f"{number / scale:g}{suffix}"


def label_decades(axis: Axis) -> None:
    """Of a logarithmic axis that has its data. Matplotlib's own labels are mathtext."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high / low > 200 else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(_short))
    axis.set_minor_locator(NullLocator())


def label_ratios(axis: Axis, most: float) -> None:
    """Of a logarithmic axis from 1 to `most`."""
    ticks = [x for x in ((1, 1.05, 1.1, 1.15, 1.2, 1.3, 1.4) if most < 1.5 else (1, 1.2, 1.5, 2, 3, 4)) if x <= most]
    axis.set_ticks(ticks, [f"{x:g}x" for x in ticks])
    axis.set_minor_locator(NullLocator())


class Plot:
    """A figure of one pair of axes, whose marks can have tooltips. Make it and draw it inside `styled`."""

    def __init__(self, width: float = 6.0, height: float = 3.9, **settings: Any) -> None:
        self._figure = Figure((width, height), layout="constrained")
        self.axes: Axes = self._figure.add_subplot(**settings)
        self._tips: list[str] = []

    def tip(self, mark: Artist, text: str) -> None:
        mark.set_gid(f"tip-{len(self._tips)}")
        self._tips.append(text)

    def svg(self) -> str:
        buffer = io.StringIO()
        self._figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        svg = buffer.getvalue()
        for number, text in enumerate(self._tips):
            svg = svg.replace(f'<g id="tip-{number}">', f'<g class="tip"><title>{html.escape(printable(text))}</title>')
        return svg[svg.index("<svg") :]
