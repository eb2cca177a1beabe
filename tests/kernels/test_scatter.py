"""append_kv and split_qkv."""

import numpy as np
import pytest
from places import on, on_each_target

from attn_tune.errors import InputError
from attn_tune.problem.dtypes import CACHE_FLOATS, FLOATS, FP8, FP8_MAX, roundoff
from attn_tune.problem.reference import exact, rotate
from attn_tune.problem.rope import Rope

TOKENS, Q_HEADS, KV_HEADS, DIM, PAGES, PAGE_SIZE = 37, 3, 2, 64, 9, 5
UNTOUCHED = 3.0


def normal(*shape, dtype="float16"):
    return np.random.default_rng(shape).standard_normal(shape).astype(FLOATS[dtype])


def some_slots(dtype=np.int32):
    slots = np.random.default_rng(0).permutation(PAGES * PAGE_SIZE)[:TOKENS].astype(dtype)
    slots[[0, 20]] = -1, np.iinfo(dtype).min
    return slots


class Cache:
    def __init__(self, place, dtype, kv_layout="NHD", widths=(DIM, DIM)):
        self._target, self._swapped = place.target, kv_layout == "HND"
        axes = (PAGES, KV_HEADS, PAGE_SIZE) if self._swapped else (PAGES, PAGE_SIZE, KV_HEADS)
        k, v = (place.target.upload(np.full((*axes, width), UNTOUCHED, CACHE_FLOATS[dtype])) for width in widths)
        self.arguments = {"k_pages": k, "v_pages": v, "kv_layout": kv_layout}

    def rows(self, name, slots):
        """What the slots hold. Fails if any other slot was written."""
        pages = self._target.download(self.arguments[f"{name}_pages"])
        rows = exact(pages.swapaxes(1, 2) if self._swapped else pages).reshape(PAGES * PAGE_SIZE, KV_HEADS, -1)
        assert (np.delete(rows, slots, axis=0) == UNTOUCHED).all()
        return rows[slots]


def assert_rounds_to(got, expected, dtype):
    floor = 2**-10 if dtype == FP8 else 1e-5  # half of FP8's least step
    np.testing.assert_allclose(exact(got), expected, rtol=1.001 * roundoff(CACHE_FLOATS[dtype]), atol=floor)


@on_each_target
@pytest.mark.parametrize(
    ("dtype", "kv_layout", "widths", "index"),
    [
        ("float16", "NHD", (64, 64), np.int32),
        ("bfloat16", "HND", (192, 128), np.int64),
        ("float32", "HND", (8, 24), np.int32),
    ],
)
def test_append_copies_bits(place, dtype, kv_layout, widths, index):
    cache, slots, upload = Cache(place, dtype, kv_layout, widths), some_slots(index), place.target.upload
    k, v = normal(TOKENS, KV_HEADS, widths[0], dtype=dtype), -normal(TOKENS, KV_HEADS, widths[1], dtype=dtype)
    place.dispatcher.append_kv(upload(k), upload(v), slots=upload(slots), **cache.arguments)
    for name, given in (("k", k), ("v", v)):
        np.testing.assert_array_equal(cache.rows(name, slots[slots >= 0]), exact(given[slots >= 0]))


@on_each_target
def test_append_from_unaligned_views(place):
    cache, slots, wider = Cache(place, "float16"), some_slots(), normal(TOKENS, KV_HEADS, 2 * DIM + 1)
    views = {"k": wider[..., 1 : DIM + 1], "v": wider[..., DIM + 1 :]}
    place.dispatcher.append_kv(
        **place.upload_views(wider, **views), slots=place.target.upload(slots), **cache.arguments
    )
    for name, given in views.items():
        np.testing.assert_array_equal(cache.rows(name, slots[slots >= 0]), given[slots >= 0])


@on("cpu", "emulator", "emulator80", "gpu")
def test_every_float16_rounds_and_saturates_to_fp8(place):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(512, 2, 64)
    pages = [place.target.empty((32, 16, 2, 64), FP8) for _ in "kv"]
    given, slots = place.target.upload(values), place.target.upload(np.arange(512))
    place.dispatcher.append_kv(given, given, *pages, slots, k_scale=1.0, v_scale=0.25)
    for stored, scale in zip(pages, (1.0, 0.25), strict=True):
        with np.errstate(invalid="ignore"):
            expected = np.clip(exact(values) / scale, -FP8_MAX, FP8_MAX).astype(CACHE_FLOATS[FP8])
        np.testing.assert_array_equal(exact(place.target.download(stored)).ravel(), exact(expected).ravel())


@on_each_target
@pytest.mark.parametrize("slot", [PAGES * PAGE_SIZE, 2**32 + 1])
def test_slot_past_the_cache(place, slot):
    """A CPU refuses the whole call. A GPU skips that token."""
    cache, slots, k = Cache(place, "float16"), np.array([4, slot, 7]), normal(3, KV_HEADS, DIM)
    arguments = {name: place.target.upload(array) for name, array in (("k", k), ("v", k), ("slots", slots))}
    if place.target.is_host:
        with pytest.raises(InputError, match="slots"):
            place.dispatcher.append_kv(**arguments, **cache.arguments)
        assert not cache.rows("k", slots[:0]).size
    else:
        place.dispatcher.append_kv(**arguments, **cache.arguments)
        np.testing.assert_array_equal(cache.rows("k", slots[::2]), k[::2])


def expected_split(qkv, bias=None, rope=None, positions=None, logn_length=None):
    fused = exact(qkv).reshape(TOKENS, -1) + (0 if bias is None else exact(bias))
    q, k, v = np.split(fused.reshape(TOKENS, -1, DIM), [Q_HEADS, Q_HEADS + KV_HEADS], axis=1)
    positions = np.arange(TOKENS) if positions is None else positions
    if rope:
        of_pairs = positions[list(rope.axes)].T if positions.ndim == 2 else positions[:, None]
        q, k = (rotate(x, of_pairs[:, None], rope) for x in (q, k))
    if logn_length:
        seen = np.atleast_2d(positions)[0] + 1
        q = q * (np.log(np.maximum(seen, logn_length)) / np.log(logn_length))[:, None, None]
    return q, k, v


def split(place, qkv, options, **more):
    given = {name: place.target.upload(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    results = place.dispatcher.split_qkv(place.target.upload(qkv), Q_HEADS, KV_HEADS, **given, **more)
    return [place.target.download(result) for result in results]


WIDTH = (Q_HEADS + 2 * KV_HEADS) * DIM
POSITIONS = np.random.default_rng(0).integers(0, 10**6, (3, TOKENS))
SPLITS = {
    "plain": ("float16", {}),
    "bias": ("bfloat16", {"bias": normal(WIDTH, dtype="bfloat16")}),
    "rope-at-token-numbers": ("float16", {"rope": Rope()}),
    "rope-far-out": ("float32", {"rope": Rope(rotary_dim=64).yarn(4, 4096), "positions": POSITIONS[0] - 5000}),
    "rope-partial": ("float16", {"rope": Rope(rotary_dim=20), "positions": POSITIONS[0].astype(np.int32)}),
    "rope-interleaved": ("float16", {"rope": Rope(rotary_dim=22, interleaved=True), "bias": normal(WIDTH)}),
    "rope-sections": ("bfloat16", {"rope": Rope().sections([8, 12, 12]), "positions": POSITIONS}),
    "rope-alternating": ("float16", {"rope": Rope().sections([12, 10, 10], True), "positions": POSITIONS}),
    "rope-interleaved-axes": ("float16", {"rope": Rope(interleaved=True).sections([2, 6, 8]), "positions": POSITIONS}),
    "logn": ("float32", {"logn_length": 8}),
}


@on_each_target
@pytest.mark.parametrize("name", SPLITS)
def test_split(place, name):
    dtype, options = SPLITS[name]
    qkv = normal(TOKENS, WIDTH // DIM, DIM, dtype=dtype)
    for got, expected in zip(split(place, qkv, options), expected_split(qkv, **options), strict=True):
        assert_rounds_to(got, expected, dtype)


@on_each_target
@pytest.mark.parametrize(("stored", "kv_layout"), [("float16", "NHD"), (FP8, "HND")])
def test_split_flat_rows_and_append(place, stored, kv_layout):
    qkv, cache, slots = normal(TOKENS, WIDTH), Cache(place, stored, kv_layout), some_slots()
    options = {"bias": normal(WIDTH), "rope": Rope(), "positions": POSITIONS[1], "logn_length": 2048}
    scales = {"k_scale": np.array([0.004, 0.7], np.float32), "v_scale": 1.3} if stored == FP8 else {}
    expected = expected_split(qkv, **options)
    results = split(place, qkv, options | scales | {"slots": slots}, **cache.arguments)
    for got, wanted in zip(results, expected, strict=True):
        assert_rounds_to(got, wanted, "float16")
    for name, rows in zip("kv", expected[1:], strict=True):
        scaled = np.clip(rows / np.reshape(scales.get(f"{name}_scale", 1), (-1, 1)), -FP8_MAX, FP8_MAX)
        assert_rounds_to(cache.rows(name, slots[slots >= 0]), scaled[slots >= 0], stored)
