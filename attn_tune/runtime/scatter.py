"""Plans append_kv and split_qkv."""

import math
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from attn_tune.errors import InputError
from attn_tune.kernels.programs import Pages, Scatter
from attn_tune.problem.dtypes import FLOATS, FP8
from attn_tune.problem.fields import one_of, whole
from attn_tune.problem.rope import Rope
from attn_tune.problem.spec import MAX_HEADS, MAX_PAGE_SIZE
from attn_tune.runtime.attention import PAGE_AXES
from attn_tune.runtime.checks import Tensors, check_are_plain, check_are_tensors, checked_width, shape_of
from attn_tune.runtime.indices import check_slots
from attn_tune.runtime.libraries import dtype_name
from attn_tune.runtime.options import (
    OPTION_NAMES,
    Settings,
    cache_scale_constants,
    kv_layout_of,
    rope_constants,
    rope_of,
)
from attn_tune.runtime.plan import Plan, Recipe, Step
from attn_tune.runtime.sources import Source

CACHE = ("k_pages", "v_pages", "slots")
NUMBERS = ("q_heads", "kv_heads", "rope", "logn_length", "kv_layout", "k_scale", "v_scale")


def plan_append(source: Source, tensors: Tensors, settings: Settings) -> Plan:
    _check_kinds(tensors, settings, "k", "v", *CACHE)
    (_, kv_heads, head_dim), (*_, v_dim) = (shape_of(name, tensors[name], "tokens, kv_heads, dim") for name in "kv")
    dtype = one_of("dtype of k:", dtype_name(tensors["k"]), FLOATS)
    program = Scatter(
        dtype, kv_heads, checked_width("k", head_dim), checked_width("v", v_dim), _pages(dtype, tensors, settings)
    )
    return _plan(source, program, tensors, settings, {})


def plan_split(source: Source, tensors: Tensors, settings: Settings) -> Plan:
    _check_kinds(tensors, settings, "qkv", *(CACHE if tensors.keys() & CACHE else ()))
    q_heads, kv_heads = (whole(name, settings.get(name), 1, MAX_HEADS) for name in ("q_heads", "kv_heads"))
    tokens, *row = shape_of("qkv", tensors["qkv"], "tokens, heads x dim", "tokens, heads, dim")
    head_dim, rest = divmod(math.prod(row), q_heads + 2 * kv_heads)
    if rest:
        raise InputError(f"qkv has shape {[tokens, *row]}; a token must hold {q_heads} + 2 x {kv_heads} heads")
    dtype, rope = one_of("dtype of qkv:", dtype_name(tensors["qkv"]), FLOATS), rope_of(settings)
    rotary_dim = whole("rotary_dim", rope.width(head_dim), 2, head_dim) if rope else 0
    if rotary_dim % 2:
        raise InputError(f"rotary_dim is {rotary_dim}; it must be even")
    if "positions" in tensors and not (rope or "logn_length" in settings):
        raise InputError("positions was given, but it goes only with rope or logn_length")
    program = Scatter(
        dtype,
        kv_heads,
        checked_width("a head of qkv", head_dim),
        head_dim,
        _pages(dtype, tensors, settings) if "slots" in tensors else None,
        q_heads,
        flat=len(row) == 1,
        bias="bias" in tensors,
        rotary_dim=rotary_dim,
        rope_interleaved=bool(rope and rope.interleaved),
        same_axis=_same_axis(rope, tensors),
        logn="logn_length" in settings,
    )
    heads = {"q": q_heads, "k": kv_heads, "v": kv_heads}
    return _plan(source, program, tensors, settings, {x: ((tokens, n, head_dim), dtype) for x, n in heads.items()})


def _check_kinds(tensors: Tensors, settings: Settings, *required: str) -> None:
    check_are_plain(tensors, NUMBERS)
    misplaced = {name: value for name, value in settings.items() if name not in NUMBERS}
    check_are_tensors(dict.fromkeys(required) | tensors | misplaced, OPTION_NAMES)


def _pages(dtype: str, tensors: Tensors, settings: Settings) -> Pages:
    kv_layout = kv_layout_of(settings)
    page_size = shape_of("k_pages", tensors["k_pages"], PAGE_AXES[kv_layout])[2 if kv_layout == "HND" else 1]
    stored = FP8 if dtype_name(tensors["k_pages"]) == FP8 else dtype
    return Pages(stored, kv_layout, whole("page_size", page_size, 1, MAX_PAGE_SIZE))


def _same_axis(rope: Rope | None, tensors: Tensors) -> int:
    if not (rope and rope.axes) or "positions" not in tensors or len(tensors["positions"].shape) == 1:
        return 0
    axes, _ = shape_of("positions", tensors["positions"], "axes, tokens")
    if axes <= max(rope.axes):
        raise InputError(f"positions has {axes} axes; rope follows {max(rope.axes) + 1}")
    return math.gcd(*(len(list(run)) for _, run in groupby(rope.axes)))


def _plan(source: Source, program: Scatter, tensors: Tensors, settings: Settings, results: dict[str, Any]) -> Plan:
    target = source.target_for(next(iter(tensors.values())))
    constants = cache_scale_constants(program.fp8, tensors, settings)
    constants |= rope_constants(rope_of(settings), program.head_dim, target)
    if program.logn:
        constants["logn_length"] = float(whole("logn_length", settings["logn_length"], 2))
    check = partial(check_slots, tensors["k_pages"].shape[0] * program.pages.page_size) if program.pages else None

    def steps(aligned: bool) -> list[Step]:
        return [Step(replace(program, aligned=aligned), constants)]

    return Plan(source, target, Recipe(program.arguments, steps, results, check, OPTION_NAMES), tensors)
