"""Fills the page's template, with a section for each device."""

from collections.abc import Sequence
from importlib import resources
from statistics import geometric_mean, median
from typing import Any

import jinja2

from attn_tune.report.drawing import MOST_MARKS, Colors, family_colors, styled
from attn_tune.report.search_plots import knob_plot, progress_plot
from attn_tune.report.summaries import failures, knob_effects
from attn_tune.report.winner_plots import family_map, roofline, shares
from attn_tune.space.device import Device
from attn_tune.store.records import History, Winner, in_listing_order
from attn_tune.targets.compiling import is_current
from attn_tune.text import printable


def render(winners: Sequence[Winner], histories: Sequence[History]) -> str:
    families = {winner.config.family for winner in winners} | {t.config.family for x in histories for t in x.trials}
    colors = family_colors(families)
    devices = dict.fromkeys([winner.device for winner in winners] + [history.device for history in histories])
    with styled():
        sections = [
            _section(x, [w for w in winners if w.device == x], [h for h in histories if h.device == x], colors)
            for x in devices
        ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["printable"] = printable
    template = resources.files("attn_tune.report").joinpath("page.html").read_text("utf-8")
    return environment.from_string(template).render(sections=sections, colors=colors, most_marks=MOST_MARKS)


def _section(device: Device, winners: list[Winner], histories: list[History], colors: Colors) -> dict[str, Any]:
    winners = in_listing_order(winners)
    gains = [winner.gain for winner in winners if winner.gain]
    return {
        "device": device,
        "winners": winners,
        "outdated": {x for x in {winner.fingerprint for winner in winners} if not is_current(device.target, x)},
        "workloads": max(len(winners), len(histories)),
        "trials": sum(len(history.trials) for history in histories),
        "gain": geometric_mean(gains) if gains else None,
        "share": median(winner.share for winner in winners) if winners else None,
        "roofline": roofline(winners, colors),
        "shares": shares(winners, colors),
        "map": family_map(winners, colors),
        "progress": progress_plot(histories),
        "knobs": {family: knob_plot(x, colors[family]) for family, x in sorted(knob_effects(histories).items())},
        "failures": failures(histories),
    }
