from collections import defaultdict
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
from attn_tune.commands.printing import microseconds, print_json, print_table


@click.command(short_help="Say what each workload would run, and why.")
@target_option
@selection_options
@db_option
@json_option
def explain(selection: Selection, target: str | None, db: Path | None, as_json: bool) -> None:
    """Say what each workload would run, why, and what each knob is worth there.

    With no arguments: the workloads that were tuned on this device, or else the default set.
    """
    skip_pytorch()
    from attn_tune.runtime.dispatcher import Dispatcher
    from attn_tune.store.database import read
    from attn_tune.targets import open_target
    from attn_tune.tuner.explanation import Explanation

    place, dispatcher = open_target(target), Dispatcher(db)
    tuned = read(db, lambda database: database.names(place.device))
    if selection.given or not tuned:
        workloads = selection.workloads(place.is_host)
    else:
        names = matching(tuned, str, selection.only)
        workloads = [x.workload for x in read(db, lambda database: database.histories(place.device, names=names))]
    choices = [dispatcher.lookup(workload, target) for workload in workloads]
    bases = {choice.basis.spec for choice in choices if choice.basis}
    by_spec = defaultdict(list)
    for history in read(db, lambda database: database.histories(place.device, bases)):
        by_spec[history.workload.spec].append(history)
    explanations = [
        Explanation.of(workload, choice, by_spec[choice.basis.spec] if choice.basis else [])
        for workload, choice in zip(workloads, choices, strict=True)
    ]
    if as_json:
        print_json([explanation.to_json() for explanation in explanations])
        return
    for explanation in explanations:
        choice, worth = explanation.choice, explanation.worth()
        rows = [
            (
                name,
                str(chosen),
                "  ".join(f"{x}: {ratio - 1:+z.0%}" for x, ratio in worth.get(name, {}).items() if x != chosen),
            )
            for name, chosen in explanation.chosen.items()
        ]
        time = f", {microseconds(choice.time_us)} µs" if choice.time_us else ""
        headings = ("knob", ">chosen", "the best time with each other value that was tried")
        print_table(f"{explanation.workload.name}: {choice.reason}{time}", headings, rows)
        click.echo()
