"""The checker against a tiled NumPy kernel, right and broken in the ways that real ones break."""

import numpy as np
import pytest
from problem.shorthand import workload

from attn_tune.errors import WrongResultError
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs, with_needles
from attn_tune.problem.reference import attend_all

TILE = 64
DTYPES = ["float16", "bfloat16", "float32"]


def causal(positions, keys):
    return keys <= positions


def kernel(call, sees=causal, accumulator=np.float32):
    """Online softmax over tiles of keys, with the weights rounded to the inputs' type as on tensor cores."""
    dtype = call.q.dtype
    out, lse = np.empty(call.q.shape, dtype), np.empty(call.q.shape[:2], np.float32)
    for sequence, kv_len in enumerate(call.kv_lens):
        start, end = call.q_starts[sequence : sequence + 2]
        positions = np.arange(kv_len - (end - start), kv_len)[:, None, None]
        for kv_head in range(call.kv_heads):
            where = slice(start, end), call.query_heads(kv_head)
            q = call.q[where].astype(np.float32)
            top = np.full((*q.shape[:2], 1), -1e30, np.float32)
            total, summed = np.zeros_like(top), np.zeros(q.shape, accumulator)
            for first in range(0, kv_len, TILE):
                keys = np.arange(first, min(first + TILE, kv_len))
                k, v = (call.cached(name, sequence, kv_head, keys).astype(np.float32) for name in "kv")
                scores = np.where(sees(positions, keys), q @ k.T * call.scale, -np.inf)
                new_top = np.maximum(top, scores.max(axis=-1, keepdims=True))
                weights, fade, top = np.exp(scores - new_top), np.exp(top - new_top), new_top
                total = total * fade + weights.sum(axis=-1, keepdims=True)
                summed = (summed * fade + weights.astype(dtype).astype(np.float32) @ v).astype(accumulator)
            with np.errstate(divide="ignore"):
                out[where], lse[where] = summed / np.where(total == 0, 1, total), (top + np.log(total))[..., 0]
    return out, lse


def inputs(*batch, **options):
    return make_inputs(workload(*batch, **{"causal": True, "head_dim": 64} | options))


def assert_refused(call, message, *result):
    with pytest.raises(WrongResultError, match=message):
        Checker(call).check(*result)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "batch", [[(1, 1, 16384)], [(1, 150, 150)], [(2, 1, 1), (1, 3, 0), (1, 0, 9), (1, 9, 4), (1, 20, 300)]], ids=str
)
def test_accepts_a_right_kernel(dtype, batch):
    random = inputs(*batch, dtype=dtype)
    for call in (random, with_needles(random)):
        Checker(call).check(*kernel(call))


def test_a_rotated_key_midway_between_two_numbers_may_become_either():
    call = inputs((1, 1, 1), q_heads=1, kv_heads=1, layout="ragged", rope={"factor": 1.5})
    call.arrays["q"][:], call.arrays["k"][:] = 0, 0
    call.arrays["q"][0, 0, :2], call.arrays["k"][0, 0, :2] = 8, (1 + 2**-10, 1 + 3 * 2**-10)
    out, lse = attend_all(call)  # at position 0 the factor puts both on ties, whose even neighbours' errors cancel
    half_step = 1.5 * 8 * 2**-11 * call.scale
    for steps in (-2, 0, 2):
        Checker(call).check(out.astype(np.float16), lse + steps * half_step)
    assert_refused(call, "lse", out.astype(np.float16), lse + 6 * half_step)


@pytest.mark.parametrize("dtype", DTYPES)
def test_64_keys_lost_from_a_long_sequence(dtype):
    call = inputs((1, 1, 32768), dtype=dtype, kv_heads=1)
    out, _ = kernel(call, lambda _, keys: keys // 64 != 100)
    assert np.abs(out.astype(float) - attend_all(call)[0]).max() < 1e-2, "a fixed tolerance would pass this"
    assert_refused(call, "the reference is", out)


@pytest.mark.parametrize("lost", [0, 255, 256, 16383])
def test_needles_expose_one_lost_key_that_random_inputs_hide(lost):
    def sees(_, keys):
        return keys != lost

    random = inputs((1, 8, 16384), dtype="bfloat16", q_heads=64, kv_heads=1, scale=0.01, causal=False)
    Checker(random).check(kernel(random, sees)[0])
    with pytest.raises(WrongResultError, match="the reference is"):
        for seed in range(8):  # each draw aims at a sample of the inner edges
            call = with_needles(random, seed)
            Checker(call).check(kernel(call, sees)[0])


EDGE_FAULTS = {
    "leaked future key": lambda positions, keys: (keys <= positions + 1) & (keys > positions - 1000),
    "lost diagonal": lambda positions, keys: (keys < positions) & (keys > positions - 1000),
    "window too wide": lambda positions, keys: (keys <= positions) & (keys >= positions - 1000),
    "window too narrow": lambda positions, keys: (keys <= positions) & (keys > positions - 999),
    "first key of each tile": lambda positions, keys: (keys <= positions) & (keys > positions - 1000) & (keys % 64 > 0),
}


@pytest.mark.parametrize("fault", EDGE_FAULTS)
def test_needles_expose_a_wrong_edge(fault):
    call = with_needles(inputs((1, 16, 2000), dtype="bfloat16", window=1000))
    Checker(call).check(*kernel(call, lambda positions, keys: (keys <= positions) & (keys > positions - 1000)))
    assert_refused(call, "the reference is", kernel(call, EDGE_FAULTS[fault])[0])


def test_sums_kept_in_half_precision():
    call = inputs((1, 1, 16384))
    assert_refused(call, "the reference is", kernel(call, accumulator=np.float16)[0])


def test_float32_computed_with_the_mantissa_of_tf32():
    call = inputs((1, 8, 200), dtype="float32")
    coarse = call.with_arrays(**{name: call.arrays[name].astype(np.float16).astype(np.float32) for name in "qk"})
    assert_refused(call, "the reference is", kernel(coarse)[0])


def test_long_sequence_gets_no_slack_from_a_short_one():
    call = inputs((1, 1, 2), (1, 1, 8192), dtype="bfloat16")
    out, _ = kernel(call)
    out[1] *= 1.05
    assert_refused(call, "of sequence 1", out)


def test_heads_in_the_wrong_group():
    call = inputs((2, 1, 50))
    assert_refused(call, "the reference is", kernel(call.with_arrays(v=call.arrays["v"][:, :, ::-1]))[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_any_element_that_is_not_finite_is_reported_first(dtype, value):
    call = inputs((1, 400, 8), dtype=dtype)
    out = np.zeros_like(call.q)
    out[321, 1, 5] = value
    assert_refused(call, r"out\[321, 1, 5\] is -?(nan|inf)", out)


@pytest.mark.parametrize("row", [0, -1])
def test_sampling_keeps_the_first_and_last_rows(row):
    call = inputs((1, 1000, 1000), q_heads=16, kv_heads=1, head_dim=8)
    out, _ = kernel(call)
    out[row] = 0
    assert_refused(call, rf"out\[{row % 1000}, ", out)


def test_unwritten_row():
    call = inputs((3, 2, 40))
    out, lse = kernel(call)
    unwritten = np.arange(6)[:, None] == 4
    assert_refused(call, r"out\[4, 0, 0\] is nan: not written", np.where(unwritten[..., None], np.nan, out), lse)
    assert_refused(call, r"lse\[4, 0\] is NaN", out, np.where(unwritten, np.nan, lse))


@pytest.mark.parametrize("dtype", DTYPES)
def test_log_sum_exp_in_base_2_or_slightly_off(dtype):
    call = inputs((2, 3, 100), dtype=dtype)
    out, lse = kernel(call)
    for wrong in (lse / np.log(2), lse + 1e-3):
        assert_refused(call, r"lse\[.*the reference is", out, wrong)


def test_row_without_keys_must_be_zero_and_minus_infinity():
    call = inputs((1, 1, 0), (1, 1, 9))
    out, lse = kernel(call)
    assert_refused(call, "the reference is -inf", out, lse.clip(-5e4))
    out[0] = 1e-4
    assert_refused(call, "the reference is 0", out, lse)


def test_padding_rows_must_be_zero():
    call = inputs((2, 2, 9))
    out, _ = kernel(call)
    padded = call.with_arrays(q=np.concatenate([call.q, call.q]))
    Checker(padded).check(np.concatenate([out, np.zeros_like(out)]))
    assert_refused(padded, "padding row", np.concatenate([out, out]))
