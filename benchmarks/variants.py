"""What bfloat16, the NHD layout and batch invariance cost: each as a ratio to the time of the workload as given."""

from functools import partial
from pathlib import Path
from typing import Any

import click
from harness import Figures, Report, Script

from attn_tune.bench.compare import Comparison
from attn_tune.commands.options import Selection, db_option, json_option, selection_options, target_option
from attn_tune.measure.builders import fill_cache
from attn_tune.problem.workload import Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.runtime.sources import Tuned
from attn_tune.targets import open_target

CHANGES: dict[str, dict[str, Any]] = {
    "bfloat16": {"dtype": "bfloat16"},
    "NHD": {"kv_layout": "NHD"},
    "batch_invariant": {"batch_invariant": True},
}


def variants_of(workload: Workload, names: tuple[str, ...]) -> dict[str, Workload]:
    """The workload as `given`, and each of the changes that makes it another."""
    changed = {name: Workload.from_json(workload.to_json() | CHANGES[name]) for name in names}
    return {"given": workload} | {name: variant for name, variant in changed.items() if variant.key != workload.key}


def measure(comparison: Comparison, variants: dict[str, Workload]) -> Figures:
    rows = {name: comparison.row(variant) for name, variant in variants.items()}
    given_us = rows["given"].time_us
    ratios = {name: row.time_us / given_us for name, row in rows.items() if name != "given"}
    return {"time_us": given_us, **ratios, "calls": {name: row.to_json() for name, row in rows.items()}}


@click.command(cls=Script, help=__doc__)
@target_option
@selection_options
@click.option("--variant", "names", type=click.Choice(list(CHANGES)), multiple=True, default=list(CHANGES))
@db_option
@json_option
def main(selection: Selection, target: str | None, names: tuple[str, ...], db: Path | None, as_json: bool) -> None:
    place, source = open_target(target), Tuned(db)
    rows = {workload.name: variants_of(workload, names) for workload in selection.workloads(place.is_host)}
    dispatcher, everything = Dispatcher.over(source), [x for variants in rows.values() for x in variants.values()]
    fill_cache(dispatcher.programs(everything, place.device), place.device)
    comparison, report = Comparison(dispatcher, place, peers=()), Report(place, as_json)
    for name, variants in rows.items():
        report.add(name, partial(measure, comparison, variants))
    report.finish(**{name: report.mean(name) for name in names})


if __name__ == "__main__":
    main()
