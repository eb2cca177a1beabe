"""TVM's own cache with our kernels, beside a plain record of each sequence's keys and values."""

import itertools
import logging
import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
import tvm
from integrations.relax.browser import WEB, Browser
from integrations.relax.machines import LazyLibrary, OneBuild, global_function, machine_for, tvm_target, upload
from places import on
from tvm import relax
from tvm.relax.frontend.nn.llm import kv_cache
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode
from tvm_ffi import Shape

from attn_tune import Rope
from attn_tune.integrations.relax import UseTunedAttention, rewrite
from attn_tune.integrations.relax.rope import rope_of_kernel
from attn_tune.kernels.signatures.tvm_cache_steps import CacheSplit
from attn_tune.problem.call import Call
from attn_tune.problem.reference import attend_all, rotate
from attn_tune.targets import open_target

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
SCALINGS = {None: {}, "llama3": LLAMA3, "gptj": {}, "yarn": YARN}
LAYER_WINDOW, TOLERANCE = 24, 4e-3


@dataclass(frozen=True)
class Model:
    kinds: tuple[str, ...] = ("mha",)
    mode: RopeMode = RopeMode.NORMAL
    scaling: str | None = None
    slides: bool = False
    q_heads: int = 4
    kv_heads: int = 2
    dim: int = 32
    v_dim: int = 32
    rotary_dim: int = 32

    @property
    def rope(self):
        rope = Rope(5000.0, rotary_dim=self.rotary_dim, interleaved=self.scaling == "gptj")
        return rope.llama3(8.0, 64) if self.scaling == "llama3" else rope


@cache
def stock_module(model, target, dtype="float16"):
    builder, layers = relax.BlockBuilder(), len(model.kinds)
    scaling = SCALINGS[model.scaling] | {"rope_type": model.scaling} if model.scaling else {}
    heads = layers, model.q_heads, model.kv_heads, model.dim, model.v_dim, 24, 16
    rope = model.mode, 1, 5000, scaling, relax.prim_value(0), model.rotary_dim
    with builder.function("create", []):
        sizes = 8, 2048, 512, 16, int(model.slides), relax.ShapeExpr([0, layers])
        made = kv_cache.TIRPagedKVCache(
            list(model.kinds),
            *sizes,
            *heads,
            *rope,
            False,
            dtype,
            tvm.target.Target(target),
            layer_sliding_window_size=LAYER_WINDOW,
        )
        builder.emit_func_output(made._expr)
    return builder.finalize()


class Served:
    """Keeps unrotated keys and values as [tokens, layers, heads, dim]."""

    def __init__(self, model, place, module=None):
        self.model, self.place, self.rng = model, place, np.random.default_rng(0)
        self.dtype = "float32" if isinstance(place, Browser) else "float16"  # TVM's kernels would need shader-f16
        self._machine = machine_for(module or stock_module(model, str(tvm_target(place)), self.dtype), place)
        self.cache, self.kept = self._machine["create"](), {}

    def do(self, name, *arguments):
        kind = "kv_state" if name.endswith(("sequence", "forward", "popn")) else "attention_kv_cache"
        return global_function(self.place, f"vm.builtin.{kind}_{name}")(self.cache, *arguments)

    def random(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def upload(self, array):
        return upload(self.place, np.ascontiguousarray(array))

    def blank(self, *shape, dtype=None):
        return self.upload(np.full(shape, np.nan, dtype or self.dtype))

    def fork(self, parent, child, length):
        self.do("fork_sequence", parent, child, length)
        self.kept[child] = self.kept[parent][:length]

    def begin(self, lengths, *trees):
        for sequence in lengths.keys() - self.kept.keys():
            self.do("add_sequence", sequence)
            self.kept[sequence] = None
        self.do("begin_forward", Shape(tuple(lengths)), Shape(tuple(lengths.values())), *trees)
        edges = list(itertools.accumulate(lengths.values(), initial=0))
        return {sequence: slice(*pair) for sequence, pair in zip(lengths, itertools.pairwise(edges), strict=True)}

    def keep(self, sequence, rows):
        self.kept[sequence] = rows if self.kept[sequence] is None else np.concatenate([self.kept[sequence], rows])
        return self.kept[sequence]

    def step(self, lengths, trees=None):
        """`trees` has the parents of all of each sequence's uncommitted tokens, the new ones last."""
        model = self.model
        new = trees and [Shape(tuple(x for sequence, count in lengths.items() for x in trees[sequence][-count:]))]
        rows, total = self.begin(lengths, *(new or ())), sum(lengths.values())
        qkv = self.random(total, len(model.kinds), model.q_heads + 2 * model.kv_heads, model.dim)
        outs = [self.blank(total, model.q_heads, model.dim) for _ in model.kinds]
        for layer, out in enumerate(outs):
            self.do("attention_with_fused_qkv", layer, 0.2 / (1 + layer), self.upload(qkv[:, layer]), out)
        self.do("end_forward")
        for sequence, own in rows.items():
            kept = self.keep(sequence, qkv[own, :, model.q_heads :])
            sees, positions = ancestry(len(kept), trees[sequence] if trees else [])
            for layer, kind in enumerate(model.kinds):
                q, (k, v) = qkv[own, layer, : model.q_heads], np.split(kept[:, layer], 2, axis=1)
                if model.mode != RopeMode.NONE:
                    q, k = (rotate(x, positions[-len(x) :, None, None], model.rope) for x in (q, k))
                window = LAYER_WINDOW if kind == "mha_sliding" else None
                check(outs[layer].numpy()[own], q, k, v, sees[-len(q) :], scale=0.2 / (1 + layer), window=window)


def ancestry(length, parents):
    """Which keys each token sees, and the tokens' positions, when the last ones form a tree."""
    sees, first = np.tri(length, dtype=bool), length - len(parents)
    for node, parent in enumerate(parents, first):
        sees[node, first:node] = sees[first + parent, first:node] if parent >= 0 else False
    return sees, sees.sum(axis=1) - 1


def check(out, q, k, v, sees, lse=None, **options):
    expected, expected_lse = attend_all(
        Call("dense", {"q": q[None], "k": k[None], "v": v[None], "mask": sees}, options)
    )
    np.testing.assert_allclose(out, expected[0], atol=TOLERANCE)
    if lse is not None:
        np.testing.assert_allclose(lse * math.log(2), expected_lse[0], atol=TOLERANCE)


LAYERED = Model(("mha", "mha"), scaling="llama3")


@on("cpu", "emulator-wgmma", "gpu", "browser")
def test_prefill_decode_and_forks(place):
    served = Served(LAYERED, place)
    for lengths in ({0: 300, 1: 1, 2: 16}, {0: 1, 1: 1, 2: 1}, {2: 5, 0: 5}):
        served.step(lengths)
    served.fork(0, 3, 290)
    served.fork(0, 4, 32)
    served.step({0: 3, 3: 3, 4: 3, 1: 3})
    served.fork(3, 5, 293)
    served.step({0: 1, 3: 1, 5: 1, 4: 1, 2: 1})


@on("cpu", "emulator-mma", "gpu")
def test_token_trees(place):
    served = Served(LAYERED, place)
    served.step({0: 21, 1: 40})
    served.step({0: 5, 1: 3}, {0: [-1, 0, 0, 1, 2], 1: [-1, -1, 0]})
    served.do("commit_accepted_token_tree_nodes", Shape((0, 1)), Shape((4, 1)))
    served.kept = {0: served.kept[0][[*range(21), 21, 23, 25]], 1: served.kept[1][[*range(40), 41]]}
    served.step({0: 5, 1: 3}, {0: [-1, 0, 0, 1, 2], 1: [-1, -1, 0]})
    served.step({0: 2, 1: 4}, {0: [-1, 0, 0, 1, 2, 3, 4], 1: [-1, -1, 0, 1, 2, 2, 4]})


@on("cpu", "gpu")
def test_sliding_layers(place):
    """TVM applies no window among a step's own tokens, so steps are no longer than it."""
    served = Served(Model(("mha_sliding", "mha"), scaling="gptj", rotary_dim=16), place)
    for lengths in ({0: 24, 1: 3}, {0: 24, 1: 24}, {0: 1, 1: 1}, {0: 7, 1: 2}, {0: 1, 1: 1}):
        served.step(lengths)


@on("cpu", "emulator-mma", "emulator-wgmma", "gpu")
def test_window_with_sinks_and_inline_rope(place):
    served, windows = (
        Served(Model(mode=RopeMode.INLINE, scaling="llama3", slides=True), place),
        {0: (40, 3), 1: (25, 0)},
    )
    for sequence, sizes in windows.items():
        served.do("add_sequence", sequence)
        served.do("enable_sliding_window_for_seq", sequence, *sizes)
        served.kept[sequence] = None
    for lengths in ({0: 37, 1: 30}, {0: 9, 1: 9}, {0: 1, 1: 1}, {0: 22, 1: 22}, {0: 1, 1: 1}, {0: 5, 1: 5}):
        served.step(lengths)
        for sequence, (window, sinks) in windows.items():
            kept = served.kept[sequence]
            served.kept[sequence] = np.delete(kept, range(sinks, sinks + len(kept) - window), axis=0)


def latent_module(model, place):
    """TVM has MLA for GPUs only. Of those kernels, the one that the pass leaves is not called here."""
    if tvm_target(place).kind.name != "llvm":
        return None
    module = stock_module(model, "cuda").clone()
    for name in module.get_global_vars():
        if "copy_single_page" in name.name_hint or "compact" in name.name_hint:
            module[name] = kv_cache._compact_kv_copy_cpu(1, 8, "float16").with_attr("global_symbol", name.name_hint)
    return module


@on("cpu", "gpu", "browser")
def test_latent_attention(place):
    model = Model(("mla",), RopeMode.NONE, q_heads=8, kv_heads=1, dim=80, v_dim=64)
    served = Served(model, place, latent_module(model, place))
    for lengths in ({0: 45, 1: 2}, {0: 1, 1: 1}):
        rows, total = served.begin(lengths), sum(lengths.values())
        latents, (q, k, v) = served.random(total, 80), (served.random(total, 8, width) for width in (24, 24, 16))
        served.do("append_mla_kv", 0, served.upload(latents))
        kept = {sequence: served.keep(sequence, latents[own, None]) for sequence, own in rows.items()}
        if total == len(lengths):
            q, out, lse = served.random(total, 8, 80), served.blank(total, 8, 64), served.blank(total, 8, dtype="f4")
            served.do("cross_attention", 0, 0.1, served.upload(q), out, lse)
            for sequence, own in rows.items():
                keys = kept[sequence]
                check(out.numpy()[own], q[own], keys, keys[..., :64], np.True_, lse.numpy()[own], scale=0.1)
        else:
            other, parts = [served.random(total, 8, width) for width in (24, 16)], []
            for keys in ((k, v), other):
                parts += [served.blank(total, 8, 16), served.blank(total, 8, dtype="f4")]
                served.do("self_attention", 0, 0.1, *map(served.upload, (q, *keys)), *parts[-2:])
            served.do("merge_attn_output_inplace", *parts)
            out, lse = parts[:2]
            for own in rows.values():
                both = [np.concatenate([first[own], second[own]]) for first, second in zip((k, v), other, strict=True)]
                sees = np.tile(np.tri(len(q[own]), dtype=bool), 2)
                check(out.numpy()[own], q[own], *both, sees, lse.numpy()[own], scale=0.1)
        served.do("end_forward")


def swapped(model):
    library = LazyLibrary(target := open_target("cpu"), OneBuild(target, "cpu"))
    return rewrite(stock_module(model, "llvm"), library), library.programs


def test_only_the_copying_kernels_remain_and_a_second_pass_changes_nothing():
    module, _ = swapped(LAYERED)
    names = sorted(name.name_hint.removeprefix("tir_kv_cache_") for name in module.get_global_vars())
    assert names == ["compact_kv_copy_cpu", "copy_single_page_cpu", "create", "debug_get_kv", "transpose_append_mla"]
    tvm.ir.assert_structural_equal(rewrite(module, LazyLibrary(open_target("cpu"))), module)


def test_a_scaling_that_is_no_rotation_stays_with_tvm(caplog):
    model = Model(scaling="yarn")
    _, programs = swapped(model)
    assert programs and not any(isinstance(program, CacheSplit) for program in programs)
    with caplog.at_level(logging.WARNING, "attn_tune"):
        assert swapped(replace(model, mode=RopeMode.INLINE))[1] == []
    assert "not a plain rotation" in caplog.text


def test_sliding_layers_stay_with_tvm_in_a_browser(caplog):
    module = stock_module(Model(("mha_sliding", "mha"), scaling="gptj", rotary_dim=16), "llvm")
    with caplog.at_level(logging.WARNING, "attn_tune"):
        tvm.ir.assert_structural_equal(UseTunedAttention(WEB)(module), module)
    assert "page lists" in caplog.text


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_frequencies_are_found_to_float32_precision(dtype):
    scaling = LLAMA3 | {"rope_type": "llama3", "original_max_position_embeddings": 8192}
    found = rope_of_kernel(kv_cache.llama_rope_with_position_map(5e5, 0.3, 128, 2, 1, dtype, scaling, 96))
    expected = Rope(5e5, rotary_dim=96).llama3(8.0, 8192).table() * 0.3
    np.testing.assert_allclose(found.table(), expected, rtol=2e-6, atol=1e-9)
