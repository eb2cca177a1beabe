"""Plots of the search's trials, as inline SVG."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from attn_tune.report.drawing import INK, Plot, label_ratios, thinned
from attn_tune.report.summaries import KnobEffects, progress
from attn_tune.store.records import History
from attn_tune.text import printable

MOST = 4.0  # ratios above this are drawn at it, so that they do not squeeze the rest
ROW_INCHES = 0.165


def progress_plot(histories: Sequence[History]) -> str | None:
    curves = [(x.workload.name, progress(x)) for x in histories if any(trial.time_us for trial in x.trials)]
    if not curves:
        return None
    plot = Plot(yscale="log", xlabel="trial", ylabel="best time so far / final best")
    length = max(len(curve) for _, curve in curves)
    trials = np.arange(1, length + 1)
    for name, curve in thinned(curves):
        (line,) = plot.axes.step(trials[: len(curve)], curve.clip(max=MOST), where="post", color="#a9b6ca", lw=0.9)
        plot.tip(line, f"{name}: {len(curve)} trials, from {np.nanmax(curve):.2f}x")
    padded = np.array([np.pad(curve, (0, length - len(curve)), "edge") for _, curve in curves])
    mean = np.exp(np.ma.masked_array(np.log(padded), np.isnan(padded)).mean(axis=0).filled(np.nan)).clip(max=MOST)
    plot.axes.step(trials, mean, "o-", where="post", markevery=[-1], ms=4, color=INK, lw=2, label="geometric mean")
    most = float(np.clip(np.nanmax(padded), 1.1, MOST))
    plot.axes.set(xlim=(0.5, length + 0.5), ylim=(most**-0.04, most**1.04))
    plot.axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    label_ratios(plot.axes.yaxis, most)
    plot.axes.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
    return plot.svg()


def knob_plot(effects: KnobEffects, color: str) -> str:
    """A row for each value, under a row with its knob's name."""
    rows = sum(1 + len(values) for values in effects.values())
    plot = Plot(4.0, 0.6 + ROW_INCHES * rows, xscale="log", xlabel="time / the family's best")
    axes, row = plot.axes, 0
    beside: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center", "size": 8.5}
    for knob, values in sorted(effects.items()):
        axes.axhspan(row - 0.5, row + 0.5, color="#f1f3f7", lw=0, zorder=2)
        axes.text(0.02, row, printable(knob), weight="bold", **beside)
        for value, ratios in sorted(values.items()):
            row += 1
            median = float(np.median(ratios))
            axes.text(-0.01, row, str(value), ha="right", **beside)
            dots = np.minimum(thinned(sorted(ratios)), MOST)
            axes.plot(dots, [row] * len(dots), "o", color=color, ms=4, mew=0, alpha=0.35)
            (mark,) = axes.plot(min(median, MOST), row, "D", color=INK, ms=4.5, mec="white", mew=0.5)
            plot.tip(mark, f"{knob}={value}: median {median:.2f}x; workloads: {len(ratios)}")
        row += 1
    axes.set(xlim=(MOST**-0.04, MOST**1.04), ylim=(rows - 0.3, -0.5), yticks=[])
    axes.spines["left"].set_visible(False)
    label_ratios(axes.xaxis, MOST)
    return plot.svg()
