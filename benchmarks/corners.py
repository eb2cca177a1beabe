"""Looks for slow corners: random combinations of lengths, heads, types, layouts and options, against their floors.

Each runs what a call would. `excess_us` is the time above the floor, which for a short call is mostly latency. The
worst tenth by `over_floor` are listed again at the end, and --json gives every row's workload and config.
"""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
from batches import random_batch
from harness import Figures, Report, Script

from attn_tune.commands.options import db_option, json_option, target_option
from attn_tune.measure.builders import Builders, fill_cache
from attn_tune.measure.rig import Answers, Rig, answers_of, copy_count
from attn_tune.measure.stopwatch import PASSES, Stopwatch
from attn_tune.problem.dtypes import FP8
from attn_tune.problem.spec import KV_LAYOUTS, PAGE_LISTS
from attn_tune.problem.workload import MASK_KINDS, Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.space.device import Peaks
from attn_tune.targets import open_target
from attn_tune.targets.target import Target
from attn_tune.tuner.lab import PREPARE_SECONDS

HEAD_DIMS, KV_HEADS, GROUPS = (64, 64, 80, 96, 128, 128, 128, 192, 256, 512), (1, 2, 4, 8), (1, 2, 4, 4, 5, 7, 8, 16)
DTYPES, PAGE_SIZES = ("float16",) * 5 + ("bfloat16",) * 4 + ("float32",), (1, 16, 16, 16, 24, 64, 256)
OPTIONS = {
    "kv_dtype": (FP8,),
    "window": (128, 1024, 4096),
    "sinks": (True,),
    "softcap": (50.0,),
    "alibi_slopes": (True,),
    "mask": MASK_KINDS,
    "rope": ({},),
    "batch_invariant": (True,),
}
OPTION_CHANCE = 1 / len(OPTIONS)
USUAL_WIDTH = 1024  # of all of a token's keys. Wider ones get shorter lengths


def draw(rng: np.random.Generator, number: int, most_keys: int) -> Workload:
    def pick(values: Sequence[Any]) -> Any:
        return values[rng.integers(len(values))]

    kv_heads, head_dim, dtype = pick(KV_HEADS), pick(HEAD_DIMS), pick(DTYPES)
    entry = random_batch(rng, number, int(most_keys * min(USUAL_WIDTH / (kv_heads * head_dim), 2)))
    one_q_len = len({group["q_len"] for group in entry["batch"]}) == 1
    layout = pick(["paged", "paged", "ragged", *["dense"] * one_q_len])
    heads = {"q_heads": kv_heads * pick(GROUPS), "kv_heads": kv_heads, "head_dim": head_dim}
    pages = {"page_size": pick(PAGE_SIZES), "kv_layout": pick(KV_LAYOUTS), "page_list": pick(PAGE_LISTS)}
    options = {name: pick(values) for name, values in OPTIONS.items() if rng.random() < OPTION_CHANCE}
    storage = f"pages{pages['page_size']}" if layout == "paged" else layout
    name = "/".join([entry["name"], "{}:{}x{}".format(*heads.values()), dtype, storage, *options])
    entry |= heads | options | (pages if layout == "paged" else {})
    return Workload.from_json(entry | {"name": name, "dtype": dtype, "layout": layout, "causal": rng.random() < 0.85})


def measure(
    workload: Workload, answers: Future[Answers], calls: Dispatcher, target: Target, stopwatch: Stopwatch, peaks: Peaks
) -> Figures:
    rig = Rig(workload, target, 1 if target.is_host else copy_count(workload), answers=answers.result())
    rig.check(calls)
    time_us, floor_us = median(stopwatch.record(rig.calls(calls))(PASSES)), peaks.floor_us(workload)
    config = calls.lookup(workload, target.device.target).config
    figures = {"time_us": time_us, "over_floor": time_us / floor_us, "excess_us": time_us - floor_us}
    return figures | {"family": config.family, "knobs": config.knobs, "workload": workload.to_json()}


@click.command(cls=Script, help=__doc__)
@target_option
@click.option("--count", type=click.IntRange(1, 1000), default=200, show_default=True)
@click.option("--keys", type=click.IntRange(1), default=2**17, show_default=True, help="About the most in a call.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@db_option
@json_option
def main(target: str | None, count: int, keys: int, seed: int, db: Path | None, as_json: bool) -> None:
    place, calls, rng = open_target(target), Dispatcher(db), np.random.default_rng(seed)
    workloads, report = [draw(rng, number, keys) for number in range(count)], Report(place, as_json)
    stopwatch, peaks = Stopwatch(place), place.peaks()
    fill_cache(calls.programs(workloads, place.device), place.device)
    with Builders(place.device, spare_cores=1) as builders:
        answers = [builders.compute(PREPARE_SECONDS, answers_of, workload) for workload in workloads]
        if place.is_host:  # whose cores the references would take
            wait(answers)
        for workload, own in zip(workloads, answers, strict=True):
            report.add(workload.name, partial(measure, workload, own, calls, place, stopwatch, peaks))
    report.repeat_highest("over_floor", -(-count // 10))
    report.finish(over_floor=report.mean("over_floor"))


if __name__ == "__main__":
    main()
