"""The command line. Commands only parse and print, and import what does the work when they run."""

from typing import Any

import click

from attn_tune.commands.bench import bench
from attn_tune.commands.explain import explain
from attn_tune.commands.export import export
from attn_tune.commands.merge import merge
from attn_tune.commands.report import report
from attn_tune.commands.search import search
from attn_tune.commands.show import show
from attn_tune.commands.targets import targets
from attn_tune.commands.verify import verify
from attn_tune.commands.worker import worker
from attn_tune.errors import AttnTuneError, InputError

FAILED, BAD_INPUT = 1, 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click ends quietly on it
            raise
        except (AttnTuneError, MemoryError, OSError) as error:
            failure = click.ClickException(str(error) or "out of memory")
            failure.exit_code = BAD_INPUT if isinstance(error, InputError) else FAILED  # type: ignore[misc]
            raise failure from None


@click.group(
    "attn-tune",
    cls=_Commands,
    commands=[search, show, explain, merge, report, export, bench, verify, worker, targets],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="attn-tune", prog_name="attn-tune")
def main() -> None:
    """Find the fastest attention kernel for a device and a workload, remember it, and serve it."""
