from pathlib import Path

import click

from attn_tune.commands.options import (
    Selection,
    db_option,
    json_option,
    matching,
    selection_options,
    skip_pytorch,
    target_option,
)
from attn_tune.commands.printing import print_json
from attn_tune.errors import WrongResultError


@click.command(short_help="Check kernels against the float64 reference.")
@target_option
@selection_options
@click.option(
    "--random",
    "count",
    type=click.IntRange(0, 10_000),
    default=16,
    show_default=True,
    metavar="N",
    help="Random cases.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Of the random cases.")
@db_option
@json_option
def verify(selection: Selection, target: str | None, count: int, seed: int, db: Path | None, as_json: bool) -> None:
    """Check kernels on this machine's device against the float64 reference.

    With no arguments: the edge cases on every family, and random workloads on random configs. With --model or
    --workloads: the kernels that those calls would run.
    """
    skip_pytorch()
    from attn_tune.measure.rig import check_fits
    from attn_tune.measure.verifying import standard_cases
    from attn_tune.measure.verifying import verify as check
    from attn_tune.runtime.dispatcher import Dispatcher
    from attn_tune.store.places import existing_database
    from attn_tune.targets import open_target

    place, dispatcher = open_target(target), Dispatcher(existing_database(db))
    if selection.given:
        cases = [
            (workload, dispatcher.lookup(workload, target).config) for workload in selection.workloads(place.is_host)
        ]
    else:
        cases = matching(standard_cases(place.device, count, seed), lambda case: case[0].name, selection.only)
    for workload, _ in cases:
        check_fits(workload, place)
    report = []
    for workload, config, fault in check(cases, place):
        report.append({"workload": workload.to_json(), "family": config.family, "knobs": config.knobs, "fault": fault})
        click.echo(
            f"{'WRONG' if fault else 'ok':5} {workload.name} on {config}{f': {fault}' if fault else ''}", err=as_json
        )
    if as_json:
        print_json(report)
    if faults := sum(entry["fault"] is not None for entry in report):
        raise WrongResultError(f"{faults} of {len(report)} cases failed on {place.device.name}")
    click.echo(f"All {len(report)} cases are right on {place.device.name}", err=as_json)
