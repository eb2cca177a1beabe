"""CPU attention beside PyTorch's scaled_dot_product_attention, on the same threads and in one run.

Both get PyTorch tensors and make their own output. PyTorch has the heads first in memory, and the faster of enable_gqa
and heads that were repeated beforehand. attn-tune is timed on the same tensors, and with the tokens first. For decode,
`folded` is PyTorch with each KV head's query heads passed as queries, which it does not do by itself.

A turn calls each copy of the keys and values once, so that no cache holds them. The best turn counts.
"""

import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from functools import partial
from typing import NamedTuple

import click
import numpy as np
import torch
from harness import Figures, Report, Script
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attn_tune as at
from attn_tune.commands.options import json_option
from attn_tune.problem.checker import Checker
from attn_tune.problem.cost import cost_of
from attn_tune.problem.dtypes import FLOATS
from attn_tune.problem.inputs import make_inputs
from attn_tune.problem.workload import Workload
from attn_tune.targets import open_target

Calls = Sequence[Callable[[], object]]
COPIED_BYTES, TURN_OPERATIONS, SMALL_CALLS = 128e6, 2e9, 200
HEADS = {
    "llama3-8b": (32, 8, 128),
    "llama2-7b": (32, 32, 128),
    "llama3-70b": (64, 8, 128),
    "qwen2.5-7b": (28, 4, 128),
    "gemma3-4b": (8, 4, 256),
    "phi3-mini": (32, 32, 96),
    "llama3.2-1b": (32, 8, 64),
    "smollm2-135m": (9, 3, 64),
    "gpt2": (12, 12, 64),
}


class Case(NamedTuple):
    model: str
    batch: int
    q_len: int
    kv_len: int

    def name(self, dtype: str) -> str:
        kind = "prefill" if self.q_len > 1 else "small" if self.batch * self.kv_len <= 128 else "decode"
        return f"{kind}/{self.model}/{self.batch}x{self.q_len}on{self.kv_len}/{dtype}"

    def workload(self, dtype: str) -> Workload:
        heads = dict(zip(("q_heads", "kv_heads", "head_dim"), HEADS[self.model], strict=True))
        batch = [{"count": self.batch, "q_len": self.q_len, "kv_len": self.kv_len}]
        return Workload.from_json(heads | {"layout": "dense", "dtype": dtype, "causal": True, "batch": batch})


DECODE = [
    Case("llama3-8b", 1, 1, 8192),
    Case("llama3-8b", 8, 1, 2048),
    Case("llama3-8b", 32, 1, 256),
    Case("llama2-7b", 1, 1, 1002),
    Case("llama3-70b", 1, 1, 4096),
    Case("qwen2.5-7b", 4, 1, 2048),
    Case("gemma3-4b", 1, 1, 4096),
    Case("smollm2-135m", 1, 1, 4096),
    Case("gpt2", 8, 1, 1024),
]
PREFILL = [
    Case("llama3-8b", 1, 1024, 1024),
    Case("llama3-8b", 4, 128, 128),
    Case("llama3.2-1b", 1, 128, 4096),
    Case("phi3-mini", 1, 512, 512),
    Case("gemma3-4b", 1, 1024, 1024),
    Case("smollm2-135m", 1, 4096, 4096),
    Case("gpt2", 2, 1024, 1024),
]
SMALL = [Case("llama3-8b", 1, 1, 128), Case("gpt2", 1, 1, 128)]


def best_us(contenders: dict[str, Calls], turns: int) -> dict[str, float]:
    """Per call. The contenders take turns."""

    def turn(calls: Calls) -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) * 1e6 / len(calls)

    times = [[turn(calls) for calls in contenders.values()] for _ in range(turns)]
    return dict(zip(contenders, np.min(times, 0).tolist(), strict=True))


def as_torch(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


def pytorch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Callable[[], torch.Tensor]:
    """is_causal aligns to the top left, so fewer queries than keys need a mask, which is made beforehand."""
    q_len, kv_len = q.shape[2], k.shape[2]
    options = {"is_causal": q_len > 1, "enable_gqa": q.shape[1] != k.shape[1]}
    if 1 < q_len < kv_len:
        mask = torch.full((q_len, kv_len), -torch.inf, dtype=q.dtype).triu(kv_len - q_len + 1)
        options |= {"is_causal": False, "attn_mask": mask}
    return partial(sdpa, q, k, v, **options)


def measure(case: Case, dtype: str, turns: int) -> Figures:
    workload, small = case.workload(dtype), case in SMALL
    call, cost, group = make_inputs(workload, poison=False), cost_of(workload), workload.spec.group
    arrays = [call.arrays[name] for name in "qkv"]
    q, k, v = (as_torch(x).transpose(1, 2).contiguous() for x in arrays)
    count = 1 if small else max(round(min(COPIED_BYTES / cost.bytes, TURN_OPERATIONS / cost.operations)), 1)
    copies = [(k.clone(), v.clone()) for _ in range(count)]

    def ours(arrange: Callable[[torch.Tensor], torch.Tensor]) -> Calls:
        return [partial(at.attention, *(arrange(x.transpose(1, 2)) for x in (q, *kv)), causal=True) for kv in copies]

    contenders = {"time": ours(torch.Tensor.detach), "pytorch": [pytorch(q, *kv) for kv in copies]}
    contenders["tokens_first"] = ours(torch.Tensor.contiguous)
    if small:
        contenders["numpy"] = [partial(at.attention, *arrays, causal=True)]
    checker = Checker(call)
    for name in contenders.keys() - {"pytorch"}:
        out = contenders[name][0]()
        checker.check(out if name == "numpy" else out.float().numpy().astype(arrays[0].dtype))
    if group > 1:
        repeated = ([x.repeat_interleave(group, 1) for x in kv] for kv in copies[: -(-count // group)])
        contenders["repeated"] = [pytorch(q, *kv) for kv in repeated]
    if case.q_len == 1:
        contenders["folded"] = [partial(sdpa, q.view(case.batch, -1, group, q.shape[-1]), *kv) for kv in copies]
    us = best_us({name: [*calls] * (SMALL_CALLS if small else 1) for name, calls in contenders.items()}, turns)
    us["pytorch"] = min(us["pytorch"], us.pop("repeated", np.inf))
    gains = {"gain": us["pytorch"] / us["time"], "tokens_first_gain": us["pytorch"] / us["tokens_first"]}
    if "folded" in us:
        gains["gain_over_folded"] = min(us["folded"], us["pytorch"]) / us["time"]
    rates = {"gb_per_s": cost.bytes / us["time"] / 1e3, "gflop_per_s": cost.operations / us["time"] / 1e3}
    return {f"{name}_us": x for name, x in us.items()} | gains | rates


def limits(turns: int) -> Figures:
    """Of the machine, as far as PyTorch reaches them."""
    stream, square = torch.ones(int(COPIED_BYTES)), torch.ones(2048, 2048)
    us = best_us({"read": [stream.sum], "multiply": [partial(torch.mm, square, square)]}, turns)
    rates = {"gb_per_s": stream.nbytes / us["read"] / 1e3, "gflop_per_s": 2 * len(square) ** 3 / us["multiply"] / 1e3}
    return rates | {"threads": str(torch.get_num_threads())}


def is_named(pattern: str, row: Figures) -> bool:
    return fnmatch(row["name"], pattern)


@click.command(cls=Script, help=__doc__)
@click.option("--only", "patterns", multiple=True, default=["*"], metavar="GLOB", help="Such as 'decode/*/float16'.")
@click.option("--turns", type=click.IntRange(1), default=5, show_default=True)
@json_option
def main(patterns: tuple[str, ...], turns: int, as_json: bool) -> None:
    report = Report(open_target("cpu"), as_json)
    rows = {case.name(x): partial(measure, case, x, turns) for case in (*DECODE, *PREFILL, *SMALL) for x in FLOATS}
    for name, figures in ({"limits": partial(limits, turns)} | rows).items():
        if any(fnmatch(name, pattern) for pattern in patterns):
            report.add(name, figures)
    means = {
        f"{kind}/{dtype} {gain}": report.mean(gain, partial(is_named, f"{kind}/*/{dtype}"))
        for kind in ("decode", "prefill")
        for dtype in ("*", *FLOATS)
        for gain in ("gain", "tokens_first_gain", "gain_over_folded")
    }
    report.finish(**means)


if __name__ == "__main__":
    main()
