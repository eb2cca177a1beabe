import numpy as np
import pytest
from problem.shorthand import workload

from attn_tune.problem.inputs import make_inputs, with_needles
from attn_tune.problem.reference import attend_all


def test_seed_decides_the_inputs():
    first, again, other = (make_inputs(workload((3, 2, 70)), seed, poison=False).arrays for seed in (1, 1, 2))
    assert all(np.array_equal(first[name], again[name]) for name in first)
    assert not any(np.array_equal(first[name], other[name]) for name in ("q", "k", "v", "page_table"))


@pytest.mark.parametrize("options", [{}, {"kv_layout": "HND"}, {"page_list": "csr"}, {"layout": "dense"}], ids=str)
def test_poison_fills_exactly_the_unused_slots(options):
    problem = workload((1, 1, 33), (1, 1, 0), (1, 1, 16), **options)
    call = make_inputs(problem)
    for name in "kv":
        assert np.isfinite(call.arrays[name]).sum() == 49 * 2 * 32 < call.arrays[name].size
        assert np.isfinite(make_inputs(problem, poison=False).arrays[name]).all()
    assert np.isfinite(attend_all(call)[0]).all()


def test_unused_table_entries_point_outside_the_cache():
    arrays = make_inputs(workload((1, 1, 33), (1, 1, 16))).arrays
    assert (arrays["page_table"] < len(arrays["k"])).tolist() == [[True, True, True], [True, False, False]]


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "float8_e4m3fn"}, {"rope": {}}], ids=str)
def test_a_needle_makes_one_value_the_output(options):
    call = with_needles(make_inputs(workload((1, 8, 500), kv_heads=1, head_dim=128, **options)))
    values = call.cached("v", 0, 0, np.arange(500)).astype(float) * call.cache_scale("v", 0, 0)
    distances = np.linalg.norm(attend_all(call)[0][:, :, None] - values, axis=-1)
    assert (distances.min(axis=-1) < 0.1 * np.sqrt(128)).all()


def test_needles_aim_at_both_sides_of_every_edge():
    problem = workload((1, 100, 1000), q_heads=8, kv_heads=1, head_dim=128, window=300, sink_tokens=5)
    call = with_needles(make_inputs(problem))
    targets = (call.q.astype(float) @ call.cached("k", 0, 0, np.arange(1000)).astype(float).T).argmax(axis=-1)
    ahead = targets - np.arange(900, 1000)[:, None]
    for offset in (0, 1, -299, -300):
        assert (ahead == offset).sum() > 20, offset
    assert {0, 4, 5, 255, 256, 511, 512, 999} <= set(targets.flat)
