"""attn-tune's own signature: the table of kernels/arguments.py."""

import math
from dataclasses import replace

from attn_tune.kernels.arguments import attention_arguments
from attn_tune.kernels.dialects.dialect import Dialect
from attn_tune.kernels.emit import (
    absolute,
    all_of,
    below,
    cast,
    let,
    minimum,
    negate,
    reinterpret,
    require,
    select,
    when,
)
from attn_tune.kernels.family import MAX_PARTITIONS, Tiling, slot_floats
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import Access, CacheScale, LogSumExp, Mask, Rotation, Split
from attn_tune.kernels.pieces.keys import MAX_KEYS, DenseKeys, Keys, PagedKeys, RaggedKeys
from attn_tune.kernels.pieces.prefix import GroupKeys, GroupQueries, OwnKeys, Prefixes
from attn_tune.kernels.pieces.queries import Queries
from attn_tune.kernels.signatures.function import launches_of, reporting_faults
from attn_tune.kernels.signatures.unpack import Unpacked
from attn_tune.problem.spec import Spec

MAX_UNITS = 1024
LENGTH_ARRAYS = ("kv_lens", "q_indptr", "kv_indptr", "page_indptr", "kv_starts", "kv_ends", "page_table")


def emit_attention(tiling: Tiling, dialect: Dialect) -> None:
    spec = tiling.spec
    given = Unpacked(attention_arguments(spec), dialect)
    queries = _queries(spec, given)
    access = _access(spec, given, queries, split_of(tiling, given, queries))
    access = _prefix_part(access, given) if spec.prefix_part else access
    rows = (cast(access.queries.tokens, "int64") + access.queries.batch) * spec.q_heads
    require(rows < 2**30, "a call may have at most 2^30 queries times heads")
    for name in ("q", "k", "v"):
        given.require_apart("out", name)
    if spec.v_in_k:
        same = [k == v for k, v in zip(access.k.strides[:-1], access.v.strides[:-1], strict=True)]
        require(
            all_of(reinterpret("uint64", access.k.pointer) == reinterpret("uint64", access.v.pointer), *same),
            "v must be a view of k",
        )
    with when(access.queries.tokens > 0):
        with reporting_faults(dialect, given.memories["counters"]) as fault:  # a CPU has no other use for them
            dialect.launch(launches_of(tiling, replace(access, fault=fault), dialect))


def split_of(tiling: Tiling, given: Unpacked, queries: Queries) -> Split:
    names = ("units", "blocks", "partitions", "partition_keys")
    spec, (units, blocks, partitions, least_keys) = tiling.spec, (given.scalars[name] for name in names)
    legal = all_of(units > 0, units <= MAX_UNITS, blocks > 0, below(partitions, MAX_PARTITIONS + 1), least_keys > 0)
    require(legal, f"one of {', '.join(names)} is out of range")
    each, slots, rows = let("slots_each", units * partitions), cast(units * partitions, "int64"), tiling.most_rows
    if spec.batch_invariant:
        slots *= cast(queries.batch, "int64")
        one_query_each = all_of(negate(queries.ragged), queries.each == 1)
        rows = let("slot_rows", select(one_query_each, tiling.slot_rows(True), tiling.slot_rows(False)))
    require(given.sizes["partial_floats"] >= slots * slot_floats(rows, spec.v_dim), "partials is too small")
    require(given.sizes["counter_words"] > slots, "counters is too small")
    aim = let("aim", minimum(blocks, tiling.resident))
    scratch = given.memories["partials"], given.memories["counters"]
    return Split(let("slots", cast(slots, "int32")), each, rows, aim, least_keys, *scratch)


def _prefix_part(access: Access, given: Unpacked) -> Access:
    indptr = given.indices("prefix_indptr")
    groups = let("groups", select(indptr.present, given.sizes["groups"], 1))
    prefixes = Prefixes(groups, access.queries.batch, given.scalars["prefix_len"], given.indices("prefix_lens"), indptr)
    if access.spec.prefix_part == "own":
        keys = OwnKeys(access.keys, prefixes, access.queries if access.spec.causal else None)
        return replace(access, keys=keys, prefix_lse=given.memories["prefix_lse"])
    require(access.queries.batch > 0, "a shared prefix needs a sequence")
    queries = GroupQueries(groups, access.queries.tokens, sequences=access.queries, prefixes=prefixes)
    return replace(access, queries=queries, keys=GroupKeys(access.keys, prefixes))


def _access(spec: Spec, given: Unpacked, queries: Queries, split: Split) -> Access:
    memories, scalars = given.memories, given.scalars
    window, sink_tokens = (
        let(name, minimum(scalars[name], MAX_KEYS)) if name in scalars else None for name in ("window", "sink_tokens")
    )
    require(
        all_of(window is None or window > 0, sink_tokens is None or sink_tokens >= 0),
        "window or sink_tokens is out of range",
    )
    rotation = mask = None
    if spec.rotary_dim:
        rotation = Rotation(
            memories["rope_turns"], scalars["rope_factor"], given.indices("q_positions"), given.indices("kv_offsets")
        )
    if spec.mask:
        ragged = () if spec.layout == "dense" else (given.sizes["mask_width"], given.indices("mask_lens"))
        mask = Mask(memories["mask"], *ragged)
    return Access(
        spec,
        queries,
        _keys(spec, given),
        memories["q"],
        by_token_and_head(memories["k"], spec.kv_layout),
        by_token_and_head(memories["v"], spec.kv_layout),
        memories["out"],
        LogSumExp(memories["lse"], math.log(2)),
        scalars["scale"],
        scalars["units"],
        split,
        tables=tuple(given.table(name) for name in LENGTH_ARRAYS if name in memories),
        served_q_lens=(scalars["least_q_len"], scalars["most_q_len"]) if spec.batch_invariant else None,
        beside=spec.batch_invariant and scalars["beside"] != 0,
        window=window,
        sink_tokens=sink_tokens,
        softcap=scalars.get("softcap"),
        sinks=given.head_values("sinks", spec.dtype),
        alibi_slopes=given.head_values("alibi_slopes", spec.dtype),
        mask=mask,
        rotation=rotation,
        k_scale=CacheScale(scalars.get("k_scale", 1.0), memories.get("k_scales")),
        v_scale=CacheScale(scalars.get("v_scale", 1.0), memories.get("v_scales")),
    )


def by_token_and_head(cache: Memory, kv_layout: str) -> Memory:
    """The axes in the order [..., token, head]. The token stride is 32-bit, which shortens the inner loops."""
    *outer, token, head, _ = cache.strides
    if kv_layout == "HND":
        token, head = head, token
    require(absolute(token) < 2**31, "consecutive keys must be less than 2^31 elements apart")
    return replace(cache, strides=(*outer, let("token_stride", cast(token, "int32")), head))


def _queries(spec: Spec, given: Unpacked) -> Queries:
    batch = given.sizes["batch"]
    if spec.decode:
        return Queries(batch, batch, batch_axis=spec.layout == "dense")
    if spec.layout != "dense":
        return Queries(batch, given.sizes["tokens"], indptr=given.indices("q_indptr"))
    tokens = minimum(cast(batch, "int64") * given.sizes["q_len"], 2**30)
    return Queries(batch, let("tokens", cast(tokens, "int32")), given.sizes["q_len"], batch_axis=True)


def _keys(spec: Spec, given: Unpacked) -> Keys:
    if spec.layout == "dense":
        return DenseKeys(
            given.sizes["batch"], given.sizes["kv_len"], given.indices("kv_starts"), given.indices("kv_ends")
        )
    if spec.layout == "ragged":
        return RaggedKeys(given.sizes["kv_tokens"], given.indices("kv_indptr"))
    table, lengths, listed = given.indices("page_table"), given.indices("kv_lens"), given.sizes["listed_pages"]
    indptr = given.indices("page_indptr") if spec.page_list == "csr" else None
    return PagedKeys(spec.page_size, given.sizes["pages"], table, listed, lambda b, _: lengths.at(b), indptr)
