"""What goes into a bundle, so that it serves every length and batch size of its specs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from attn_tune.errors import InputError
from attn_tune.kernels.programs import Attention, MergeStates, Pages, Program, Scatter
from attn_tune.problem.fields import flag, record, whole
from attn_tune.problem.spec import MAX_HEAD_DIM, Spec
from attn_tune.runtime.bundle import SPLIT_FIELDS
from attn_tune.runtime.portfolio import Portfolio
from attn_tune.runtime.table import Table
from attn_tune.store.results import Result


def bundle_table(specs: Iterable[Spec], known: Table, aligned_only: bool) -> list[Result]:
    """The rows that a dispatcher evaluates for each spec."""
    variants = dict.fromkeys(variant for given in specs for variant in _variants(given, aligned_only))
    return [result for spec in variants for result in Portfolio(known, spec).results]


def _variants(spec: Spec, aligned_only: bool) -> Iterator[Spec]:
    """Calls with one query a sequence have a kernel of their own, and so do unaligned views."""
    shared = spec.prefix_part == "shared"
    for variant in (spec,) if shared else (replace(spec, decode=False), spec.with_one_query_each()):
        yield variant
        if not aligned_only:
            yield replace(variant, aligned=False)


def bundle_programs(results: Sequence[Result], splits: Sequence[Mapping[str, Any]] = ()) -> list[Program]:
    """The attention kernels, and for their specs merge_states (two parts, or stacked), append_kv and split_qkv."""
    programs: list[Program] = [Attention(result.spec, result.config) for result in results]
    for spec in dict.fromkeys(result.spec for result in results):
        programs += [MergeStates(spec.dtype, spec.v_dim, 3 if spec.layout == "dense" else 2, parts) for parts in (0, 2)]
        pages = Pages(spec.kv_dtype, spec.kv_layout, spec.page_size) if spec.paged else None
        append = Scatter(spec.dtype, spec.kv_heads, spec.head_dim, spec.v_dim, pages)
        programs += [append] if pages else []
        if spec.head_dim == spec.v_dim:
            programs += _splits(replace(append, q_heads=spec.q_heads, flat=True), splits)
    return list({program.key: program for program in programs}.values())


def _splits(plain: Scatter, asked: Sequence[Mapping[str, Any]]) -> Iterator[Scatter]:
    """The forms that most models use, and those asked for. Each also appends, if there are pages."""
    usual = [{"bias": bias, "rotary_dim": width} for bias in (False, True) for width in (0, plain.head_dim)]
    for form, pages in product([*usual, *asked], (None, plain.pages)):
        if form.get("rotary_dim", 0) <= plain.head_dim:
            yield replace(plain, pages=pages, **form)


def split_form(given: Any) -> dict[str, Any]:
    """Checks what a user wrote."""
    form = {
        name: flag(name, value) if isinstance(SPLIT_FIELDS[name], bool) else whole(name, value, 0, MAX_HEAD_DIM)
        for name, value in record("a form of split_qkv", given, (), SPLIT_FIELDS).items()
    }
    pairs, odd = divmod(form.get("rotary_dim", 0), 2)
    if odd or (not pairs and (form.get("same_axis") or form.get("rope_interleaved"))):
        raise InputError(f"rotary_dim is {2 * pairs + odd}; with RoPE it must be even and positive")
    if form.get("same_axis") and pairs % form["same_axis"]:
        raise InputError(f"same_axis is {form['same_axis']}; it must divide the {pairs} pairs of rotary_dim")
    return form
