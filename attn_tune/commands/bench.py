from pathlib import Path
from statistics import geometric_mean

import click

from attn_tune.commands.options import Selection, db_option, json_option, selection_options, target_option
from attn_tune.commands.printing import microseconds, print_json, print_table, ratio


@click.command(short_help="Time the calls beside the installed peers.")
@target_option
@selection_options
@click.option("--peers", metavar="LIST", help="Some of torch, flashinfer and tvm, or none. [default: those installed]")
@db_option
@json_option
def bench(selection: Selection, target: str | None, peers: str | None, db: Path | None, as_json: bool) -> None:
    """Time the public calls beside the installed peers, each on its best back end."""
    from attn_tune.bench.compare import FEWEST_COPIES, Comparison
    from attn_tune.bench.peers import installed_peers
    from attn_tune.errors import InputError
    from attn_tune.kernels.simt.rules import PORTABLE_TARGETS
    from attn_tune.measure.builders import fill_cache
    from attn_tune.measure.rig import check_timeable
    from attn_tune.runtime.dispatcher import Dispatcher
    from attn_tune.store.places import existing_database
    from attn_tune.targets import open_target

    place, dispatcher = open_target(target), Dispatcher(existing_database(db))
    workloads = selection.workloads(place.is_host)
    for workload in workloads:
        check_timeable(workload, place, FEWEST_COPIES)
    names = None if peers is None else [name.strip() for name in peers.split(",") if name.strip() != "none"]
    if place.device.target in PORTABLE_TARGETS:  # PyTorch would take their tensors for its own, and crash
        if names:
            raise InputError(f"--peers was given, but no peer runs on the {place.device.target} target")
        names = []
    comparison, rows = Comparison(dispatcher, place, installed_peers(names).values()), []
    fill_cache(dispatcher.programs(workloads, place.device), place.device)
    for number, workload in enumerate(workloads, 1):
        rows.append(row := comparison.row(workload))
        times = ", ".join(
            f"{name} {microseconds(time)}" for name, time in {"attn-tune": row.time_us, **row.peers}.items()
        )
        click.echo(f"[{number}/{len(workloads)}] {workload.name}, µs: {times}", err=True)
    speedups = [row.speedup for row in rows if row.speedup]
    mean = geometric_mean(speedups) if speedups else None
    if as_json:
        print_json({"device": place.device.name, "rows": [row.to_json() for row in rows], "mean_speedup": mean})
        return
    cells = [
        (
            row.workload.name,
            microseconds(row.floor_us),
            microseconds(row.time_us),
            f"{row.floor_us / row.time_us:.0%}",
            row.best_peer or "",
            microseconds(min(row.peers.values(), default=None)),
            ratio(row.speedup),
            f"{row.choice.family}, {row.choice.kind}",
        )
        for row in rows
    ]
    headings = ("workload", ">floor µs", ">µs", ">of limit", "best peer", ">its µs", ">speed-up", "kernel")
    print_table(
        place.device.name, headings, [*cells, ("geometric mean", *[""] * 5, ratio(mean), "")] if mean else cells
    )
