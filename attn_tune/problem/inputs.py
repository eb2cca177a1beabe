"""Inputs for a workload: random ones, and ones in which single keys decide the result."""

import math
from functools import cache
from typing import Any

import numpy as np

from attn_tune.problem.call import Call
from attn_tune.problem.dtypes import CACHE_FLOATS, FLOATS
from attn_tune.problem.reference import rotate
from attn_tune.problem.workload import Workload

POOL_SIZE = 1_048_573  # a prime, so that rows cut from repeats of the pool differ
JUNK_PAGE = 2**30
FP8_SCALES = {"k_scale": 0.75, "v_scale": 1.5}
NEEDLE_TOKENS = 4096  # per sequence; later ones keep their random queries


def make_inputs(workload: Workload, seed: int = 0, poison: bool = True) -> Call:
    """Random normal inputs with shuffled pages.

    With `poison`, unused cache slots hold NaN and unused page-table entries point far outside the cache.
    """
    spec, rng = workload.spec, np.random.default_rng(seed)
    q_lens, batch = workload.q_lens, len(workload.q_lens)
    q_rows = (batch, int(q_lens[0])) if spec.layout == "dense" else (int(q_lens.sum()),)
    arrays = {"q": _normal(rng, (*q_rows, spec.q_heads, spec.head_dim), spec.dtype)}
    if spec.layout == "ragged" or (spec.paged and (q_lens != 1).any()):
        arrays["q_indptr"] = indptr(q_lens)
    indices, unused = _lay_out_pages(workload, rng, poison) if spec.paged else _lay_out_tokens(workload)
    arrays |= indices
    for name, width in (("k", spec.head_dim), ("v", spec.v_dim))[: 1 if spec.v_in_k else 2]:
        heads_at = 1 if spec.kv_layout == "HND" else unused.ndim
        shape = (*unused.shape[:heads_at], spec.kv_heads, *unused.shape[heads_at:], width)
        arrays[name] = _normal(rng, shape, spec.kv_dtype)
        np.moveaxis(arrays[name], heads_at, -2)[unused] = np.nan if poison else 0
    if spec.v_in_k:
        arrays["v"] = arrays["k"][..., : spec.v_dim]
    if spec.sinks:
        arrays["sinks"] = rng.normal(2, 2, spec.q_heads).astype(np.float32)
    if spec.alibi:
        arrays["alibi_slopes"] = np.exp2(-8 * np.arange(1, spec.q_heads + 1) / spec.q_heads).astype(np.float32)
    if workload.mask:
        arrays["mask"] = _mask(workload, rng, arrays["k"].shape[1])
    return Call(spec.layout, arrays, workload.options() | (FP8_SCALES if spec.fp8 else {}))


def with_needles(call: Call, seed: int = 0) -> Call:
    """The same call with each query aimed at one key, which then decides that query's output.

    Random inputs hide a lost key or a leaked one. The targets are the keys on both sides of every edge: the first, the
    last, the diagonal, the window, and the multiples of 16 at which pages, tiles and partitions begin.
    """
    rng, q = np.random.default_rng(seed), call.q.copy()
    window, sink_tokens = call.options.get("window") or 0, call.options.get("sink_tokens", 0)
    for sequence in np.flatnonzero(call.kv_lens).tolist():
        kv_len, start = int(call.kv_lens[sequence]), int(call.q_starts[sequence])
        tokens = rng.permutation(call.q_starts[sequence + 1] - start)[:NEEDLE_TOKENS]
        positions = call.positions(sequence, tokens)[:, None]
        shape = (len(tokens), q.shape[1])
        blocks = [rng.integers(0, kv_len, shape) // size * size for size in (16, 16, 64, 256)]
        edges: list[Any] = [1, sink_tokens, kv_len, positions + 1, positions + 1 - window, positions + window, *blocks]
        targets = (np.choose(rng.integers(0, len(edges), shape), edges) - rng.integers(0, 2, shape)).clip(0, kv_len - 1)
        for kv_head in range(call.kv_heads):
            heads = call.query_heads(kv_head)
            k = call.cached("k", sequence, kv_head, targets[:, heads]).astype(np.float32)
            if rope := call.options.get("rope"):
                k = rotate(k, (targets[:, heads] - positions)[..., None], rope)
            reach = call.scale * call.cache_scale("k", sequence, kv_head) * (k * k).sum(axis=-1, keepdims=True)
            q[start + tokens, heads] = k * (math.log(kv_len) + 4) / np.maximum(reach, 0.1)
    return call.with_arrays(q=q.reshape(call.arrays["q"].shape))


@cache
def _pool(dtype: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32).astype(CACHE_FLOATS[dtype])


def _normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Cut from a pool, because drawing a gigabyte afresh would take longer than tuning on it."""
    return np.resize(np.roll(_pool(dtype), rng.integers(POOL_SIZE)), shape)


def indptr(lengths: np.ndarray) -> np.ndarray:
    """Where each of the runs of these lengths starts, then where the last ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def _lay_out_tokens(workload: Workload) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The index arrays of a dense or ragged call, and which of its cache slots are unused."""
    kv_lens = workload.kv_lens
    if workload.spec.layout == "ragged":
        return {"kv_indptr": indptr(kv_lens)}, np.zeros(kv_lens.sum(), bool)
    starts = ((kv_lens.max() - kv_lens) // 2).astype(np.int32)
    ends, slots = starts + kv_lens.astype(np.int32), np.arange(kv_lens.max())
    unused = (slots < starts[:, None]) | (slots >= ends[:, None])
    return {"kv_starts": starts, "kv_ends": ends} if unused.any() else {}, unused


def _lay_out_pages(
    workload: Workload, rng: np.random.Generator, poison: bool
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The index arrays of a paged call, and which of its cache slots are unused. No sequence owns page 0."""
    page_size, kv_lens = workload.spec.page_size, workload.kv_lens
    counts = -(-kv_lens // page_size)
    offsets = indptr(counts)
    listed = np.arange(int(offsets[-1]))
    columns = listed - np.repeat(offsets[:-1], counts)
    owners = np.where(columns < workload.shared_prefix // page_size, columns, listed)
    distinct, entries = np.unique(owners, return_inverse=True)
    pages = 1 + rng.permutation(len(distinct)).astype(np.int32)[entries]
    filled = np.full(len(distinct) + 1, page_size)
    filled[0], filled[pages[offsets[1:][counts > 0] - 1]] = 0, (kv_lens[counts > 0] - 1) % page_size + 1
    arrays = {"kv_lens": kv_lens.astype(np.int32)}
    if workload.spec.page_list == "csr":
        arrays |= {"page_table": pages, "page_indptr": offsets}
    else:
        arrays["page_table"] = np.full((len(counts), counts.max()), JUNK_PAGE if poison else 0, np.int32)
        arrays["page_table"][np.arange(counts.max()) < counts[:, None]] = pages
    return arrays, np.arange(page_size) >= filled[:, None]


def _mask(workload: Workload, rng: np.random.Generator, dense_keys: int) -> np.ndarray:
    q_lens, width = workload.q_lens, int(workload.q_lens.max())
    dense = workload.spec.layout == "dense"
    shape = (len(q_lens), 1, width, dense_keys) if dense else (int(q_lens.sum()), width)
    if workload.mask == "tree":
        ancestors = np.eye(width, dtype=bool)
        for node in range(1, width):
            ancestors[node] |= ancestors[rng.integers(node)]
        if dense:
            return np.concatenate([np.ones((width, dense_keys), bool), ancestors], axis=1)[:, width:]
        return np.concatenate([ancestors[:q_len] for q_len in q_lens])
    visible = rng.random(shape, np.float32) < 0.75
    if workload.mask == "boolean":
        return visible
    return np.where(visible, rng.standard_normal(shape, np.float32), -np.inf).astype(FLOATS[workload.spec.dtype])
