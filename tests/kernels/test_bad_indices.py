"""An index or a length outside its array: an error on a CPU, and NaN for that sequence alone on a GPU.

The emulator also fails on any access outside the arrays.
"""

import numpy as np
import pytest
from places import CASES

from attn_tune.errors import InputError
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs

# The case, the array, the place in it, its bad value, and the sequence that it spoils.
DAMAGE = {
    "page-past-the-cache": ("decode", "page_table", (0, 30), 49, 0),
    "negative-page": ("decode", "page_table", (3, 2), -1, 3),
    "page-past-32-bits": ("decode", "page_table", (1, 0), 2**32 + 1, 1),
    "length-past-the-table": ("decode", "kv_lens", 0, 44 * 16 + 1, 0),
    "largest-length": ("decode", "kv_lens", 3, 2**31 - 1, 3),
    "negative-length": ("decode", "kv_lens", 1, -1, 1),
    "length-past-its-pages": ("page-size-7-csr", "kv_lens", 1, 22, 1),
    "page-list-past-its-end": ("page-size-7-csr", "page_indptr", -1, 10**6, 4),
    "negative-offset": ("more-queries-than-keys", "kv_indptr", 0, -1, 0),
    "offset-past-the-keys": ("more-queries-than-keys", "kv_indptr", -1, 42, 2),
    "end-past-the-keys": ("dense-padded", "kv_ends", 1, 151, 1),
    "start-after-the-end": ("dense-padded", "kv_starts", 3, 149, 3),
    "mask-too-narrow": ("tree-mask", "mask_lens", 0, 10, 0),
}


def damaged(call, name, at, value):
    array = call.arrays[name].astype(np.int64 if value >= 2**31 else np.int32)
    array[at] = value
    return call.with_arrays(**{name: array})


@pytest.mark.parametrize("damage", DAMAGE)
def test_bad_index_spoils_one_sequence(place, damage):
    case, name, at, value, sequence = DAMAGE[damage]
    call = make_inputs(CASES[case])
    if name == "mask_lens":
        call = call.with_arrays(mask_lens=np.diff(call.q_starts))
    if place.target.is_host:
        with pytest.raises(InputError, match=name):
            place.run(damaged(call, name, at, value))
        place.check(call)
        return
    rows = slice(*call.q_starts[sequence : sequence + 2])
    results = [x.reshape(*call.q.shape[:2], -1) for x in place.run(damaged(call, name, at, value))]
    for spoiled, sound in zip(results, place.run(call), strict=True):
        assert np.isnan(spoiled[rows]).all()
        spoiled[rows] = sound.reshape(spoiled.shape)[rows]
    Checker(call).check(*results)


@pytest.mark.parametrize(("at", "value"), [(0, -1), (2, 1), (-1, 17), (3, 2**31 - 1)])
def test_bad_q_indptr_spoils_every_row(place, at, value):
    call = make_inputs(CASES["empty-sequences"])
    call = damaged(call, "q_indptr", at, value)
    if place.target.is_host:
        with pytest.raises(InputError, match="q_indptr"):
            place.run(call)
        return
    tensors = {name: place.target.upload(array) for name, array in call.arrays.items()}
    out = place.dispatcher.attend(call.layout, tensors | {"out": place.target.upload(call.q * 0)}, call.options)
    assert np.isnan(place.target.download(out)).all()
