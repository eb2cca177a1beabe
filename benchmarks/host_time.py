"""Host microseconds per eager call with PyTorch tensors, beside scaled_dot_product_attention.

The inputs are tiny and the bursts short, so that on a GPU neither the device nor a full launch queue holds the host up.
On the CPU a call includes its kernel.
"""

import time
from collections.abc import Callable
from functools import partial

import click
import torch
from harness import Figures, Report, Script
from torch.nn.functional import scaled_dot_product_attention

import attn_tune as at
from attn_tune.commands.options import json_option, target_option
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs
from attn_tune.problem.workload import Workload
from attn_tune.targets import open_target
from attn_tune.targets.target import Target

BURST = 200  # calls; CUDA's launch queue holds about 1,000
TINY = {"q_heads": 8, "kv_heads": 8, "head_dim": 64, "batch": [{"q_len": 1, "kv_len": 16}]}


def host_us(call: Callable[[], object], target: Target, repeats: int) -> float:
    """The best of the bursts."""

    def burst() -> float:
        target.synchronize()
        start = time.perf_counter()
        for _ in range(BURST):
            call()
        return (time.perf_counter() - start) / BURST * 1e6

    return min(burst() for _ in range(repeats))


def inputs_of(layout: str, target: Target) -> tuple[dict[str, torch.Tensor], Checker]:
    call = make_inputs(Workload.from_json(TINY | {"layout": layout}), poison=False)
    device = "cpu" if target.is_host else "cuda"
    return {name: torch.from_numpy(array).to(device) for name, array in call.arrays.items()}, Checker(call)


def measure_ours(layout: str, target: Target, repeats: int) -> Figures:
    tensors, checker = inputs_of(layout, target)
    names = ("q", "k", "v", "page_table", "kv_lens") if layout == "paged" else ("q", "k", "v")
    attend: Callable[..., torch.Tensor] = at.paged_attention if layout == "paged" else at.attention
    call = partial(attend, *(tensors[name] for name in names))
    calls = {"with_out_us": partial(call, out=torch.zeros_like(tensors["q"])), "without_out_us": call}
    for each in calls.values():
        checker.check(each().cpu().numpy())
    return {name: host_us(each, target, repeats) for name, each in calls.items()}


def measure_pytorch(target: Target, repeats: int) -> Figures:
    tensors, checker = inputs_of("dense", target)
    call = partial(scaled_dot_product_attention, *(tensors[name].transpose(1, 2) for name in "qkv"))
    checker.check(call().transpose(1, 2).contiguous().cpu().numpy())
    return {"without_out_us": host_us(call, target, repeats)}


@click.command(cls=Script, help=__doc__)
@target_option
@click.option("--repeats", type=click.IntRange(1), default=25, show_default=True, help=f"Bursts of {BURST} calls.")
@json_option
def main(target: str | None, repeats: int, as_json: bool) -> None:
    place = open_target(target)
    report = Report(place, as_json)
    report.add("paged_attention", partial(measure_ours, "paged", place, repeats))
    report.add("attention", partial(measure_ours, "dense", place, repeats))
    report.add("scaled_dot_product_attention", partial(measure_pytorch, place, repeats))
    report.finish()


if __name__ == "__main__":
    main()
