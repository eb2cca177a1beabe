"""Plans the three attention calls: from their arguments to a spec and a shape, and from those to a kernel."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from attn_tune.errors import InputError
from attn_tune.kernels.arguments import attention_arguments
from attn_tune.kernels.families import tiling_of
from attn_tune.kernels.programs import Attention
from attn_tune.problem.dtypes import FLOATS, FP8
from attn_tune.problem.fields import flag, one_of, whole
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.runtime.checks import Tensors, check_are_plain, check_are_tensors, shape_of
from attn_tune.runtime.indices import check_attention_indices
from attn_tune.runtime.libraries import dtype_name, library_of
from attn_tune.runtime.options import (
    OPTION_NAMES,
    SCALES,
    Options,
    Settings,
    cache_scale_constants,
    float32,
    kv_layout_of,
    rope_constants,
    rope_of,
)
from attn_tune.runtime.parts import Part, Prefix, parts_of, reads_prefixes_once
from attn_tune.runtime.plan import Plan, Recipe, Step
from attn_tune.runtime.recording import Count, recorder
from attn_tune.runtime.sources import Source

POSITIONAL = {
    "dense": ("q", "k", "v"),
    "ragged": ("q", "k", "v", "q_indptr", "kv_indptr"),
    "paged": ("q", "k", "v", "page_table", "kv_lens"),
}
PAGE_AXES = {"NHD": "pages, page_size, kv_heads, dim", "HND": "pages, kv_heads, page_size, dim"}
NUMBERS = (
    "causal",
    "scale",
    "window",
    "sink_tokens",
    "softcap",
    "rope",
    "max_q_len",
    "max_kv_len",
    "return_lse",
    "batch_invariant",
)
# What a tensor option needs beside it.
CONDITIONS = {
    "kv_starts": "the dense call, attention",
    "kv_ends": "the dense call, attention",
    "page_indptr": "paged_attention",
    "prefix_indptr": "shared_prefix",
    "mask_lens": "a mask in a ragged or paged call",
    "q_positions": "rope",
    "kv_offsets": "rope",
}


def plan_attention(layout: str, source: Source, tensors: Tensors, settings: Settings) -> Callable[..., Any]:
    names = OPTION_NAMES | ({"k": "k_pages", "v": "v_pages"} if layout == "paged" else {})
    _check_names(layout, tensors, settings, names)
    spec = _spec(layout, tensors, settings, names)
    target = source.target_for(tensors["q"])
    constants = _constants(spec, tensors, settings) | rope_constants(rope_of(settings), spec.head_dim, target)
    prefix = _prefix(spec, tensors, settings)
    arguments = attention_arguments(replace(spec, prefix_part="own") if prefix else spec)
    for name in tensors.keys() - arguments.names:
        raise InputError(f"{name} was given, but it goes only with {CONDITIONS[name]}")
    rows = tuple(tensors["q"].shape[:-1])
    results = {"out": ((*rows, spec.v_dim), spec.dtype)}
    if flag("return_lse", settings.get("return_lse", False)):
        results["lse"] = rows, "float32"
    shape = _shape(spec, tensors, settings, constants.get("window"))
    same_q_lens = "q_indptr" not in tensors
    if not reads_prefixes_once(spec) or tensors.keys() & SCALES.values():  # a scale for each sequence is not shared
        prefix = None

    def step(part: Part) -> Step:
        config = source.serve(part.spec, part.shape, target.device)
        scalars = config.knobs | part.scalars
        tiling, one_query_each = tiling_of(part.spec, target.device, config), same_q_lens and shape.max_q_len == 1
        scratch = tiling.scratch_size(scalars["partitions"], shape.batch, one_query_each)
        return Step(Attention(part.spec, config), constants | scalars, scratch, part.renamed)

    def plan(v_in_k: bool) -> Plan:
        def steps(aligned: bool) -> list[Step]:
            return list(map(step, parts_of(replace(spec, aligned=aligned, v_in_k=v_in_k), shape, prefix, same_q_lens)))

        check = partial(check_attention_indices, spec, prefix and prefix.length)
        temporaries = {"prefix_lse": (rows, "float32")} if prefix else {}
        count = (
            _counter(replace(spec, v_in_k=v_in_k), shape, tensors, constants, prefix) if source.is_recorded else None
        )
        return Plan(source, target, Recipe(arguments, steps, results, check, names, temporaries, count), tensors)

    if spec.v_dim >= spec.head_dim:
        return plan(False)
    plans = plan(False), plan(True)
    return lambda given, stream: plans[_starts_like(given["v"], given["k"])](given, stream)


def _counter(
    spec: Spec, shape: Shape, tensors: Tensors, constants: dict[str, Any], prefix: Prefix | None
) -> Count | None:
    if (recording := recorder()) is None:
        return None
    values: dict[str, Any] = {
        name: constants[name] for name in ("window", "sink_tokens", "softcap") if name in constants
    }
    if prefix and prefix.length and prefix.groups == 1:
        values["shared_prefix"] = prefix.length
    return recording.counter(spec, shape, math.prod(tensors["k"].shape[:-1]) // spec.kv_heads, values)


def _starts_like(v: Any, k: Any) -> bool:
    """Whether V is the first columns of K, as in MLA."""
    v, k = (library_of(type(tensor)).lend(tensor) for tensor in (v, k))
    return v.data_ptr() == k.data_ptr() and v.strides == k.strides and k.strides[-1] == 1


def _check_names(layout: str, tensors: Tensors, settings: Settings, names: dict[str, str]) -> None:
    own = (*POSITIONAL[layout], "out", *(("q_indptr", "kv_layout") if layout == "paged" else ()))
    for name in (*tensors, *settings):
        if name not in own:
            one_of("option", OPTION_NAMES.get(name, name), [*Options.__annotations__, "out"])
    check_are_plain(tensors, (*NUMBERS, "kv_layout"))
    misplaced = {
        name: value for name, value in settings.items() if name not in (*NUMBERS, "kv_layout", *OPTION_NAMES.values())
    }
    check_are_tensors(dict.fromkeys(POSITIONAL[layout]) | tensors | misplaced, names)


def _spec(layout: str, tensors: Tensors, settings: Settings, names: dict[str, str]) -> Spec:
    kv_layout = kv_layout_of(settings)
    axes = "batch, tokens, heads, dim" if layout == "dense" else "tokens, heads, dim"
    q = shape_of("q", tensors["q"], axes)
    k, v = (shape_of(names.get(x, x), tensors[x], PAGE_AXES[kv_layout] if layout == "paged" else axes) for x in "kv")
    heads_at, page_at = (1, 2) if kv_layout == "HND" else (-2, 1)
    dtype, rope = one_of("dtype of q:", dtype_name(tensors["q"]), FLOATS), rope_of(settings)
    spec = Spec(
        q_heads=q[-2],
        kv_heads=k[heads_at],
        head_dim=q[-1],
        v_dim=v[-1],
        dtype=dtype,
        kv_dtype=FP8 if dtype_name(tensors["k"]) == FP8 else dtype,
        layout=layout,
        kv_layout=kv_layout,
        page_size=k[page_at] if layout == "paged" else 1,
        page_list="csr" if layout == "paged" and "page_indptr" in tensors else "table",
        causal=flag("causal", settings.get("causal", False)),
        window="window" in settings,
        sink_tokens=whole("sink_tokens", settings.get("sink_tokens", 0), 0) > 0 and "window" in settings,
        sinks="sinks" in tensors,
        softcap="softcap" in settings,
        alibi="alibi_slopes" in tensors,
        mask=dtype_name(tensors["mask"]) if "mask" in tensors else None,
        rotary_dim=rope.width(q[-1]) if rope else 0,
        rope_interleaved=bool(rope and rope.interleaved),
        batch_invariant=flag("batch_invariant", settings.get("batch_invariant", False)),
    )
    one_query_each = q[1] == 1 if layout == "dense" else "q_indptr" not in tensors
    return spec.with_one_query_each() if one_query_each else spec


def _constants(spec: Spec, tensors: Tensors, settings: Settings) -> dict[str, Any]:
    constants: dict[str, Any] = {"scale": float32("scale", settings.get("scale", spec.head_dim**-0.5))}
    if spec.window:
        constants |= {
            "window": whole("window", settings["window"], 1),
            "sink_tokens": int(settings.get("sink_tokens", 0)),
        }
    if spec.softcap:
        constants["softcap"] = float32("softcap", settings["softcap"], positive=True)
    return constants | cache_scale_constants(spec.fp8, tensors, settings)


def _prefix(spec: Spec, tensors: Tensors, settings: Settings) -> Prefix | None:
    length = None if "prefix_lens" in tensors else whole("shared_prefix", settings.get("shared_prefix", 0), 0)
    if length == 0:
        return None
    if not spec.paged:
        raise InputError("shared_prefix was given, but it goes only with paged_attention")
    groups = (
        shape_of("prefix_indptr", tensors["prefix_indptr"], "groups + 1")[0] - 1 if "prefix_indptr" in tensors else 1
    )
    if length is None and tuple(tensors["prefix_lens"].shape) not in ((), (1,), (groups,)):
        given = list(tensors["prefix_lens"].shape)
        raise InputError(
            f"shared_prefix has shape {given}; it must have a length for each group of prefix_indptr, {groups}"
        )
    return Prefix(groups, length)


def _shape(spec: Spec, tensors: Tensors, settings: Settings, window: int | None) -> Shape:
    max_q_len, max_kv_len = (
        whole(name, settings[name], 0) if name in settings else None for name in ("max_q_len", "max_kv_len")
    )
    queries = tensors["q"].shape[0]
    if spec.layout == "dense":
        batch, max_q_len, capacity = queries, tensors["q"].shape[1], tensors["k"].shape[1]
        queries = batch * max_q_len
    elif spec.layout == "ragged":
        batch = shape_of("q_indptr", tensors["q_indptr"], "batch + 1")[0] - 1
        capacity = tensors["k"].shape[0] // max(batch, 1)
    else:
        (batch,), csr = shape_of("kv_lens", tensors["kv_lens"], "batch"), spec.page_list == "csr"
        listed = shape_of("page_table", tensors["page_table"], "listed pages" if csr else "batch, max_pages")[-1]
        capacity = (listed // max(batch, 1) if csr else listed) * spec.page_size
        if "q_indptr" not in tensors and queries != batch:
            raise InputError(
                f"q_indptr is needed unless each sequence has one query, but q has {queries} and kv_lens has {batch}"
            )
        max_q_len = max_q_len if "q_indptr" in tensors else 1
    return Shape(batch, queries, min(capacity, max_kv_len or capacity, window or capacity), max_q_len)
