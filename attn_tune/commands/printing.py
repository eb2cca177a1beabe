"""Results on standard output."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from attn_tune.text import printable

if TYPE_CHECKING:
    from attn_tune.store.records import Winner


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1))


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A heading that starts with ">" is of a column of numbers. Cells are text, never markup."""
    title, names, numeric = printable(title), [x.lstrip(">") for x in headings], [x[0] == ">" for x in headings]
    cells = [list(map(printable, row)) for row in rows]
    (_print_wrapped if sys.stdout.isatty() else _print_aligned)(title, names, numeric, cells)


def _print_wrapped(title: str, names: list[str], numeric: list[bool], cells: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(name, justify="right" if right else "left", overflow="fold", no_wrap=right)
        for name, right in zip(names, numeric, strict=True)
    ]
    table = Table(*columns, title=Text(title), title_justify="left", title_style="bold", box=None, pad_edge=False)
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)


def _print_aligned(title: str, names: list[str], numeric: list[bool], cells: list[list[str]]) -> None:
    """For a file or a pipe: a line for each row, however long."""
    widths = [max(map(len, column)) for column in zip(names, *cells, strict=True)]
    line = "  ".join(f"{{:{'>' if right else '<'}{width}}}" for right, width in zip(numeric, widths, strict=True))
    click.echo("\n".join([title] * bool(title) + [line.format(*row).rstrip() for row in (names, *cells)]))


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
