"""Plots with a dot for each winner. Each is inline SVG, or None if there is nothing to draw."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import PercentFormatter

from attn_tune.problem.cost import cost_of
from attn_tune.report.drawing import INK, MUTED, Colors, Plot, label_decades, thinned
from attn_tune.store.records import Winner
from attn_tune.text import printable

TERA = 1e6  # a count per µs that makes 10^12 a second
Dot = tuple[Winner, float, float]


def _draw(plot: Plot, dots: Sequence[Dot], colors: Colors) -> None:
    for family in sorted({winner.config.family for winner, _, _ in dots}):
        plot.axes.plot([], [], "o", color=colors[family], label=printable(family))
    for winner, x, y in thinned(sorted(dots, key=lambda dot: dot[2])):
        family, marker = winner.config.family, "s" if winner.workload.spec.dtype == "float32" else "o"
        (mark,) = plot.axes.plot(x, y, marker, color=colors[family], ms=7.5, mec="white", mew=0.7, alpha=0.9)
        plot.tip(mark, f"{winner.workload.name}: {family}, {winner.time_us:,.1f} µs, {winner.share:.0%} of the limit")
    plot.axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0, columnspacing=1.2)


def roofline(winners: Sequence[Winner], colors: Colors) -> str | None:
    costs = [(winner, cost_of(winner.workload)) for winner in winners]
    dots = [(w, x.operations / x.bytes, x.operations / w.time_us / TERA) for w, x in costs if x.operations]
    if not dots:
        return None
    plot = Plot(xscale="log", yscale="log", xlabel="operations per byte", ylabel="TFLOP/s")
    peaks, is_float32 = winners[0].peaks, {winner.workload.spec.dtype == "float32" for winner, _, _ in dots}
    roofs = [("16-bit roof", peaks.half_operations_per_us, "-")] if False in is_float32 else []
    roofs += [("float32 roof (squares)", peaks.float32_operations_per_us, "--")] if True in is_float32 else []
    spread = [x for _, x, _ in dots] + [rate / peaks.bytes_per_us for _, rate, _ in roofs]
    left, right = min(spread) / 2, max(spread) * 3
    for name, rate, dashes in roofs:
        xs = np.array([left, rate / peaks.bytes_per_us, right])
        ys = np.minimum(xs * peaks.bytes_per_us, rate) / TERA
        plot.axes.plot(xs, ys, dashes, color=INK, lw=1.1, label=name)
    _draw(plot, dots, colors)
    plot.axes.set_xlim(left, right)
    label_decades(plot.axes.xaxis)
    label_decades(plot.axes.yaxis)
    return plot.svg()


def shares(winners: Sequence[Winner], colors: Colors) -> str | None:
    if not (dots := [(w, w.floor_us, w.share) for w in winners if w.floor_us > 0]):
        return None
    plot = Plot(xscale="log", xlabel="least possible time, µs", ylabel="share of the limit")
    plot.axes.axhline(1, color=INK, lw=1.1)
    _draw(plot, dots, colors)
    plot.axes.set_ylim(0, 1.05 * max(1, *(share for _, _, share in dots)))
    plot.axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    label_decades(plot.axes.xaxis)
    worst, x, y = min(dots, key=lambda dot: dot[2])
    on_left = x * x <= np.prod(plot.axes.get_xlim())
    name, side = printable(worst.workload.name), "left" if on_left else "right"
    offset, text = (-4 if on_left else 4, -12), name if len(name) <= 32 else f"{name[:31]}…"
    plot.axes.annotate(text, (x, y), offset, textcoords="offset points", ha=side, va="center", color=MUTED, size=8.5)
    return plot.svg()


def family_map(winners: Sequence[Winner], colors: Colors) -> str | None:
    sizes = [(w, int(w.workload.kv_lens.sum()), int(w.workload.q_lens.max()) * w.workload.spec.group) for w in winners]
    if not (dots := [(winner, keys, rows) for winner, keys, rows in sizes if keys and rows]):
        return None
    plot = Plot(xscale="log", yscale="log", xlabel="keys in the batch", ylabel="rows per sequence")
    _draw(plot, dots, colors)
    label_decades(plot.axes.xaxis)
    label_decades(plot.axes.yaxis)
    return plot.svg()
