from pathlib import Path

import click

from attn_tune.commands.options import (
    PATH,
    Selection,
    db_option,
    json_option,
    matching,
    selection_options,
    skip_pytorch,
    target_with,
)
from attn_tune.commands.printing import print_json
from attn_tune.errors import InputError
from attn_tune.problem.files import parse_json


@click.command(short_help="Write the winners as a bundle to deploy.")
@click.option("-o", "--output", type=PATH, default="attn-tune-bundle", show_default=True, metavar="DIR")
@target_with(help="See attn-tune targets. [default: that of the latest search]")
@selection_options
@click.option(
    "--format", "form", type=click.Choice(["library", "json", "source"]), default="library", show_default=True
)
@click.option(
    "--split-qkv",
    "splits",
    type=parse_json,
    multiple=True,
    metavar="JSON",
    help='A further form of split_qkv, such as {"rotary_dim": 32, "logn": true}.',
)
@db_option
@json_option
def export(
    selection: Selection,
    output: Path,
    target: str | None,
    form: str,
    splits: tuple[object, ...],
    db: Path | None,
    as_json: bool,
) -> None:
    """Write the winners as a bundle that attn_tune.load serves with no database and no compiler.

    With no arguments it holds all that was tuned on the device of the latest search.
    """
    skip_pytorch()
    from attn_tune.export.contents import split_form
    from attn_tune.export.writing import export as write
    from attn_tune.runtime.parts import workload_parts
    from attn_tune.runtime.sources import Tuned
    from attn_tune.store.database import read_winners
    from attn_tune.store.places import database_path
    from attn_tune.targets import BACKENDS, open_target, target_name

    wanted = target and target_name(target)
    winners = [winner for winner in read_winners(db) if winner.device.target in ([wanted] if wanted else BACKENDS)]
    if not (winners or selection.given):
        raise InputError(f"{database_path(db)} has no winners to export; run attn-tune search, or give --model")
    device = winners[0].device if winners else open_target(target).device
    if selection.given:
        workloads = selection.workloads(device.target == "llvm")
    else:
        workloads = matching([w.workload for w in winners if w.device == device], lambda w: w.name, selection.only)
    files = write(
        output,
        form,
        [part.spec for workload in workloads for part in workload_parts(workload)],
        Tuned(db).table(device),
        list(map(split_form, splits)),
    )
    if as_json:
        print_json({"device": device.name, "files": list(map(str, files))})
    else:
        click.echo(f"Exported for {device.name} ({device.arch}):", err=True)
        click.echo("\n".join(map(str, files)))
