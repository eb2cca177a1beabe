"""What the Relax pass gives, in device time.

`operator` rows are Llama-2-7B's R.nn.attention through a compiled function, with fixed and with symbolic lengths,
beside the direct call. `cache` rows are one Llama-3-8B layer's attention_with_fused_qkv, which also splits, rotates and
appends, beside the same cache with TVM's own kernels. A pass goes through all the layers.
"""

import fnmatch
from collections.abc import Callable
from functools import cache, partial
from statistics import median
from typing import Any

import click
import numpy as np
import tvm
from harness import Figures, Report, Script
from tvm import relax, tirx
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode, TIRPagedKVCache
from tvm_ffi import Shape

import attn_tune as at
from attn_tune.bench.compare import FEWEST_COPIES, SLOW_PASSES
from attn_tune.commands.options import json_option, target_option
from attn_tune.integrations.relax import UseTunedAttention
from attn_tune.measure.rig import Rig, copy_count
from attn_tune.measure.stopwatch import PASSES, Stopwatch
from attn_tune.problem.call import Call
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs
from attn_tune.problem.workload import Workload
from attn_tune.targets import open_target
from attn_tune.targets.target import Target

LLAMA2 = {"q_heads": 32, "kv_heads": 32, "head_dim": 128}
LLAMA3 = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}
LAYERS, ROPE = 32, at.Rope(base=500000.0)
STOCK_TOLERANCE = 0.02  # its angles are float32; a lost key or a wrong position is off by more
# Sequences, and the queries and keys of each.
OPERATOR_ROWS = {"prefill": (1, 1001, 1001), "decode": (1, 1, 1002)}
CACHE_ROWS = {
    "decode": [(1, 1, 1024), (1, 1, 8192), (8, 1, 2048), (64, 1, 512)],
    "prefill": [(1, 1024, 1024), (1, 4096, 4096), (8, 256, 256), (1, 512, 4096)],
}


def workload_of(heads: dict[str, int], layout: str, count: int, q_len: int, kv_len: int) -> Workload:
    batch = [{"count": count, "q_len": q_len, "kv_len": kv_len}]
    return Workload.from_json(heads | {"name": layout, "layout": layout, "causal": True, "batch": batch})


def compiled(target: Target, build: Callable[[tvm.target.Target], tvm.IRModule], ours: bool) -> Any:
    tvm_target = tvm.target.Target.from_device(target.ffi_device)
    module = UseTunedAttention(tvm_target)(build(tvm_target)) if ours else build(tvm_target)
    return relax.VirtualMachine(tvm.compile(module, tvm_target), target.ffi_device)


@cache
def operator_machine(target: Target, lengths: tuple[int, int] | None) -> Any:
    def build(_: tvm.target.Target) -> tvm.IRModule:
        builder, (q_len, kv_len) = relax.BlockBuilder(), lengths or (tirx.Var(name, "int64") for name in "nm")
        sizes = (q_len, LLAMA2["q_heads"]), *[(kv_len, LLAMA2["kv_heads"])] * 2
        qkv = [relax.Var("x", relax.TensorType((1, *size, LLAMA2["head_dim"]), "float16")) for size in sizes]
        with builder.function("main", qkv):
            builder.emit_func_output(relax.op.nn.attention(*qkv, causal_mask="BottomRight"))
        return builder.get()

    return compiled(target, build, ours=True)


def measure_operator(lengths: tuple[int, int, int], symbolic: bool, target: Target, stopwatch: Stopwatch) -> Figures:
    workload, dispatcher = workload_of(LLAMA2, "dense", *lengths), at.Dispatcher()
    rig = Rig(workload, target, copy_count(workload, FEWEST_COPIES))
    main, outs = operator_machine(target, None if symbolic else lengths[1:])["main"], {}

    def call(number: int) -> None:
        """Each copy has an output of its own, as in the direct call."""
        outs.pop(number, None)
        outs[number] = main(*(rig.copies[number][name] for name in "qkv"))

    rig.check(dispatcher)
    contenders = {"time_us": [partial(call, i) for i in range(len(rig.copies))], "direct_us": rig.calls(dispatcher)}
    with target.measuring():
        for run in (*contenders["time_us"], *contenders["direct_us"]):
            run()
    rig.checker.check(target.download(outs[0]))
    replays = {name: stopwatch.record(calls) for name, calls in contenders.items()}
    rounds = [{name: median(replay(PASSES)) for name, replay in replays.items()} for _ in range(3)]
    times = {name: median(each[name] for each in rounds) for name in replays}
    return times | {"over_direct": times["time_us"] / times["direct_us"]}


@cache
def cache_machine(target: Target, ours: bool) -> Any:
    def build(tvm_target: tvm.target.Target) -> tvm.IRModule:
        builder, sizes = relax.BlockBuilder(), [tirx.Var(name, "int64") for name in ("batch", "keys", "chunk")]
        layers, width = (relax.ShapeExpr([0, LAYERS]), LAYERS), LLAMA3["head_dim"]
        heads = LLAMA3["q_heads"], LLAMA3["kv_heads"], width, width, 0, 0
        rope = RopeMode.NORMAL, 1, ROPE.base, {}, relax.prim_value(0), width
        with builder.function("create", [relax.Var("sizes", relax.ShapeType(sizes))]):
            made = TIRPagedKVCache("mha", *sizes, 16, 0, *layers, *heads, *rope, False, "float16", tvm_target)
            builder.emit_func_output(made._expr)
        return builder.finalize()

    return compiled(target, build, ours)


def run_cache(call: Call, ours: bool, target: Target, stopwatch: Stopwatch) -> tuple[np.ndarray, float]:
    """Caches each sequence's earlier keys, then times the step. Every layer holds the same."""
    add, begin, end = (
        tvm.get_global_func(f"vm.builtin.kv_state_{name}") for name in ("add_sequence", "begin_forward", "end_forward")
    )
    attend = tvm.get_global_func("vm.builtin.attention_kv_cache_attention_with_fused_qkv")
    count, kv_len, q_len = len(call.kv_lens), int(call.kv_lens[0]), int(call.q_starts[1])
    keys = np.concatenate([call.arrays["k"], call.arrays["v"]], axis=1)
    keys = keys.reshape(count, kv_len, *keys.shape[1:])

    def step(sequences: list[int], q: np.ndarray, own_keys: np.ndarray) -> tuple[list[Callable[[], object]], Any]:
        begin(made, Shape(sequences), Shape([len(q) // len(sequences)] * len(sequences)))
        qkv, out = target.upload(np.concatenate([q, own_keys], axis=1)), target.empty(q.shape, "float16")
        layers = [partial(attend, made, layer, call.scale, qkv, out) for layer in range(LAYERS)]
        for layer in layers:
            layer()
        target.synchronize()
        return layers, out

    with target.measuring():
        made = cache_machine(target, ours)["create"](Shape([count, count * (kv_len + 16), max(kv_len, len(call.q))]))
        for sequence in range(count):
            add(made, sequence)
            if past := kv_len - q_len:
                step([sequence], np.zeros((past, *call.q.shape[1:]), np.float16), keys[sequence, :past])
                end(made)
        layers, out = step(list(range(count)), call.q, np.concatenate(keys[:, -q_len:]))
    return target.download(out), median(stopwatch.record(layers)(PASSES if ours else SLOW_PASSES))


def measure_cache(lengths: tuple[int, int, int], target: Target, stopwatch: Stopwatch) -> Figures:
    call = make_inputs(workload_of(LLAMA3, "ragged", *lengths)).with_options(rope=ROPE)
    (out, time_us), (stock_out, stock_us) = (run_cache(call, ours, target, stopwatch) for ours in (True, False))
    Checker(call).check(out)
    if not (error := np.abs(stock_out - out).max()) < STOCK_TOLERANCE:
        raise at.WrongResultError(f"TVM's own result is off by {error:.3g}")
    return {"time_us": time_us, "stock_us": stock_us, "speedup": stock_us / time_us}


@click.command(cls=Script, help=__doc__)
@target_option
@click.option("--only", default="*", metavar="GLOB", help="The rows to run, such as 'cache/*'.")
@json_option
def main(target: str | None, only: str, as_json: bool) -> None:
    place = open_target(target)
    stopwatch, report = Stopwatch(place), Report(place, as_json)
    rows = {
        f"operator/{phase}/{kind}": partial(measure_operator, lengths, kind == "symbolic")
        for phase, lengths in OPERATOR_ROWS.items()
        for kind in ("fixed", "symbolic")
    }
    for phase, shapes in CACHE_ROWS.items():
        rows |= {"cache/{}/{}x{}-of-{}".format(phase, *lengths): partial(measure_cache, lengths) for lengths in shapes}
    for name in fnmatch.filter(rows, only):
        report.add(name, partial(rows[name], place, stopwatch))
    phases = {f"{x}_speedup": report.mean("speedup", lambda row, x=x: f"/{x}/" in row["name"]) for x in CACHE_ROWS}
    report.finish(over_direct=report.mean("over_direct"), speedup=report.mean("speedup"), **phases)


if __name__ == "__main__":
    main()
