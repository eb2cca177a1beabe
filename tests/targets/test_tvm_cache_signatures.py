"""WebGPU kernels, called as TVM's paged KV cache calls its own, on 512-wide float32 heads."""

import os
from dataclasses import replace

import numpy as np
import pytest
from places import on

from attn_tune.kernels.families import default_config
from attn_tune.kernels.signatures.routes import Route
from attn_tune.kernels.signatures.tvm_cache import EMPTY_LSE, PAGE_SIZE, CacheAttention
from attn_tune.problem.call import Call
from attn_tune.problem.inputs import indptr
from attn_tune.problem.reference import attend_all
from attn_tune.problem.rope import Rope
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.runtime.options import rope_constants
from attn_tune.targets import open_target

Q_LENS, Q_HEADS, KV_HEADS, DIM, SCALE = np.array([7, 17]), 8, 2, 512, 0.05
WINDOW, SINKS, SLID = 100, np.array([1, 5]), np.array([3, 40])  # the last: stored keys between sinks and window
OFFSETS, SHAPE = np.array([3, 70_000], np.int32), Shape(2, 24, 512, 17)
RAGGED = Spec(Q_HEADS, KV_HEADS, DIM, DIM, "float32", "float32", "ragged", causal=True)
PAGED = replace(RAGGED, layout="paged", kv_layout="HND", page_size=PAGE_SIZE, page_list="csr")
SPECS = {"ragged": RAGGED, "paged": PAGED, "sliding": replace(PAGED, page_size=1, window=True)}
EVERY_FORM = [(form, rope) for form in SPECS for rope in (False, True)]


def program(form, rope, device):
    spec = replace(SPECS[form], rotary_dim=DIM * rope)
    turns = np.from_dlpack(rope_constants(Rope(), DIM, open_target("cpu"))["rope_turns"]).tolist() * rope
    routes = (Route(False, SHAPE, default_config(spec, SHAPE, device)),)
    return CacheAttention(spec, routes, device.units, form == "sliding", WINDOW * spec.window, tuple(turns))


def in_pages(k, v, kv_lens, sliding):
    """The cache's arguments. Slots that hold no key in use hold NaN."""
    sinks, slid = (SINKS, SLID) if sliding else ([0, 0], [0, 0])
    counts = -(-(kv_lens + slid) // PAGE_SIZE)
    order = np.random.default_rng(0).permutation(counts.sum())
    pages = np.full((counts.sum(), 2, KV_HEADS, PAGE_SIZE, DIM), np.nan, np.float32)
    for sequence, keys in enumerate(map(np.arange, kv_lens)):
        slots = keys + slid[sequence] * (keys >= sinks[sequence])
        own = order[indptr(counts)[sequence] + slots // PAGE_SIZE]
        pages[own, :, :, slots % PAGE_SIZE] = np.stack([k, v], 1)[indptr(kv_lens)[sequence] + keys]
    last = (kv_lens + slid - 1) % PAGE_SIZE + 1
    lengths = np.array([last, SINKS + SLID, SINKS] if sliding else last, np.int32)
    return pages, indptr(counts), order.astype(np.int32), lengths


def visible(form, causal, kv_lens):
    """A sliding cache's queries come after all of its keys."""
    keys, rows = np.arange(kv_lens.max()), []
    for q_len, kv_len in zip(Q_LENS, kv_lens, strict=True):
        tokens = np.arange(q_len)[:, None]
        rule = kv_len + tokens - keys < WINDOW if form == "sliding" else keys <= kv_len - q_len + tokens
        rows.append(rule | (not causal))
    return np.concatenate(rows)


@on("webgpu")
@pytest.mark.parametrize(("form", "rope"), EVERY_FORM if "ATTN_TUNE_TEST_PLACES" in os.environ else EVERY_FORM[-1:])
@pytest.mark.parametrize("kv_lens", [np.array([1, 513]), np.array([23, 513])], ids=["1", "23"])
@pytest.mark.parametrize("causal", [0, 1])
def test_attention(place, form, rope, kv_lens, causal):
    rng, target = np.random.default_rng(0), place.target
    q = rng.standard_normal((Q_LENS.sum(), Q_HEADS, DIM), np.float32)
    k, v = rng.standard_normal((2, kv_lens.sum(), KV_HEADS, DIM), np.float32)
    positions = (np.repeat(OFFSETS + kv_lens, Q_LENS) + np.arange(len(q))).astype(np.int32)
    if form == "ragged":
        keys = k, v, indptr(kv_lens), positions, OFFSETS
    else:
        keys = *in_pages(k, v, kv_lens, form == "sliding"), OFFSETS, positions
    out, lse = (target.upload(np.full(shape, np.nan, np.float32)) for shape in (q.shape, q.shape[:-1]))
    function = place.load(program(form, rope, target.device))
    function(*map(target.upload, (q, indptr(Q_LENS), *keys)), out, lse, causal, int(rope), 1.0, 10_000.0, SCALE)

    arrays = {"q": q, "k": k, "v": v, "q_indptr": indptr(Q_LENS), "kv_indptr": indptr(kv_lens)}
    arrays |= {"mask": visible(form, causal, kv_lens), "mask_lens": kv_lens}
    arrays |= {"q_positions": positions, "kv_offsets": OFFSETS}
    right_out, right_lse = attend_all(Call("ragged", arrays, {"scale": SCALE, "rope": Rope() if rope else None}))
    np.testing.assert_allclose(target.download(out), right_out, rtol=2e-4, atol=2e-5)
    np.testing.assert_allclose(target.download(lse), np.maximum(right_lse / np.log(2), EMPTY_LSE), rtol=0, atol=2e-5)
