"""Options in forms that a workload cannot express."""

import ml_dtypes
import numpy as np
import pytest
from places import CASES, changed

from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs


@pytest.mark.parametrize("shape", [(150,), (37, 1), (4, 1, 150), (4, 4, 37, 150)], ids=str)
def test_dense_mask_broadcasts(place, shape):
    """(37, 1) hides whole rows."""
    place.check(make_inputs(CASES["boolean-mask"]).with_arrays(mask=np.random.default_rng(0).random(shape) < 0.6))


def test_float32_mask_on_half_inputs(place):
    call = make_inputs(changed("tree-mask", mask="additive"))
    mask = call.arrays["mask"].astype(np.float32) * np.float32(1.001)
    mask[-1] = -np.inf
    place.check(call.with_arrays(mask=mask))


def test_lowest_number_in_a_mask_is_not_minus_infinity(place):
    """As in PyTorch, a row that holds nothing else sees all its keys alike."""
    call = make_inputs(CASES["additive-mask"])
    mask = np.maximum(call.arrays["mask"], ml_dtypes.finfo(call.q.dtype).min)
    mask[:, :, 3] = mask.min()
    call = call.with_arrays(mask=mask)
    Checker(call).check(place.run(call)[0])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_mask_lens(place, dtype):
    call = make_inputs(changed("tree-mask", [(9, 300), (4, 40), (6, 20), (2, 50)]))
    mask = np.random.default_rng(0).random((len(call.q), 70)) < 0.5
    place.check(call.with_arrays(mask=mask, mask_lens=np.array([70, 0, 33, 1], dtype)))


@pytest.mark.parametrize("given", [("q_positions",), ("kv_offsets",), ("q_positions", "kv_offsets")], ids="+".join)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_rope_positions(place, given, dtype):
    call, rng = make_inputs(CASES["rope"]), np.random.default_rng(0)
    counts = {"q_positions": len(call.q), "kv_offsets": len(call.kv_lens)}
    place.check(call.with_arrays(**{name: rng.integers(-(10**6), 10**7, counts[name], dtype) for name in given}))


@pytest.mark.parametrize("shape", [(1,), (2,), (4, 1), (4, 2)], ids=str)
def test_cache_scales_as_arrays(place, shape):
    call, rng = make_inputs(CASES["fp8-prefill"]), np.random.default_rng(0)
    call = call.with_arrays(**{name: rng.uniform(0.3, 2, shape).astype(np.float32) for name in ("k_scale", "v_scale")})
    del call.options["k_scale"], call.options["v_scale"]
    place.check(call)


def test_head_values_in_the_type_of_q(place):
    call = make_inputs(changed("sinks", alibi_slopes=True))
    place.check(call.with_arrays(**{x: call.arrays[x].astype(call.q.dtype) for x in ("sinks", "alibi_slopes")}))


def test_extreme_sinks(place):
    place.check(make_inputs(CASES["sinks"]).with_arrays(sinks=np.array([-np.inf, -500, 0, 500], np.float32)))
