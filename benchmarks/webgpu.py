"""Tunes for WebGPU, then times the winners against a hand-picked kernel and against TVM's stock ones.

python benchmarks/webgpu.py [--minutes N] [--only GLOB] [--shrink N] [--json]
"""

from statistics import median

import click
import webgpu_stock
from harness import Figures, Report, Script

import attn_tune as at
from attn_tune.bench.compare import Comparison
from attn_tune.commands.options import json_option, matching
from attn_tune.kernels.families import default_config
from attn_tune.measure.rig import Rig, copy_count
from attn_tune.measure.stopwatch import PASSES, Stopwatch
from attn_tune.problem.workload import Workload
from attn_tune.runtime.sources import Pinned
from attn_tune.space.config import Config
from attn_tune.targets import open_target
from attn_tune.targets.target import Target

GEMMA = {"q_heads": 8, "kv_heads": 1, "head_dim": 512, "dtype": "float32", "scale": 512**-0.5, "causal": True}
# Fields, then the queries and keys of the one sequence.
FORMS = {
    "ragged": ({"layout": "ragged"}, 1024, 1024),
    "paged": ({}, 512, 4096),
    "sliding": ({"window": 512, "sink_tokens": 4}, 512, 4096),
}
LLAMA = {"q_heads": 32, "kv_heads": 8, "causal": True}
SIZES = ((1, 1, 4096), (16, 1, 1024), (1, 1024, 1024), (1, 256, 4096))  # sequences, queries and keys
# A workgroup of 128 threads for each query and head, 32 threads to a dot product.
HAND_PICKED = {"threads": 128, "threads_per_row": 32, "vector": 4, "rows": 1, "row_groups": 1, "keys": 1}
HAND_PICKED_PARTITIONS = 4  # of paged keys


def workloads(shrink: int) -> list[Workload]:
    def make(name: str, fields: dict, count: int, q_len: int, kv_len: int) -> Workload:
        batch = [{"count": count, "q_len": -(-q_len // shrink), "kv_len": -(-kv_len // shrink)}]
        return Workload.from_json(fields | {"name": name, "batch": batch})

    return [
        *(
            make(f"gemma/{form}{suffix}", GEMMA | fields | rope, 1, q_len, kv_len)
            for form, (fields, q_len, kv_len) in FORMS.items()
            for suffix, rope in (("", {}), ("-rope", {"rope": {}}))
        ),
        *(
            make("stock/{}/{}x{}on{}".format(width, *size), LLAMA | {"head_dim": width}, *size)
            for width in (64, 128)
            for size in SIZES
        ),
    ]


def hand_picked(least_partitions: int) -> Config:
    return Config.of("simt", HAND_PICKED | {"blocks": least_partitions, "partitions": 16, "partition_keys": 64})


def against_hand_picked(workload: Workload, target: Target) -> Figures:
    """The speed-up is over the faster of the baseline with and without its partitions."""
    rig, stopwatch = Rig(workload, target, 1 if target.is_host else copy_count(workload)), Stopwatch(target)

    def time_us(config: Config) -> float:
        rig.check(dispatcher := at.Dispatcher.over(Pinned(target, config)))
        return median(stopwatch.record(rig.calls(dispatcher))(PASSES))

    winner = at.Dispatcher().lookup(workload, "webgpu").config
    figures = {
        "time_us": time_us(winner),
        "default_us": time_us(default_config(workload.spec, workload.shape, target.device)),
        "unsplit_baseline_us": time_us(hand_picked(1)),
    }
    split = time_us(hand_picked(HAND_PICKED_PARTITIONS)) if workload.spec.paged else figures["unsplit_baseline_us"]
    speedup = min(split, figures["unsplit_baseline_us"]) / figures["time_us"]
    return figures | {"baseline_us": split, "over_baseline": speedup, "config": str(winner)}


def against_stock(workload: Workload, comparison: Comparison) -> Figures:
    row = comparison.row(workload)
    if row.skipped:
        raise at.AttnTuneError(f"TVM's kernel failed: {row.skipped['tvm-stock']}")
    figures = {"time_us": row.time_us, "stock_us": row.peers["tvm-stock"], "over_stock": row.speedup}
    return figures | {"config": str(row.choice.config)}


@click.command(cls=Script, help=__doc__)
@click.option("--minutes", type=click.FloatRange(0), default=3, show_default=True, help="Of the search; 0 for none.")
@click.option("--only", multiple=True, metavar="GLOB", help="Such as 'gemma/*'.")
@click.option("--shrink", type=click.IntRange(1), default=1, help="Divides the lengths, for a slow device.")
@json_option
def main(minutes: float, only: tuple[str, ...], shrink: int, as_json: bool) -> None:
    target, chosen = open_target("webgpu"), matching(workloads(shrink), lambda workload: workload.name, only)
    report = Report(target, as_json)
    if minutes:
        at.search(chosen, "webgpu", minutes=minutes)
    comparison = Comparison(at.Dispatcher(), target, [webgpu_stock])
    for workload in chosen:
        if workload.name.startswith("gemma"):
            report.add(workload.name, lambda workload=workload: against_hand_picked(workload, target))
        else:
            report.add(workload.name, lambda workload=workload: against_stock(workload, comparison))
    report.finish(over_baseline=report.mean("over_baseline"), over_stock=report.mean("over_stock"))


if __name__ == "__main__":
    main()
