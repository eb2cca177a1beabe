"""Unusual lengths, shapes and values. Unused cache slots always hold NaN, and unused page-table entries junk."""

import numpy as np
import pytest
from places import CASES, EACH_FAMILY, changed, on

from attn_tune.kernels.families import tiling_of
from attn_tune.problem.checker import Checker
from attn_tune.problem.dtypes import CACHE_FLOATS, FP8
from attn_tune.problem.inputs import JUNK_PAGE, make_inputs, with_needles


@pytest.mark.parametrize("name", CASES)
def test_edge_case(place, name):
    place.check_workload(CASES[name])


@on("emulator-simt")
@pytest.mark.parametrize("name", ["decode", "prefill", "dense-padded", "8-wide", "rope", "options-together", "mla"])
def test_edge_case_on_cuda_cores(place, name):
    place.check_workload(CASES[name])


@pytest.mark.parametrize("name", ["decode", "dense"])
def test_empty_batch(place, name):
    call = make_inputs(CASES[name])
    per_sequence = ("q", "k", "v") if name == "dense" else ("q", "kv_lens", "page_table")
    call = call.with_arrays(**{name: call.arrays[name][:0] for name in per_sequence})
    out, lse = place.run(call)
    assert out.shape == call.arrays["q"].shape and lse.shape == out.shape[:-1]


@pytest.mark.parametrize("name", ["empty-sequences", "sinks"])
def test_padding_rows_see_no_key(place, name):
    call = make_inputs(CASES[name])
    padding = np.full((21, *call.q.shape[1:]), np.nan, call.q.dtype)
    call = call.with_arrays(q=np.concatenate([call.q, padding]))
    place.check(call)
    lse = place.run(call)[1][-len(padding) :]
    np.testing.assert_allclose(lse, np.broadcast_to(call.arrays.get("sinks", -np.inf), lse.shape), rtol=1e-5)


@pytest.mark.parametrize("spread", [0, 3], ids=["equal", "far-apart"])
@pytest.mark.parametrize("sign", [-1, 1])
def test_huge_scores(place, sign, spread):
    """About ten million, from one column of whole numbers, so that the products are exact."""
    call = make_inputs(CASES["empty-sequences"])
    q, k = np.zeros_like(call.q), call.arrays["k"].copy()
    q[..., 0] = sign * 60_000
    k[..., 0] = 1000 + np.random.default_rng(0).integers(0, spread + 1, k.shape[:-1])
    place.check(call.with_arrays(q=q, k=k))


def test_scores_that_keep_rising(place):
    call = make_inputs(changed("prefill-around-tiles", [(20, 500)]))
    q, k = call.q.copy(), call.arrays["k"].copy()
    q[..., 0], k[..., 0] = 1, np.arange(len(k))[:, None] * 2
    place.check(call.with_arrays(q=q, k=k))


def test_infinity_in_unused_slots(place):
    call = make_inputs(CASES["empty-sequences"])
    place.check(call.with_arrays(**{name: np.nan_to_num(call.arrays[name], nan=np.inf) for name in "kv"}))


def test_pages_outside_the_window_may_be_gone(place):
    workload = changed("sink-tokens", [(1, 900), (40, 500)])
    call, page_size = with_needles(make_inputs(workload)), workload.spec.page_size
    table = call.arrays["page_table"].copy()
    for pages, q_len, kv_len in zip(table, workload.q_lens, workload.kv_lens, strict=True):
        pages[1 : (kv_len - q_len + 1 - workload.window) // page_size] = JUNK_PAGE
    place.check(call.with_arrays(page_table=table))


@on(*EACH_FAMILY, "emulator-simt", "emulator80-simt")
def test_every_fp8_value_is_read_exactly(place):
    """With one key, a query's output is that key's value."""
    call = make_inputs(changed("long-fp8", [(1, 1)] * 4)).with_options(v_scale=1.0)
    codes = np.arange(256, dtype=np.uint8).reshape(4, 64)
    values = np.where(codes % 128 == 127, 0, codes).view(CACHE_FLOATS[FP8])
    call.arrays["v"][call.arrays["page_table"][:, 0], 0, 0] = values
    np.testing.assert_array_equal(place.run(call)[0][:, 0], values.astype(np.float16))


@pytest.mark.parametrize("partitions", [0, 1, 3, 16])
def test_partitions(place, partitions):
    """At 16 on a GPU, the tile has the most partitions that it may have, and more than may merge it."""
    workload = changed("long-bfloat16", [(1, 9000)])
    place.with_knobs(partitions=partitions, partition_keys=64).check_workload(workload)


def test_partitions_with_no_key(place):
    """A partition takes whole steps of keys, so here most get none."""
    place.with_knobs(partitions=16, partition_keys=1).check_workload(changed("decode", [(1, 40), (1, 7)]))


def test_partitions_that_every_warp_stores(place):
    """Run many times, since a merge that starts before one warp has stored is wrong under only some schedules."""
    call = make_inputs(changed("empty-sequences", [(8, 260)]))
    checker, split = Checker(call), place.with_knobs(partitions=8, partition_keys=64)
    for _ in range(12):
        checker.check(*split.run(call))


def test_more_tiles_than_blocks(place):
    many = [(1, 2)] * (place.target.device.units * 24)
    place.with_knobs(partitions=16).check_workload(changed("decode", [(1, 2000), *many, (1, 3000)]))


def test_bits_are_repeatable(place):
    call, split = make_inputs(changed("decode", [(1, 3000), (1, 500)])), place.with_knobs(partitions=8)
    assert len({b"".join(result.tobytes() for result in split.run(call)) for _ in range(6)}) == 1


@on("emulator-wgmma", "gpu-wgmma")
@pytest.mark.parametrize(("name", "held_dims"), [("mla", 128), ("prefill", 64)])
def test_queries_held_in_registers_and_keys_prefetched(place, name, held_dims):
    place.with_knobs(held_dims=held_dims, prefetch=1).check_workload(CASES[name])


@on("emulator-wgmma", "gpu-wgmma")
@pytest.mark.parametrize(("head_dim", "load_groups"), [(192, 2), (256, 1)])
def test_wide_heads_are_rotated_by_one_warpgroup_or_two(place, head_dim, load_groups):
    workload, tall = changed("rope", [(40, 150)], head_dim=head_dim), place.with_knobs(row_groups=2, keys=64, stages=2)
    config = tall.choose(workload.spec, workload.shape, place.target.device)
    assert tiling_of(workload.spec, place.target.device, config).load_groups == load_groups
    tall.check_workload(workload)
