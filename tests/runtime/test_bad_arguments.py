"""Each error names the argument, what was given and what is needed."""

from functools import partial

import numpy as np
import pytest
import tvm_ffi
from runtime.examples import DECODE, DENSE, PUBLIC, RAGGED, arguments, inputs, run

import attn_tune as at

Q, K, V = (inputs(DENSE).arrays[name] for name in "qkv")
PAGED = arguments(inputs(DECODE))
PAGES, TABLE, LENGTHS = PAGED["k_pages"], PAGED["page_table"], PAGED["kv_lens"]
NEW, LSE, QKV = K[0, :2], np.zeros(Q.shape[:-1], np.float32), np.zeros((3, 512), np.float16)
SHARED = K.copy()
READ_ONLY = np.frombuffer(Q.tobytes(), Q.dtype).reshape(Q.shape)
WITH_GAPS = np.repeat(Q, 2, axis=-1)[..., ::2]

BAD_DENSE = [
    ({"q": Q[0]}, ["q ", "[3, 4, 64]", "[batch, tokens, heads, dim]"]),
    ({"v": V[0]}, ["v ", "[20, 2, 64]", "[batch, tokens, heads, dim]"]),
    ({"q": Q.tolist()}, ["q ", "list", "tensor"]),
    ({"k": None}, ["k ", "None", "tensor"]),
    ({"v": 3}, ["v is 3", "tensor"]),
    ({"q": Q.astype(np.float64)}, ["of q", "float64", "float16, bfloat16, float32"]),
    ({"q": Q.astype(">f2")}, ["of q", ">f2", "float16"]),
    ({"k": K.astype(np.float32)}, ["k is float32", "must be float16"]),
    ({"q": Q[:, :, :3]}, ["q_heads is 3", "multiple of kv_heads, 2"]),
    ({"q": Q[..., :60], "k": K[..., :60]}, ["head_dim is 60", "multiple of 8"]),
    ({"k": K[..., :32]}, ["k ", "[2, 20, 2, 32]", "2, 64]"]),
    ({"v": V[:, :5]}, ["v ", "[2, 5, 2, 64]", "kv_len = 20"]),
    ({"k": K[:1], "v": V[:1]}, ["k ", "[1, 20, 2, 64]", "batch = 2"]),
    ({"q": tvm_ffi.from_dlpack(WITH_GAPS)}, ["q has strides", "contiguous"]),
    ({"q": np.zeros(Q.shape, "f2,u1")["f0"]}, ["q cannot be shared", "strides"]),
    ({"casual": True}, ["'casual'", "did you mean 'causal'"]),
    ({"attn_mask": np.ones((3, 20), bool)}, ["'attn_mask'", "mask"]),
    ({"kv_layout": "NHD"}, ["unknown option 'kv_layout'"]),
    ({"page_indptr": LENGTHS}, ["page_indptr", "paged_attention"]),
    ({"mask_lens": LENGTHS}, ["mask_lens", "ragged or paged"]),
    ({"q_positions": LENGTHS}, ["q_positions", "rope"]),
    ({"causal": "yes"}, ["causal is 'yes'", "true or false"]),
    ({"causal": np.ones(2, bool)}, ["causal", "ndarray", "true or false"]),
    ({"scale": float("nan")}, ["scale is nan", "finite"]),
    ({"scale": 1e40}, ["scale is 1e+40", "float32"]),
    ({"scale": np.ones(1)}, ["scale", "ndarray", "Python number"]),
    ({"window": (4, 0)}, ["window", "tuple", "one whole number"]),
    ({"window": -1}, ["window is -1", "from 1"]),
    ({"softcap": 0}, ["softcap is 0", "positive"]),
    ({"max_kv_len": 2.5}, ["max_kv_len is 2.5", "whole number"]),
    ({"rope": {"base": 100}}, ["rope", "dict", "attn_tune.Rope"]),
    ({"rope": at.Rope(rotary_dim=128)}, ["rotary_dim is 128", "to 64"]),
    ({"sinks": [1.0] * 4}, ["sinks", "list", "tensor"]),
    ({"alibi_slopes": np.zeros(4)}, ["alibi_slopes is float64", "float32"]),
    ({"mask": np.ones((3, 20), np.int32)}, ["mask", "int32", "bool"]),
    ({"mask": np.ones((3, 21), bool)}, ["mask", "[3, 21]", "broadcasts", "kv_len = 20"]),
    ({"k_scale": 2.0}, ["k_scale", "float8_e4m3fn"]),
    ({"shared_prefix": 16}, ["shared_prefix", "paged_attention"]),
    ({"batch_invariant": "yes"}, ["batch_invariant is 'yes'", "true or false"]),
    ({"stream": 1}, ["stream", "CPU"]),
    ({"out": Q[:1].copy()}, ["out ", "[1, 3, 4, 64]", "batch = 2"]),
    ({"out": Q.astype(np.float32)}, ["out is float32", "must be float16"]),
    ({"out": READ_ONLY}, ["out is read-only"]),
    ({"out": WITH_GAPS}, ["out ", "last axis must be contiguous"]),
    ({"out": np.lib.stride_tricks.as_strided(Q.copy(), strides=(0, *Q.strides[1:]))}, ["out ", "broadcast"]),
    ({"k": SHARED, "out": SHARED.ravel()[64 : 64 + Q.size].reshape(Q.shape)}, ["out overlaps k", "its own"]),
    ({"v": SHARED, "out": SHARED.reshape(2, 10, 4, 64)[:, :3]}, ["out overlaps v", "its own"]),
]
BAD_PAGED = [
    ({"q": Q}, ["q ", "[2, 3, 4, 64]", "[tokens, heads, dim]"]),
    ({"k_pages": PAGES[0]}, ["k_pages", "[16, 2, 64]", "[pages, page_size, kv_heads, dim]"]),
    ({"v_pages": PAGES[:3]}, ["v_pages", "[3, 16, 2, 64]", f"pages = {len(PAGES)}"]),
    ({"kv_lens": [300, 41]}, ["kv_lens", "list", "tensor"]),
    ({"kv_lens": LENGTHS.astype(np.uint32)}, ["kv_lens is uint32", "int32 or int64"]),
    ({"page_table": TABLE[:1]}, ["page_table", "[1, 19]", "batch = 2"]),
    ({"page_table": TABLE.ravel()}, ["page_table", "[38]", "[batch, max_pages]"]),
    ({"q": Q[0]}, ["q_indptr", "one query", "3", "2"]),
    ({"q_indptr": np.array([0, 1])}, ["q_indptr", "[2]", "[batch + 1]"]),
    ({"kv_layout": "nhd"}, ["kv_layout 'nhd'", "NHD, HND"]),
    ({"kv_ends": LENGTHS}, ["kv_ends", "dense"]),
    ({"shared_prefix": -16}, ["shared_prefix is -16", "from 0"]),
    ({"shared_prefix": [16]}, ["shared_prefix", "list"]),
    ({"shared_prefix": LENGTHS}, ["shared_prefix", "[2]", "prefix_indptr"]),
    ({"prefix_indptr": LENGTHS}, ["prefix_indptr", "shared_prefix"]),
    ({"kv_indptr": LENGTHS}, ["unknown option 'kv_indptr'"]),
]
BAD_INDICES = [
    (DECODE, {"page_table": np.where(TABLE[1, 2] == TABLE, 99, TABLE)}, ["page_table[1, 2] is 99", "0 to 22"]),
    (DECODE, {"kv_lens": np.array([300, 305])}, ["kv_lens[1] is 305", "0 to 304"]),
    (DECODE, {"kv_lens": np.array([-1, 41])}, ["kv_lens[0] is -1", "0 to 304"]),
    (DECODE, {"kv_lens": np.array([2**32, 41])}, ["kv_lens[0] is 4294967296"]),
    (DENSE, {"kv_ends": np.array([20, 21])}, ["kv_ends[1] is 21", "0 to 20"]),
    (DENSE, {"kv_starts": np.array([9, 0]), "kv_ends": np.array([8, 8])}, ["kv_starts[0] is 9", "0 to 8"]),
    (RAGGED, {"q_indptr": np.array([0, 3, 2])}, ["q_indptr[2] is 2", "rise"]),
    (RAGGED, {"kv_indptr": np.array([0, 20, 54])}, ["kv_indptr[2] is 54", "to 53"]),
]
BAD_OTHERS = {
    "no-parts": (lambda: at.merge_states([], []), ["outs and lses", "1 to 32"]),
    "uneven-parts": (lambda: at.merge_states([Q, Q], [LSE]), ["outs and lses", "one length"]),
    "half-lse": (lambda: at.merge_states([Q, Q], [LSE, Q[..., 0]]), ["lses[1] is float16", "float32"]),
    "part-shape": (lambda: at.merge_states([Q, Q[:1]], [LSE, LSE]), ["outs[1]", "[1, 3, 4, 64]", "batch = 2"]),
    "slots-list": (lambda: at.append_kv(NEW, NEW, PAGES, PAGES, [0, 1]), ["slots", "list", "tensor"]),
    "slot": (lambda: at.append_kv(NEW, NEW, PAGES.copy(), PAGES.copy(), np.array([0, 368])), ["slots[1] is 368"]),
    "qkv-width": (lambda: at.split_qkv(QKV[:, :500], 4, 2), ["qkv", "[3, 500]", "4 + 2 x 2 heads"]),
    "heads": (lambda: at.split_qkv(QKV, 4.0, 2), ["q_heads is 4.0", "whole number"]),
    "half-a-cache": (lambda: at.split_qkv(QKV, 4, 2, k_pages=PAGES), ["v_pages is None", "tensor"]),
    "positions": (lambda: at.split_qkv(QKV, 4, 2, positions=np.arange(3)), ["positions", "rope"]),
    "workload": (lambda: at.lookup({}), ["workload lacks 'q_heads'"]),
    "target": (lambda: at.lookup(DECODE, "gpu"), ["target 'gpu'", "cuda"]),
    "workloads": (lambda: at.warmup(3), ["workloads is 3", "list"]),
    "db": (lambda: at.Dispatcher(3), ["db is 3", "path"]),
    "bundle": (lambda: at.load(None), ["bundle_dir is None", "path"]),
}


def assert_refused(call, phrases):
    with pytest.raises(at.InputError) as caught:
        call()
    assert all(phrase in str(caught.value) for phrase in phrases), caught.value
    assert "\n" not in str(caught.value)


def last_name(value):
    return list(value)[-1] if isinstance(value, dict) else ""


@pytest.mark.parametrize(
    ("case", "changes", "phrases"),
    [*((DENSE, *bad) for bad in BAD_DENSE), *((DECODE, *bad) for bad in BAD_PAGED)],
    ids=last_name,
)
def test_attention(case, changes, phrases):
    run(at, inputs(case))  # a plan for a like call must not let the bad one through
    assert_refused(lambda: run(at, inputs(case), **changes), phrases)


def test_a_repeated_torch_call_is_checked_as_well():
    torch = pytest.importorskip("torch")

    def shared(value):
        fits = isinstance(value, np.ndarray) and value.dtype.isnative and value.flags.writeable
        return torch.from_numpy(value) if fits and value.strides[-1] % value.itemsize == 0 else value

    cases = [*((DENSE, *bad) for bad in BAD_DENSE), *((DECODE, *bad) for bad in BAD_PAGED), *BAD_INDICES]
    for case, changes, phrases in cases:
        given = arguments(inputs(case), shared)
        given |= {"out": torch.empty_like(given["q"])} if "out" in changes else {}
        call = partial(getattr(at, PUBLIC[case.spec.layout]), **given)
        call(), call()
        bad = {name: shared(value) for name, value in changes.items()}
        assert_refused(partial(call, **bad), [phrase for phrase in phrases if phrase != "ndarray"])


@pytest.mark.parametrize("checking", ["0", "1"])
@pytest.mark.parametrize(("case", "changes", "phrases"), BAD_INDICES, ids=last_name)
def test_an_index_outside_its_array(case, changes, phrases, checking, monkeypatch):
    monkeypatch.setenv("ATTN_TUNE_CHECK", checking)
    calls, out = at.Dispatcher(), np.full_like(inputs(case).arrays["q"], 7)
    assert_refused(lambda: run(calls, inputs(case), **changes, out=out), phrases)
    assert checking == "0" or (out == 7).all()  # refused before the launch
    assert np.isfinite(run(calls, inputs(case))).all()


@pytest.mark.parametrize("name", BAD_OTHERS)
def test_other_calls(name):
    assert_refused(*BAD_OTHERS[name])


def test_torch_tensors_without_memory():
    torch = pytest.importorskip("torch")
    q, k = torch.from_numpy(Q), torch.from_numpy(K)
    assert_refused(lambda: at.attention(q.to("meta"), k.to("meta"), k.to("meta")), ["meta"])
    assert_refused(lambda: at.attention(q, k.to("meta"), k), ["k cannot be shared", "meta"])
    assert_refused(lambda: at.attention(q, k, k.to_sparse()), ["v cannot be shared"])


def test_errors_have_one_base():
    kinds = at.InputError, at.TargetUnavailableError, at.CompileError, at.WrongResultError
    assert all(issubclass(kind, at.AttnTuneError) for kind in kinds) and issubclass(at.InputError, ValueError)
