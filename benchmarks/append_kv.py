"""append_kv, and split_qkv with RoPE into the cache, beside FlashInfer's kernels for the same jobs.

The heads are Llama-3-8B's. Up to 256 tokens are a decode step of as many sequences; more are one prefill.
"""

import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from statistics import median

import click
import numpy as np
import torch
from harness import Figures, Report, Script

import attn_tune as at
from attn_tune.bench.compare import FEWEST_COPIES
from attn_tune.bench.peers.contract import page_lists
from attn_tune.bench.peers.pytorch import keeping_outputs, use_stream
from attn_tune.commands.options import json_option, target_option
from attn_tune.measure.rig import COLD_BYTES, MOST_COPIES
from attn_tune.measure.stopwatch import PASSES, Stopwatch
from attn_tune.problem.reference import rotate
from attn_tune.targets import open_target
from attn_tune.targets.target import Target

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16
ROPE = at.Rope(base=500000.0)
MOST_SEQUENCES, CONTEXT = 256, 4096
ROPE_TOLERANCE = 0.02  # float16 results and float32 angles; a wrong position or pairing is off by about 1

Tensors = dict[str, torch.Tensor]
# Binds a contender to one copy of the inputs. Its launch fills the pages, and returns the rotated queries if any.
Contender = Callable[[Tensors], Callable[[], Sequence[torch.Tensor]]]


class Step:
    """One step's new tokens, where they go in both libraries' terms, and what the cache must then hold."""

    def __init__(self, tokens: int, with_rope: bool) -> None:
        rng = np.random.default_rng(0)
        batch, q_len = (tokens, 1) if tokens <= MOST_SEQUENCES else (1, tokens)
        # The page table lists only the pages that the step writes to; `rows` counts from the first of them.
        past = rng.integers(0, CONTEXT, batch) if q_len == 1 else np.zeros(batch, int)
        sequences, steps = np.divmod(np.arange(tokens), q_len)
        positions, rows = past[sequences] + steps, past[sequences] % PAGE_SIZE + steps
        page_table = rng.permutation(batch * math.ceil(q_len / PAGE_SIZE)).reshape(batch, -1)
        pages = page_table[sequences, rows // PAGE_SIZE]
        page_indptr, page_list, last_page_lens = page_lists(page_table, past % PAGE_SIZE + q_len, PAGE_SIZE)
        indices = {"slots": pages * PAGE_SIZE + rows % PAGE_SIZE, "positions": positions, "sequences": sequences}
        indices |= {"rows": rows, "page_indptr": page_indptr, "page_list": page_list, "last_page_lens": last_page_lens}

        qkv = rng.standard_normal((tokens, Q_HEADS + 2 * KV_HEADS, HEAD_DIM), np.float32).astype(np.float16)
        q, k, v = np.split(qkv, [Q_HEADS, Q_HEADS + KV_HEADS], axis=1)
        empty = np.zeros((page_table.size, KV_HEADS, PAGE_SIZE, HEAD_DIM), np.float16)
        self.arrays = {name: array.astype(np.int32) for name, array in indices.items()}
        self.arrays |= {"k_pages": empty, "v_pages": empty} | ({"qkv": qkv} if with_rope else {"k": k, "v": v})
        self.with_rope, self.tolerance = with_rope, ROPE_TOLERANCE * with_rope

        self.expected = {name: empty.astype(np.float32) for name in ("k_pages", "v_pages")}
        if with_rope:
            self.expected["q"], k = (rotate(x, positions[:, None, None], ROPE) for x in (q, k))
        for name, values in (("k_pages", k), ("v_pages", v)):
            self.expected[name][pages, :, rows % PAGE_SIZE] = values

    def copies(self, target: Target) -> list[Tensors]:
        size = sum(array.nbytes for array in self.arrays.values())
        count = max(min(math.ceil(COLD_BYTES / size), MOST_COPIES), FEWEST_COPIES)
        device = "cpu" if target.is_host else "cuda"
        first = {name: torch.from_numpy(np.ascontiguousarray(x)).to(device) for name, x in self.arrays.items()}
        return [{name: tensor.clone() for name, tensor in first.items()} for _ in range(count)]

    def check(self, results: Tensors) -> None:
        for name, expected in self.expected.items():
            error = np.abs(results[name].cpu().numpy() - expected).max()
            if not error <= self.tolerance:
                raise at.WrongResultError(f"{name} is off by {error:.3g}; {self.tolerance} is allowed")


def our_append(x: Tensors) -> Callable[[], Sequence[torch.Tensor]]:
    def launch() -> list[torch.Tensor]:
        at.append_kv(x["k"], x["v"], x["k_pages"], x["v_pages"], x["slots"], "HND")
        return []

    return launch


def our_split(x: Tensors) -> Callable[[], Sequence[torch.Tensor]]:
    cache = {name: x[name] for name in ("k_pages", "v_pages", "slots", "positions")}
    return partial(at.split_qkv, x["qkv"], Q_HEADS, KV_HEADS, rope=ROPE, kv_layout="HND", **cache)


def flashinfer_contenders(with_rope: bool) -> dict[str, Contender]:
    """With RoPE, both of its kernels: one computes the angles and one reads a table. They rotate in place."""
    import flashinfer

    def append(x: Tensors, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        lists = x["page_list"], x["page_indptr"], x["last_page_lens"]
        flashinfer.append_paged_kv_cache(k, v, x["sequences"], x["rows"], (x["k_pages"], x["v_pages"]), *lists, "HND")
        return []

    def rope_and_append(by_table: bool, x: Tensors) -> Callable[[], Sequence[torch.Tensor]]:
        q, k, v = x["qkv"].split([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)
        turn = partial(flashinfer.apply_rope_pos_ids_inplace, q, k, x["positions"], rope_theta=ROPE.base)
        if by_table:
            if not tables:
                angles = np.arange(max(CONTEXT, len(q)))[:, None] * ROPE.table(HEAD_DIM)
                tables.append(torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)])).float().to(q.device))
            rows = q.flatten(1), k.flatten(1)
            turn = partial(flashinfer.apply_rope_with_cos_sin_cache_inplace, x["positions"], *rows, HEAD_DIM, *tables)

        def launch() -> list[torch.Tensor]:
            turn()
            return [q, *append(x, k, v)]

        return launch

    tables: list[torch.Tensor] = []
    if with_rope:
        return {"flashinfer": partial(rope_and_append, False), "flashinfer_table": partial(rope_and_append, True)}
    return {"flashinfer": lambda x: partial(append, x, x["k"], x["v"])}


def time_us(step: Step, contender: Contender, target: Target, stopwatch: Stopwatch) -> float:
    with target.measuring() as stream:
        if not target.is_host:
            use_stream(stream)
        copies = step.copies(target)
        calls = [keeping_outputs(contender(tensors), itemgetter(0)) for tensors in copies]
        for call in calls:
            call.run()
        step.check(copies[0] | ({"q": calls[0].result()} if step.with_rope else {}))
    return median(stopwatch.record([call.run for call in calls])(PASSES))


def measure(tokens: int, with_rope: bool, target: Target, stopwatch: Stopwatch) -> Figures:
    step = Step(tokens, with_rope)
    ours = time_us(step, our_split if with_rope else our_append, target, stopwatch)
    if target.is_host or importlib.util.find_spec("flashinfer") is None:
        return {"time_us": ours}
    peers, skipped = {}, {}
    for name, contender in flashinfer_contenders(with_rope).items():
        try:
            peers[f"{name}_us"] = time_us(step, contender, target, stopwatch)
        except Exception as error:  # a peer that fails or is wrong has no time
            skipped[f"{name}_skipped"] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    return {"time_us": ours, **peers, **skipped, "speedup": min(peers.values()) / ours if peers else None}


@click.command(cls=Script, help=__doc__)
@target_option
@click.option("--tokens", type=click.IntRange(1), multiple=True, default=(1, 64, 4096), show_default=True)
@json_option
def main(target: str | None, tokens: tuple[int, ...], as_json: bool) -> None:
    place = open_target(target)
    stopwatch, report = Stopwatch(place), Report(place, as_json)
    for job, with_rope in (("append_kv", False), ("split_qkv", True)):
        for count in tokens:
            report.add(f"{job}/{count}", partial(measure, count, with_rope, place, stopwatch))
    report.finish(speedup=report.mean("speedup"))


if __name__ == "__main__":
    main()
