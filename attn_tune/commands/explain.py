from pathlib import Path

import click

from attn_tune.commands.options import Selection, db_option, json_option, matching, selection_options, target_option
from attn_tune.commands.printing import microseconds, print_json, print_table


@click.command()
@target_option
@selection_options
@db_option
@json_option
def explain(selection: Selection, target: str | None, db: Path | None, as_json: bool) -> None:
    """Say what each workload would run, why, and what each knob is worth there.

    With no arguments: the workloads that were tuned on this device, or else the default set.
    """
    from attn_tune.runtime.dispatcher import Dispatcher
    from attn_tune.store.database import read_histories
    from attn_tune.targets import open_target
    from attn_tune.tuner.explanation import Explanation

    place, dispatcher = open_target(target), Dispatcher(db)
    histories = [history for history in read_histories(db) if history.device == place.device]
    if selection.given or not histories:
        workloads = selection.workloads(place.is_host)
    else:
        workloads = matching([history.workload for history in histories], lambda x: x.name, selection.only)
    explanations = [Explanation.of(x, dispatcher.lookup(x, target), histories) for x in workloads]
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
