"""What `shared_prefix` gains over the plain call on the same pages, some of whose reads the cache then serves."""

from functools import partial
from pathlib import Path
from statistics import median

import click
from harness import Figures, Report, Script

from attn_tune.bench.compare import FEWEST_COPIES
from attn_tune.commands.options import db_option, json_option, target_option
from attn_tune.measure.rig import Rig, copy_count
from attn_tune.measure.stopwatch import PASSES, Stopwatch
from attn_tune.problem.workload import Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.targets import open_target
from attn_tune.targets.target import Target

LLAMA3 = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "kv_layout": "HND", "causal": True}


def measure(dispatcher: Dispatcher, target: Target, workload: Workload) -> Figures:
    rig, stopwatch, times = Rig(workload, target, copy_count(workload, FEWEST_COPIES)), Stopwatch(target), {}
    for name, prefix in (("time_us", workload.shared_prefix), ("plain_us", None)):
        options = workload.options() | {"shared_prefix": prefix}
        calls = [partial(dispatcher.attend, "paged", tensors, options) for tensors in rig.copies]
        with target.measuring():
            rig.checker.check(target.download(calls[0]()))
        times[name] = median(stopwatch.record(calls)(PASSES))
    return times | {"gain": times["plain_us"] / times["time_us"]}


@click.command(cls=Script, help=__doc__)
@target_option
@click.option("--batch", type=click.IntRange(1), default=64, show_default=True)
@click.option("--shared", type=click.IntRange(16), default=8192, show_default=True, help="Keys that all have.")
@click.option("--own", type=click.IntRange(1), default=256, show_default=True, help="Keys of each sequence.")
@db_option
@json_option
def main(target: str | None, batch: int, shared: int, own: int, db: Path | None, as_json: bool) -> None:
    lengths = {"shared_prefix": shared, "batch": [{"count": batch, "q_len": 1, "kv_len": shared + own}]}
    place, workload = open_target(target), Workload.from_json(LLAMA3 | lengths)
    report = Report(place, as_json)
    report.add(f"{batch}x{shared}+{own}", partial(measure, Dispatcher(db), place, workload))
    report.finish()


if __name__ == "__main__":
    main()
