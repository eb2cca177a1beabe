"""Results on standard output."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from attn_tune.text import printable

if TYPE_CHECKING:
    from attn_tune.store.records import Winner

UNWRAPPED = 1000  # columns, for a file or a pipe


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1))


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A heading that starts with ">" is of a column of numbers. Cells are text, never markup."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(
            heading.lstrip(">"),
            justify="right" if heading[0] == ">" else "left",
            overflow="fold",
            no_wrap=heading[0] == ">",
        )
        for heading in headings
    ]
    table = Table(*columns, title=Text(title), title_justify="left", title_style="bold", box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if Console().is_terminal:
        Console().print(table)
        return
    with (console := Console(width=UNWRAPPED)).capture() as captured:
        console.print(table)
    click.echo("\n".join(map(str.rstrip, captured.get().splitlines())))


def microseconds(value: float | None) -> str:
    return "" if value is None else f"{value:,.1f}"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def print_winners(winners: Sequence["Winner"], as_json: bool) -> None:
    from attn_tune.targets.compiling import is_current

    current = [is_current(winner.device.target, winner.fingerprint) for winner in winners]
    if as_json:
        print_json([winner.to_json() | {"current": fresh} for winner, fresh in zip(winners, current, strict=True)])
        return
    for device in dict.fromkeys(winner.device for winner in winners):
        rows = [
            (
                w.workload.name,
                microseconds(w.time_us) + "*" * (not fresh),
                ratio(w.gain),
                f"{w.share:.0%}",
                str(w.config),
            )
            for w, fresh in zip(winners, current, strict=True)
            if w.device == device
        ]
        print_table(f"{device.name} ({device.target})", ("workload", ">µs", ">gain", ">of limit", "winner"), rows)
    if not all(current):
        click.echo("* measured with another version of the kernels or the compiler; search again to renew it")
