"""What the benchmark scripts share: errors without a traceback, and rows that are printed as they finish."""

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import click

from attn_tune.commands.printing import print_json
from attn_tune.errors import AttnTuneError, InputError
from attn_tune.targets.target import Target

Figures = dict[str, Any]


class Script(click.Command):
    """Reports the package's errors without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise click.UsageError(str(error)) from None
        except AttnTuneError as error:
            raise click.ClickException(str(error)) from None


class Report:
    """Prints each row as it finishes: to standard output, or with `as_json` to standard error, and all at the end."""

    def __init__(self, target: Target, as_json: bool) -> None:
        self._device, self._as_json = target.device.name, as_json
        self._rows: list[Figures] = []
        self._echo = partial(click.echo, err=as_json)
        self._echo(self._device)

    def add(self, name: str, measure: Callable[[], Figures]) -> None:
        """A row that fails does not cost the others."""
        try:
            figures = measure()
        except AttnTuneError as error:
            figures = {"error": str(error)}
        self._rows.append({"name": name} | figures)
        self._echo(f"{name}: {_line(figures)}")

    def repeat_highest(self, figure: str, count: int) -> None:
        self._echo(f"the highest by {figure}:")
        for row in sorted((row for row in self._rows if figure in row), key=lambda row: -row[figure])[:count]:
            self._echo(_line(row))

    def mean(self, figure: str, where: Callable[[Figures], bool] = bool) -> float | None:
        """The geometric mean over the rows that have the figure."""
        values = [row[figure] for row in self._rows if row.get(figure) and where(row)]
        return geometric_mean(values) if values else None

    def finish(self, **means: float | None) -> None:
        """Exits with status 1 if a row failed."""
        if line := _line(means):
            self._echo(f"geometric means: {line}")
        if self._as_json:
            print_json({"device": self._device, "rows": self._rows, "geometric_means": means})
        if failed := [row["name"] for row in self._rows if "error" in row]:
            raise click.ClickException(f"no figures for {', '.join(failed)}")


def _line(figures: Figures) -> str:
    """Nested figures are for JSON alone."""
    shown = {name: value for name, value in figures.items() if isinstance(value, float | str)}
    return ", ".join(f"{name} {x:.3f}" if isinstance(x, float) else f"{name} {x}" for name, x in shown.items())
