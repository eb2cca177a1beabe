"""Small workloads on which attention kernels tend to go wrong. `attn-tune verify` and the tests both run them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from attn_tune.problem.dtypes import FLOATS, FP8
from attn_tune.problem.spec import KV_LAYOUTS, PAGE_LISTS
from attn_tune.problem.workload import MASK_KINDS, Workload

Lengths = Sequence[tuple[int, int]]  # q_len and kv_len of each sequence

# Most cases differ from this in few fields, so that many of them share a kernel.
BASE = {"q_heads": 4, "kv_heads": 2, "head_dim": 64, "causal": True}
AROUND_TILES = [size + step for size in (16, 32, 64, 128, 256) for step in (-1, 0, 1)]
DECODE = [(1, 700), (1, 1), (1, 0), (1, 45)]
FEW_QUERIES = [(5, 600), (1, 17), (3, 0), (0, 20), (7, 3)]
PREFILL = [(70, 70), (33, 200), (1, 1), (20, 6)]
DENSE = [(37, 150), (37, 37), (37, 0), (37, 9)]
RANDOM_WORK = 2**24  # multiplications in a random case's Q K^T, about


def _case(name: str, lengths: Lengths, **fields: Any) -> Workload:
    batch = [{"q_len": q_len, "kv_len": kv_len} for q_len, kv_len in lengths]
    return Workload.from_json({**BASE, **fields, "name": name, "batch": batch})


def edge_cases() -> list[Workload]:
    return [*_length_cases(), *_shape_cases(), *_option_cases()]


def _length_cases() -> list[Workload]:
    return [
        _case("decode", DECODE),
        _case("decode-around-tiles", [(1, length) for length in AROUND_TILES]),
        _case("one-long-among-short", [(1, 3), (1, 5000), *((1, length) for length in range(70))]),
        _case("no-keys", [(1, 0), (1, 0)]),
        _case("no-queries", [(0, 30), (0, 0)]),
        _case("empty-sequences", FEW_QUERIES),
        _case("equal-scores", DECODE, scale=0.0),
        _case("negative-scale", DECODE, scale=-0.3),
        _case("prefill", PREFILL),
        _case("prefill-around-tiles", [(length, length) for length in AROUND_TILES[:9]], layout="ragged"),
        _case("more-queries-than-keys", [(150, 40), (2, 1), (60, 0)], layout="ragged"),
        _case("ragged-bidirectional", [*PREFILL, *FEW_QUERIES], layout="ragged", causal=False),
        _case("dense", [(45, 45)] * 2, layout="dense"),
        _case("dense-padded", DENSE, layout="dense"),
        _case("long-bfloat16", [(1, 40_000)], q_heads=2, kv_heads=1, dtype="bfloat16"),
        _case("long-fp8", [(1, 40_000)], q_heads=2, kv_heads=1, kv_dtype=FP8),
    ]


def _shape_cases() -> list[Workload]:
    mla = {"q_heads": 16, "kv_heads": 1, "head_dim": 576, "v_dim": 512, "v_in_k": True, "scale": 0.13523}
    return [
        _case("71-heads-on-1", [(1, 300), (2, 40)], q_heads=71, kv_heads=1),
        _case("page-size-1", FEW_QUERIES, page_size=1, q_heads=3, kv_heads=3, head_dim=128),
        _case("page-size-7-csr", FEW_QUERIES, page_size=7, page_list="csr", head_dim=96),
        _case("page-size-256-hnd", [(1, 255), (1, 256), (1, 257)], page_size=256, kv_layout="HND", head_dim=256),
        _case("8-wide", FEW_QUERIES, head_dim=8),
        _case("512-wide", DECODE, q_heads=8, kv_heads=1, head_dim=512),
        _case("narrower-values", PREFILL, layout="ragged", head_dim=192, v_dim=128, q_heads=2, dtype="bfloat16"),
        _case("mla", [(1, 200), (1, 33)], **mla, dtype="bfloat16"),
        _case("float32", FEW_QUERIES, dtype="float32", head_dim=72),
    ]


def _option_cases() -> list[Workload]:
    partial_rope = {"rotary_dim": 32, "interleaved": True, "base": 500.0, "factor": 1.2}
    together = {"window": 300, "sink_tokens": 4, "sinks": True, "softcap": 20.0, "alibi_slopes": True, "mask": "tree"}
    return [
        _case("window", FEW_QUERIES, window=100),
        _case("window-of-1", FEW_QUERIES, window=1),
        _case("window-past-the-keys", FEW_QUERIES, window=2**30),
        _case("window-bidirectional", DENSE, layout="dense", causal=False, window=20, sink_tokens=3),
        _case("sink-tokens", [*PREFILL, (1, 900)], window=24, sink_tokens=5),
        _case("sinks", FEW_QUERIES, sinks=True),
        _case("softcap", FEW_QUERIES, softcap=2.0),
        _case("alibi", PREFILL, layout="ragged", causal=False, alibi_slopes=True),
        _case("softcap-near-the-scores", [(40, 700)], softcap=3.5),
        _case("tree-mask", [(9, 300), (4, 4), (6, 2)], mask="tree"),
        _case("boolean-mask", DENSE, layout="dense", mask="boolean"),
        _case("additive-mask", DENSE, layout="dense", causal=False, mask="additive", dtype="bfloat16"),
        _case("rope", FEW_QUERIES, rope={}),
        _case("rope-partial-interleaved", PREFILL, layout="ragged", rope=partial_rope),
        _case("rope-float32", FEW_QUERIES, rope={}, dtype="float32"),
        _case("rope-fp8", FEW_QUERIES, rope=partial_rope, kv_dtype=FP8),
        _case("rope-fp8-prefill", [(150, 500), *PREFILL], rope={}, kv_dtype=FP8, head_dim=80, page_size=3),
        _case("fp8-float32", FEW_QUERIES, kv_dtype=FP8, dtype="float32"),
        _case("fp8-prefill", PREFILL, kv_dtype=FP8, dtype="bfloat16"),
        _case("shared-prefix", [(1, 700), (1, 320), (1, 321), (1, 400)], shared_prefix=320),
        _case("shared-prefix-prefill", [(5, 600), (40, 88), (1, 48)], shared_prefix=48, sinks=True, kv_dtype=FP8),
        _case("batch-invariant", [(1, 2000), *PREFILL, *FEW_QUERIES], batch_invariant=True),
        _case("options-together", [(6, 900), (3, 50), (2, 0)], **together, kv_dtype=FP8, page_size=8),
    ]


def random_case(rng: np.random.Generator) -> Workload:
    """Any spec, with about two options and lengths that favour the edges of tiles."""

    def pick[Item](values: Sequence[Item]) -> Item:
        return values[int(rng.integers(len(values)))]

    def sometimes[Item](value: Item, chance: float = 0.2) -> Item | None:
        return value if rng.random() < chance else None

    def length(most: int) -> int:
        return min(pick([pick([0, 1, 2]), pick(AROUND_TILES), int(rng.integers(most + 1)), most]), most)

    def width() -> int:
        return pick([64, 64, 128, 128, 96, 256, 8 * int(rng.integers(1, 17)), 8 * int(rng.integers(1, 73))])

    kv_heads, head_dim = pick([1, 1, 2, 3]), width()
    q_heads, v_dim = kv_heads * pick([1, 2, 3, 4, 8, 17]), sometimes(width()) or head_dim
    layout = pick(["dense", "ragged", "paged", "paged"])
    count = pick([1, 2, 3, 5, 40])
    scores = RANDOM_WORK // (count * q_heads * max(head_dim, v_dim))
    most_queries = min(pick([1, 8, 140]), int(scores**0.5))
    q_lens = [1 if most_queries == 1 else length(most_queries) for _ in range(count)]
    q_lens = [max(q_lens)] * count if layout == "dense" else q_lens
    lengths = [(q_len, length(min(scores // max(q_len, 4), 3000))) for q_len in q_lens]
    rotary_dim = pick([head_dim, max(head_dim // 32 * 16, 8), 2 * int(rng.integers(1, head_dim // 2 + 1))])
    fields = {
        "kv_dtype": sometimes(FP8),
        "v_in_k": sometimes(v_dim <= head_dim, 0.1),
        "scale": sometimes(rng.uniform(0.2, 3) * head_dim**-0.5),
        "window": sometimes(length(400) + 1, 0.3),
        "sink_tokens": sometimes(length(70), 0.5),
        "sinks": sometimes(True),
        "softcap": sometimes(pick([1.5, 50.0])),
        "alibi_slopes": sometimes(True),
        "mask": sometimes(pick(MASK_KINDS), 0.25),
        "rope": sometimes({"rotary_dim": rotary_dim, "interleaved": pick([False, True]), "factor": pick([1.0, 1.1])}),
    }
    return _case(
        "random",
        lengths,
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        v_dim=v_dim,
        dtype=pick([*FLOATS, "float16", "bfloat16"]),
        layout=layout,
        kv_layout=pick(KV_LAYOUTS),
        page_size=pick([1, 2, 16, 16, 64, 256, int(rng.integers(1, 50))]),
        page_list=pick(PAGE_LISTS),
        causal=pick([False, True, True]),
        **{name: value for name, value in fields.items() if value is not None},
    )
