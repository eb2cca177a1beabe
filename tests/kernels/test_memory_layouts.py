"""Views, strides, index types and very large caches."""

import numpy as np
import pytest
from places import CASES, EACH_FAMILY, on

from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs, with_needles

LAYOUTS = ["empty-sequences", "more-queries-than-keys", "dense-padded"]
FAR = 2**31


def inside_wider(place, name, array, margin):
    """The array as a view of one that has NaN on both sides of each row."""
    whole = np.full((*array.shape[:-1], array.shape[-1] + 2 * margin), np.nan, array.dtype)
    whole[..., margin:-margin] = array
    return place.upload_views(whole, **{name: whole[..., margin:-margin]})


def test_views_of_one_fused_tensor(place):
    call = make_inputs(CASES["dense"])
    fused = np.concatenate([call.arrays[name] for name in "qkv"], axis=2)
    place.check(call, **place.upload_views(fused, q=fused[:, :, :4], k=fused[:, :, 4:6], v=fused[:, :, 6:]))


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_tensor_has_its_own_strides(place, name):
    call = with_needles(make_inputs(CASES[name]))
    heads_first = np.ascontiguousarray(np.moveaxis(call.arrays["v"], -2, 0))
    backwards = call.arrays["q"][::-1].copy()
    place.check(
        call,
        **place.upload_views(backwards, q=backwards[::-1]),
        **inside_wider(place, "k", call.arrays["k"], 8),
        **place.upload_views(heads_first, v=np.moveaxis(heads_first, 0, -2)),
    )


@on("cpu", "emulator-simt", "gpu-simt")
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_unaligned_view(place, name):
    call = make_inputs(CASES["empty-sequences"])
    place.check(call, **inside_wider(place, name, call.arrays[name], 1))


@on(*EACH_FAMILY, "emulator-simt")
@pytest.mark.parametrize("margin", [8, 1])
def test_only_the_view_of_out_is_written(place, margin):
    call = make_inputs(CASES["empty-sequences"])
    whole = np.full((*call.q.shape[:2], 64 + 2 * margin), 7, call.q.dtype)
    tensors = {name: place.target.upload(array) for name, array in call.arrays.items()}
    views = place.upload_views(whole, whole=whole, out=whole[..., margin:-margin])
    place.dispatcher.attend(call.layout, tensors | {"out": views["out"]}, call.options)
    after = place.target.download(views["whole"])
    Checker(call).check(after[..., margin:-margin])
    assert (after[..., :margin] == 7).all() and (after[..., -margin:] == 7).all()


@on("cpu")
def test_read_only_arrays(place):
    call = make_inputs(CASES["empty-sequences"])
    for array in call.arrays.values():
        array.flags.writeable = False
    Checker(call).check(place.dispatcher.attend(call.layout, call.arrays, call.options))


def test_keys_shared_by_the_batch(place):
    call = make_inputs(CASES["dense"])
    k = call.arrays["k"][0].copy()
    shared = np.broadcast_to(k, call.arrays["k"].shape)
    place.check(call.with_arrays(k=shared), **place.upload_views(k, k=shared))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("name", [*LAYOUTS, "page-size-7-csr"])
def test_strided_indices(place, name, dtype):
    call, tensors = make_inputs(CASES[name]), {}
    for key, array in call.arrays.items():
        if array.dtype == np.int32:
            spaced = np.stack([array, np.full_like(array, -5)], axis=-1).astype(dtype)
            tensors |= place.upload_views(spaced, **{key: spaced[..., 0]})
    place.check(call, **tensors)


@pytest.mark.parametrize("name", ["decode", "more-queries-than-keys", "dense"])
def test_cache_past_2_to_the_31_elements(place, name):
    """Only the far end of the memory is ever touched, so a CPU never has to provide the rest."""
    call, target = make_inputs(CASES[name]), place.target
    k, v = call.arrays["k"], call.arrays["v"]
    both = np.stack([k, v], axis=1)
    storage, step = target.empty((FAR + both.size,), k.dtype.name), both[0].size
    target.copy(storage.data_ptr() + FAR * k.itemsize, both.ctypes.data, both.nbytes)
    count, tensors = len(k) + FAR // step, {}
    if name == "dense":  # the first of its two sequences moves to the near end
        target.copy(storage.data_ptr(), both.ctypes.data, both[0].nbytes)
        count, step = 2, FAR + step
    else:
        index = "page_table" if name == "decode" else "kv_indptr"
        tensors[index] = target.upload(call.arrays[index] + FAR // step)
    strides = (step, *(stride // k.itemsize for stride in k.strides[1:]))
    for key, offset in (("k", 0), ("v", k[0].size)):
        tensors[key] = place.view(storage, offset, (count, *k.shape[1:]), strides)
    place.check(call, **tensors)
