"""The reference against independent implementations, and against itself across layouts."""

from types import SimpleNamespace

import numpy as np
import pytest
from problem.shorthand import workload

from attn_tune.problem.call import Call
from attn_tune.problem.inputs import make_inputs
from attn_tune.problem.reference import attend_all
from attn_tune.problem.rope import Rope

BATCH, HEADS, KV_HEADS, DIM, Q_LEN, KV_LEN = 2, 6, 2, 16, 7, 19
DISTANCE = np.arange(KV_LEN - Q_LEN, KV_LEN)[:, None] - np.arange(KV_LEN)
CAUSAL = DISTANCE >= 0


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def dense(kv_heads=KV_HEADS, v_dim=DIM, **options):
    arrays = {
        "q": normal(BATCH, Q_LEN, HEADS, DIM, seed=1),
        "k": normal(BATCH, KV_LEN, kv_heads, DIM, seed=2),
        "v": normal(BATCH, KV_LEN, kv_heads, v_dim, seed=3),
    }
    return Call("dense", arrays, options)


def heads_first(torch, call):
    return [torch.from_numpy(call.arrays[name]).transpose(1, 2) for name in "qkv"]


def additive(visible):
    return np.where(visible, 0, -np.inf)


def assert_same(result, expected, tolerance=1e-12):
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, equal_nan=False)


SLOPES = np.linspace(0.05, 0.5, HEADS)
BOOLEAN = normal(BATCH, 1, Q_LEN, KV_LEN) > -0.5
BIAS = normal(HEADS, Q_LEN, KV_LEN)
STARTS, ENDS = np.array([3, 0]), np.array([19, 12])
PADDED = (np.arange(KV_LEN) >= STARTS[:, None, None]) & ((ENDS - KV_LEN)[:, None, None] + DISTANCE >= 0)
# Each call with the term that it adds to the scores.
DENSE_CASES = {
    "plain": (dense(), np.zeros(DISTANCE.shape)),
    "causal": (dense(causal=True, scale=0.7), additive(CAUSAL)),
    "narrow-values": (dense(kv_heads=1, v_dim=8, causal=True), additive(CAUSAL)),
    "window": (dense(causal=True, window=5), additive(CAUSAL & (DISTANCE < 5))),
    "two-sided-window": (dense(window=3), additive(abs(DISTANCE) < 3)),
    "sink-tokens": (
        dense(causal=True, window=5, sink_tokens=2),
        additive(CAUSAL & ((DISTANCE < 5) | (np.arange(KV_LEN) < 2))),
    ),
    "alibi": (dense().with_arrays(alibi_slopes=SLOPES), -SLOPES[:, None, None] * abs(DISTANCE)),
    "boolean": (dense(causal=True).with_arrays(mask=BOOLEAN), additive(BOOLEAN & CAUSAL)),
    "additive": (dense().with_arrays(mask=BIAS), BIAS),
    "padded": (dense(causal=True).with_arrays(kv_starts=STARTS, kv_ends=ENDS), additive(PADDED[:, None])),
}


@pytest.mark.parametrize("name", DENSE_CASES)
def test_matches_pytorch(torch, name):
    call, bias = DENSE_CASES[name]
    (q, k, v), bias = heads_first(torch, call), torch.from_numpy(bias)
    scale = call.options.get("scale")
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    scores = q @ k.repeat_interleave(HEADS // k.shape[1], 1).mT * (scale or DIM**-0.5) + bias
    out, lse = attend_all(call)
    assert_same(out, expected.transpose(1, 2))
    assert_same(lse, scores.logsumexp(-1).transpose(1, 2))


def modeling(name):
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


def eager(torch, model, call, visible, sinks=None, **options):
    module = SimpleNamespace(training=False, num_key_value_groups=HEADS // call.kv_heads, sinks=sinks)
    mask = torch.from_numpy(additive(visible))[None, None]
    return modeling(model).eager_attention_forward(module, *heads_first(torch, call), mask, **options)[0]


def test_matches_gpt2_with_the_scale_of_its_third_layer(torch):
    call = dense(kv_heads=HEADS, causal=True, scale=DIM**-0.5 / 3)
    assert_same(attend_all(call)[0], eager(torch, "gpt2", call, CAUSAL, scaling=DIM**-0.5 / 3))


def test_matches_gemma2_with_softcap_and_window(torch):
    call = dense(causal=True, scale=0.9, softcap=2.0, window=5)
    expected = eager(torch, "gemma2", call, CAUSAL & (DISTANCE < 5), scaling=0.9, softcap=2.0)
    assert_same(attend_all(call)[0], expected, 1e-6)  # its softmax is in float32


def test_matches_gpt_oss_with_sinks_and_window(torch):
    sinks = 2 * normal(HEADS)
    call = dense(causal=True, window=5).with_arrays(sinks=sinks)
    expected = eager(torch, "gpt_oss", call, CAUSAL & (DISTANCE < 5), torch.from_numpy(sinks), scaling=DIM**-0.5)
    assert_same(attend_all(call)[0], expected)


def test_window_is_that_of_transformers(torch):
    is_visible = pytest.importorskip("transformers.masking_utils").sliding_window_causal_mask_function(5)
    mask = is_visible(0, 0, torch.arange(KV_LEN - Q_LEN, KV_LEN)[:, None], torch.arange(KV_LEN)).numpy()
    assert_same(attend_all(dense(causal=True, window=5))[0], attend_all(dense().with_arrays(mask=mask))[0])


def test_rope_matches_rotating_beforehand_with_transformers(torch):
    offsets, q_positions = np.array([0, 1000]), np.random.default_rng(0).integers(0, 2000, (BATCH, Q_LEN))
    call = dense(causal=True)

    def rotated(name, positions):
        angles = torch.from_numpy(np.tile(positions[..., None] * 500.0 ** -(np.arange(0, DIM, 2) / DIM), 2))
        values = torch.from_numpy(call.arrays[name])
        return modeling("gemma2").apply_rotary_pos_emb(values, values, angles.cos(), angles.sin(), 2)[0].numpy()

    k_positions = offsets[:, None] + np.arange(KV_LEN)
    fused = call.with_options(rope=Rope(base=500.0)).with_arrays(kv_offsets=offsets)
    for given, positions in (
        (fused, k_positions[:, -Q_LEN:]),
        (fused.with_arrays(q_positions=q_positions), q_positions),
    ):
        before = call.with_arrays(q=rotated("q", positions), k=rotated("k", k_positions))
        assert_same(attend_all(given)[0], attend_all(before)[0], 1e-10)


def sequence_as_dense(call, sequence, kv_len):
    """Gathers one sequence key by key, without the addressing that the reference uses."""
    arrays = call.arrays

    def row(name, key):
        if call.layout == "ragged":
            return arrays[name][arrays["kv_indptr"][sequence] + key]
        pages = arrays[name].swapaxes(1, 2) if call.options["kv_layout"] == "HND" else arrays[name]
        page, slot = divmod(key, pages.shape[1])
        at = arrays["page_indptr"][sequence] + page if "page_indptr" in arrays else (sequence, page)
        return pages[arrays["page_table"][at], slot]

    rows = slice(*arrays["q_indptr"][sequence : sequence + 2])
    real = {
        name: np.array([[row(name, key) for key in range(kv_len)]], float) * call.options.get(f"{name}_scale", 1)
        for name in "kv"
    }
    own = Call("dense", {"q": arrays["q"][None, rows], **real}, {"causal": True})
    if "mask" in arrays:
        q_len = rows.stop - rows.start
        own = own.with_arrays(mask=np.hstack([np.ones((q_len, kv_len - q_len), bool), arrays["mask"][rows, :q_len]]))
    return rows, own


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "ragged"},
        {"page_size": 1},
        {"page_size": 16, "kv_layout": "HND"},
        {"page_size": 5, "page_list": "csr"},
        {"kv_dtype": "float8_e4m3fn"},
        {"v_dim": 16, "v_in_k": True},
        {"mask": "tree"},
    ],
    ids=str,
)
def test_layouts_agree_with_dense(options):
    problem = workload((1, 6, 33), (2, 1, 16), (1, 4, 4), causal=True, **options)
    call = make_inputs(problem)
    out, lse = attend_all(call)
    for sequence, kv_len in enumerate(problem.kv_lens):
        rows, own = sequence_as_dense(call, sequence, kv_len)
        own_out, own_lse = attend_all(own)
        assert_same(out[rows], own_out[0])
        assert_same(lse[rows], own_lse[0])


@pytest.mark.parametrize("sinks", [False, True])
def test_rows_that_see_no_key(sinks):
    call = make_inputs(workload((1, 2, 0), (1, 0, 5), (1, 5, 3), causal=True, sinks=sinks))
    call = call.with_arrays(q=np.concatenate([call.q, call.q[:1]]))  # a padding row
    out, lse = attend_all(call)
    blind, seeing = [0, 1, 2, 3, 7], [4, 5, 6]
    assert not out[blind].any()
    assert (lse[blind] == (call.arrays["sinks"] if sinks else -np.inf)).all()
    assert out[seeing].all() and np.isfinite(lse[seeing]).all()


@pytest.mark.parametrize("score", [-1e30, 0.0, 1e30])
def test_equal_scores_of_any_size_give_the_mean(score):
    call = dense(kv_heads=HEADS, scale=score)
    call = call.with_arrays(q=np.ones_like(call.arrays["q"]), k=np.ones_like(call.arrays["k"]))
    assert_same(attend_all(call)[0], call.arrays["v"].mean(axis=1, keepdims=True).repeat(Q_LEN, axis=1))
