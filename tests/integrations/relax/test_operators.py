import logging
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from integrations.relax.browser import WEB
from integrations.relax.machines import LazyLibrary, launched, machine_for, needs_linker, run
from places import named, on
from runtime.examples import default, plant
from tvm import relax, tirx

import attn_tune as at
from attn_tune.integrations.relax import UseTunedAttention, rewrite
from attn_tune.integrations.relax.web import TunedElsewhere
from attn_tune.kernels.families import FAMILIES
from attn_tune.problem.call import Call
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import indptr
from attn_tune.problem.workload import Workload
from attn_tune.runtime.sources import Pinned, Tuned
from attn_tune.runtime.table import Choice
from attn_tune.space.config import Config
from attn_tune.space.device import Device
from attn_tune.targets import open_target


def module_of(operator, parameters, **attributes):
    """`parameters` are shapes and dtypes. A size that is text is symbolic."""
    sizes, builder = {}, relax.BlockBuilder()
    given = [
        relax.Var(
            f"x{i}",
            relax.TensorType(
                [sizes.setdefault(x, tirx.Var(x, "int64")) if isinstance(x, str) else x for x in shape], dtype
            ),
        )
        for i, (shape, dtype) in enumerate(parameters)
    ]
    if scale := attributes.get("scale"):
        attributes["scale"] = tirx.FloatImm("float32", scale)
    if window := attributes.get("window_size"):
        attributes["window_size"] = tirx.IntImm("int32", window)
    with builder.function("main", given):
        with builder.dataflow():
            out = builder.emit_output(operator(*given, **attributes))
        builder.emit_func_output(out)
    return builder.get()


def dense(batch="b", q_len="n", kv_len="m", heads=4, dim=32, dtype="float16", more=(), **attributes):
    shapes = (batch, q_len, heads, dim), (batch, kv_len, 2, dim), (batch, kv_len, 2, 16)
    return module_of(relax.op.nn.attention, [*((shape, dtype) for shape in shapes), *more], **attributes)


def random_qkv(batch, q_len, kv_len, dtype="float16"):
    rng, shapes = np.random.default_rng(q_len), ((q_len, 4, 32), (kv_len, 2, 32), (kv_len, 2, 16))
    return [rng.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def check(out, q, k, v, bias=0.0, scale=None, causal_mask=None, window_size=None):
    """The operator's rules as a dense mask, the way TVM's own documentation draws them."""
    extra = k.shape[1] - q.shape[1]
    first = {None: extra, "TopLeft": 0, "BottomRight": abs(extra)}[causal_mask]
    distance = first + np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
    visible = ((distance >= 0) | (causal_mask is None)) & (abs(distance) < (window_size or np.inf))
    mask = np.where(visible, bias, -np.inf).astype(np.float32)
    Checker(Call("dense", {"q": q, "k": k, "v": v, "mask": mask}, {"scale": scale})).check(out)


LENGTHS = [(2, 1, 700), (3, 5, 37), (1, 40, 40), (1, 70, 9), (1, 200, 330), (0, 3, 3), (2, 3, 0)]


BOTTOM_RIGHT, TOP_LEFT = {"causal_mask": "BottomRight", "scale": 0.3}, {"causal_mask": "TopLeft", "window_size": 20}


@pytest.mark.parametrize(
    ("place", "attributes"),
    [
        *(named(name, BOTTOM_RIGHT) for name in ("cpu", "gpu", "browser")),
        *(named(name, TOP_LEFT) for name in ("cpu", "emulator-wgmma", "gpu", "browser")),
    ],
    indirect=["place"],
)
def test_symbolic_lengths(place, attributes):
    main = machine_for(dense(**attributes), place)["main"]
    for lengths in LENGTHS:
        qkv = random_qkv(*lengths)
        check(run(main, place, *qkv).numpy(), *qkv, **attributes)


@on("cpu", "gpu", "browser")
@pytest.mark.parametrize(
    ("lengths", "attributes"),
    [
        ((2, 1, 90), {"causal_mask": "BottomRight", "window_size": 33}),
        ((2, 1, 90), {"causal_mask": "TopLeft"}),
        ((1, 9, 30), {"window_size": 4}),
        ((1, 9, 4), {"causal_mask": "BottomRight", "window_size": 7}),
    ],
)
def test_fixed_lengths(place, lengths, attributes):
    qkv, module = random_qkv(*lengths, "float32"), dense(*lengths, dtype="float32", **attributes)
    check(run(machine_for(module, place)["main"], place, *qkv).numpy(), *qkv, **attributes)


@pytest.mark.parametrize(
    ("place", "dtype"),
    [named("cpu", "bfloat16"), named("gpu", "bfloat16"), named("browser", "float16")],  # TVM's script has no bfloat16
    indirect=["place"],
)
def test_bias_broadcasts(place, dtype):
    module = dense(q_len=6, dtype=dtype, more=[((1, 4, 1, "m"), "float32")])
    qkv, bias = random_qkv(2, 6, 50, dtype), np.random.default_rng(0).normal(0, 2, (1, 4, 1, 50)).astype("f4")
    check(run(machine_for(module, place)["main"], place, *qkv, bias).numpy(), *qkv, bias)


@on("cpu", "gpu", "browser")
@pytest.mark.parametrize("attributes", [{"causal_mask": "BottomRight", "window_size": 25}, {"causal_mask": "TopLeft"}])
def test_variable_lengths(place, attributes):
    q_lens, kv_lens = [3, 0, 20, 1, 7], [50, 4, 20, 300, 2]
    q, k, v = random_qkv(1, sum(q_lens), sum(kv_lens))
    floats = [((1, "n", 4, 32), "float16"), ((1, "m", 2, 32), "float16"), ((1, "m", 2, 16), "float16")]
    module = module_of(relax.op.nn.attention_var_len, floats + [(("s",), "int32"), ((), "int32")] * 2, **attributes)
    starts = [indptr(np.array(lengths)) for lengths in (q_lens, kv_lens)]
    indices = starts[0], np.array(20, np.int32), starts[1], np.array(300, np.int32)
    out = run(machine_for(module, place)["main"], place, q, k, v, *indices).numpy()
    for b in np.flatnonzero(q_lens):
        rows, keys = (np.s_[:, start[b] : start[b + 1]] for start in starts)
        check(out[rows], q[rows], k[keys], v[keys], **attributes)


class ByLength(Pinned):
    """Stands for a database in which each family has won somewhere."""

    def choose(self, spec, shape, device):
        family = "simt" if spec.decode else "mma" if shape.max_q_len < 100 else "wgmma"
        knobs = FAMILIES[family].default(spec, shape, device).knobs
        other = {"keys": 64} if family == "wgmma" and shape.batch > 1 else {}  # two sets of tensor maps in one function
        return Choice(Config.of(family, knobs | other), "exact", "")


@on("emulator")
def test_each_call_takes_its_own_kernel_and_each_stream_its_own_scratch(place):
    module = rewrite(dense(causal_mask="BottomRight"), LazyLibrary(place.target, ByLength(place.target)))
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]

    def launches(q_len, stream):
        launched.clear()
        with tvm_ffi.use_raw_stream(tvm.cpu(), stream):
            qkv = random_qkv(1, q_len, 1100)
            check(run(main, place, *qkv).numpy(), *qkv, causal_mask="BottomRight")
        marks = {"wgmma": "wgmma", "mma": "ldmatrix", "simt": "exp2"}
        return [next((name for name, mark in marks.items() if mark in x), "scratch") for x in launched]

    assert launches(1, 16) == ["scratch", "simt"]
    assert launches(2, 16) == ["mma"]
    assert launches(300, 32) == ["scratch", "wgmma"]
    assert launches(1, 16) == ["simt"]


ROW = {"q_heads": 4, "kv_heads": 2, "head_dim": 32, "v_dim": 16, "layout": "dense", "causal": True}
TUNED = Workload.from_json(ROW | {"name": "tuned", "batch": [{"q_len": 9, "kv_len": 30}]})


@pytest.mark.parametrize("lengths", [(1, 9, 30), ("b", "n", "m")])
def test_winners_are_used(lengths):
    target = open_target("cpu")
    plant(TUNED, winner := default(TUNED, partition_keys=512), target.device)
    rewrite(dense(*lengths, causal_mask="BottomRight"), library := LazyLibrary(target, Tuned(None)))
    assert winner != default(TUNED)
    assert [route.config for route in library.programs[0].routes if route.shape == TUNED.shape] == [winner]


@needs_linker
def test_an_exported_module_runs_without_attn_tune(tmp_path):
    with tvm.target.Target("llvm") as target:
        module = tvm.transform.Sequential([UseTunedAttention(), relax.get_pipeline("zero")])(dense(2, 6, 50))
    tvm.compile(module, target).export_library(str(tmp_path / "model.so"))
    np.savez(tmp_path / "qkv.npz", *(qkv := random_qkv(2, 6, 50)))
    program = """if True:
        import sys, numpy, tvm.relax
        machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("./model.so"), tvm.cpu())
        numpy.save("out", machine["main"](*map(tvm.runtime.tensor, numpy.load("qkv.npz").values())).numpy())
        assert "attn_tune" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    check(np.load(tmp_path / "out.npy"), *qkv)


@pytest.mark.parametrize("subgroups", [False, True])
def test_a_module_for_browsers_has_webassembly_with_the_kernels_wgsl(subgroups, tmp_path):
    """Linking it, and so the tests in a browser, need Emscripten."""
    objects, target = [], tvm.target.Target(WEB | {"supports_subgroups": subgroups})
    executable = tvm.compile(UseTunedAttention(target)(dense(2, 1, 50)), target)
    executable.export_library(
        tmp_path / "model.wasm", fcompile=lambda _, files: objects.extend(Path(x).read_bytes() for x in files)
    )
    (ours,) = (code for code in objects if b"@compute" in code)
    assert ours.startswith(b"\0asm")
    assert (b"subgroupShuffle" in ours) == subgroups
    # A browser rejects a barrier under a condition that comes from a buffer which may be written.
    assert set(re.findall(rb"var<storage, read_write> (\w+)_words", ours)) == {b"out", b"no_lse", b"partials"}


def test_a_module_for_browsers_takes_the_winners_of_a_tuned_adapter():
    adapter, source = Device("webgpu", "tuned", "wgsl", 64, 1, 2**14), TunedElsewhere(None)
    plant(TUNED, winner := default(TUNED, adapter, partition_keys=512), adapter)
    device = source.device_of(tvm.target.Target(WEB))
    assert winner != default(TUNED, device)
    assert (device.units, source.choose(TUNED.spec, TUNED.shape, device).config) == (64, winner)


def test_cuda_graphs_leave_the_call_out():
    """With fixed sizes, between operators that are captured."""

    def layer(q, k, v):
        return relax.op.abs(relax.op.abs(relax.op.abs(relax.op.nn.attention(*map(relax.op.abs, (q, k, v))))))

    module = rewrite(module_of(layer, [((1, 4, 2, 32), "float32")] * 3), LazyLibrary(open_target("cpu")))
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}), tvm.target.Target("llvm"):
        lowered = relax.get_pipeline("default_build")(module)
    captured = [function.script() for name, function in lowered.functions_items() if "capture" in name.name_hint]
    assert captured and not any("lazy_" in text for text in captured)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dim": 20}, "multiple of 8"),
        ({"heads": "h"}, "q_heads is symbolic"),
        ({"dtype": "float64"}, "float64"),
        ({"causal_mask": "Diagonal"}, "Diagonal"),
    ],
)
def test_what_has_no_kernel_is_left_to_tvm(changes, cause, caplog):
    module = dense(**changes)
    with caplog.at_level(logging.WARNING, "attn_tune"):
        tvm.ir.assert_structural_equal(UseTunedAttention("llvm")(module), module)
    assert cause in caplog.text


def test_bad_arguments(tmp_path):
    (tmp_path / "other.db").write_text("not a database")
    causes = {
        "needs a target": {},
        "vulkan": {"target": "vulkan"},
        "riscv64": {"target": {"kind": "llvm", "mtriple": "riscv64-linux-gnu"}},
        "wasm32 host": {"target": "webgpu"},
        "max_num_threads is 64": {"target": WEB | {"max_num_threads": 64}},
        "other.db": {"target": "llvm", "db": tmp_path / "other.db"},
    }
    for cause, arguments in causes.items():
        with pytest.raises(at.AttnTuneError, match=cause):
            UseTunedAttention(**arguments)(dense())


@on("cpu")
def test_offsets_outside_the_tensors_fail_the_call(place):
    floats = [((1, "n", 4, 32), "float16"), ((1, "m", 2, 32), "float16"), ((1, "m", 2, 16), "float16")]
    module = module_of(
        relax.op.nn.attention_var_len, floats + [(("s",), "int32"), ((), "int32")] * 2, causal_mask="TopLeft"
    )
    starts, most = np.array([0, 5], np.int32), np.array(5, np.int32)
    with pytest.raises(ValueError, match="outside its array"):
        run(machine_for(module, place)["main"], place, *random_qkv(1, 5, 5), starts, most, starts + 1, most)
