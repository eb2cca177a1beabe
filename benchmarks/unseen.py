"""Shapes drawn at random, and so never tuned, against the best peer: decode and verify, or with --prefill the others.

Every second decode shape runs as in a server: one graph is captured over a page table sized for 128K tokens at other
lengths, and is replayed once they are overwritten on the device. The peers plan for the exact lengths.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np
from harness import Figures, Report, Script

from attn_tune.bench.compare import FEWEST_COPIES, Comparison
from attn_tune.bench.peers import installed_peers
from attn_tune.commands.options import db_option, json_option, target_option
from attn_tune.measure.builders import fill_cache
from attn_tune.measure.checking import NAN_BYTE
from attn_tune.measure.rig import Rig, copy_count
from attn_tune.measure.stopwatch import PASSES, Stopwatch
from attn_tune.problem.workload import Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.runtime.sources import Tuned
from attn_tune.targets import open_target
from attn_tune.targets.target import Target, bytes_of

CAPACITY, PAGE_SIZE, SHORTEST = 2**17, 16, 17
HEAD_DIMS, KV_HEADS, GROUPS = (64, 128, 128, 256), (1, 2, 3, 4, 5, 8, 10), (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
SMALLEST_SHARE = 1 / 128  # of the largest cache
# Fewer mixed lengths than 17 would have PyTorch's cuDNN back end compile a plan for each, at up to a second apiece.
EVEN_BATCHES, MIXED_BATCHES = (1, 128), (17, 96)
PEERS = ("torch", "flashinfer")  # TVM's stock kernels take seconds to compile for each shape, and are never the best


def draw(rng: np.random.Generator, number: int, most_bytes: float) -> Workload:
    """Every third shape has mixed lengths, and every fifth has several queries a sequence."""

    def log_uniform(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    mixed, q_len = number % 3 == 2, int(rng.integers(2, 9)) if number % 5 == 4 else 1
    head_dim, kv_heads, group = (int(rng.choice(values)) for values in (HEAD_DIMS, KV_HEADS, GROUPS))
    batch = int(log_uniform(*(MIXED_BATCHES if mixed else EVEN_BATCHES))) | 1
    keys = most_bytes * log_uniform(SMALLEST_SHARE * (8 if mixed else 1), 1) / (kv_heads * head_dim * 4)
    shares = rng.lognormal(0, 1, batch) if mixed else np.ones(batch)
    kv_lens = (keys * shares / shares.sum()).clip(SHORTEST, CAPACITY - 1).astype(int) | 1
    lengths = [(1, kv_len) for kv_len in kv_lens.tolist()] if mixed else [(batch, int(kv_lens[0]))]
    shape = f"{batch}x{q_len}on{'~' * mixed}{kv_lens.mean():.0f}"
    return Workload.from_json(
        {
            "name": f"{'verify' if q_len > 1 else 'decode'}/{kv_heads * group}:{kv_heads}x{head_dim}/{shape}",
            "q_heads": kv_heads * group,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "kv_layout": "HND",
            "page_size": PAGE_SIZE,
            "causal": True,
            "batch": [{"count": count, "q_len": q_len, "kv_len": kv_len} for count, kv_len in lengths],
        }
    )


def draw_prefill(rng: np.random.Generator, number: int, most_bytes: float) -> Workload:
    """In turn one prompt, several unequal ones, a chunk on a cache, and a chunk among decodes."""

    def length(low: int, high: int) -> int:
        return max(int(np.exp(rng.uniform(np.log(low), np.log(high))) * min(most_bytes / 4e8, 1)), 2)

    kind = ("prefill", "ragged", "chunk", "mixed")[number % 4]
    bfloat16, causal = number % 3 == 1, number % 8 not in (4, 5)
    head_dim = int(rng.choice(HEAD_DIMS)) if causal and not bfloat16 else 128
    kv_heads, group = int(rng.choice((2, 4, 8))), 7 if number % 6 == 0 else int(rng.choice((1, 2, 4, 5, 8)))
    if kind in ("prefill", "ragged"):
        prompts = [length(500, 6000)] if kind == "prefill" else [length(30, 2000) for _ in range(rng.integers(17, 40))]
        lengths = [(tokens, tokens) for tokens in prompts]
    else:
        chunk = length(60, 1000)
        lengths = [(chunk, chunk + length(2000, 20000))]
        lengths += [(1, length(200, 5000)) for _ in range(rng.integers(17, 64) if kind == "mixed" else 0)]
    shape = f"{len(lengths)}x{sum(q for q, _ in lengths)}on{sum(kv for _, kv in lengths)}"
    notes = "/bfloat16" * bfloat16 + "/bidirectional" * (not causal)
    return Workload.from_json(
        {
            "name": f"{kind}/{kv_heads * group}:{kv_heads}x{head_dim}/{shape}{notes}",
            "q_heads": kv_heads * group,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "dtype": "bfloat16" if bfloat16 else "float16",
            "layout": "ragged" if kind in ("prefill", "ragged") else "paged",
            "kv_layout": "HND",
            "causal": causal,
            "batch": [{"q_len": q_len, "kv_len": kv_len} for q_len, kv_len in lengths],
        }
    )


def as_the_host_sees(workload: Workload) -> Workload:
    """With a server's page table, every sequence may be full."""
    return replace(workload, batch=tuple(group._replace(kv_len=CAPACITY) for group in workload.batch))


def time_as_served(dispatcher: Dispatcher, target: Target, stopwatch: Stopwatch, workload: Workload) -> float:
    """Raises WrongResultError."""
    rig = Rig(workload, target, copy_count(workload, FEWEST_COPIES), poison=False)
    fitted = target.download(rig.copies[0]["page_table"])
    page_table = target.upload(np.pad(fitted, [(0, 0), (0, CAPACITY // PAGE_SIZE - fitted.shape[1])]))
    other_lens = target.upload(np.maximum(workload.kv_lens[::-1] // 3, workload.q_lens).astype(np.int32))
    true_lens = rig.copies[0]["kv_lens"]
    for tensors in rig.copies:
        tensors |= {"page_table": target.clone(page_table), "kv_lens": target.clone(other_lens)}
    calls = rig.calls(dispatcher)
    with target.measuring():
        calls[0]()
    replay = stopwatch.record(calls)
    replay(1)
    for tensors in rig.copies:
        target.copy(tensors["kv_lens"].data_ptr(), true_lens.data_ptr(), bytes_of(true_lens))
        target.fill(tensors["out"], NAN_BYTE)
    time_us = median(replay(PASSES))
    for tensors in (rig.copies[0], rig.copies[-1]):
        rig.checker.check(target.download(tensors["out"]))
    return time_us


@click.command(cls=Script, help=__doc__)
@target_option
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--prefill", is_flag=True, help="Prefill, chunks and mixed batches.")
@click.option("--count", type=click.IntRange(1), default=20, show_default=True, help="Shapes to draw.")
@click.option("--megabytes", type=click.IntRange(1), default=400, show_default=True, help="About the largest cache.")
@db_option
@json_option
def main(
    target: str | None, seed: int, prefill: bool, count: int, megabytes: int, db: Path | None, as_json: bool
) -> None:
    place, source, rng = open_target(target), Tuned(db), np.random.default_rng(seed)
    workloads = [(draw_prefill if prefill else draw)(rng, number, megabytes * 1e6) for number in range(count)]
    dispatcher, stopwatch, report = Dispatcher.over(source), Stopwatch(place), Report(place, as_json)
    served = [] if prefill else map(as_the_host_sees, workloads[1::2])
    fill_cache(dispatcher.programs([*workloads, *served], place.device), place.device)
    comparison = Comparison(dispatcher, place, [peer for name, peer in installed_peers().items() if name in PEERS])

    def measure(workload: Workload, served: bool) -> Figures:
        row = comparison.row(workload)
        figures: Figures = {"mode": "served" if served else "fitted", "time_us": row.time_us}
        if served:
            figures |= {"time_us": time_as_served(dispatcher, place, stopwatch, workload), "fitted_us": row.time_us}
        if row.best_peer:
            peer_us = row.peers[row.best_peer]
            figures |= {"best_peer": row.best_peer, "peer_us": peer_us, "speedup": peer_us / figures["time_us"]}
        return figures | {"fitted": row.to_json(), "workload": workload.to_json()}

    for number, workload in enumerate(workloads):
        report.add(workload.name, partial(measure, workload, served=number % 2 == 1 and not prefill))
    report.finish(
        speedup=report.mean("speedup"),
        fitted=report.mean("speedup", lambda row: row["mode"] == "fitted"),
        served=report.mean("speedup", lambda row: row["mode"] == "served"),
    )


if __name__ == "__main__":
    main()
