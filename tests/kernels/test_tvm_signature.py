"""The decode bodies run unchanged under the signature of TVM's PagedKVCache."""

import math

import numpy as np
import pytest
from places import changed

from attn_tune.kernels.families import tiling_of
from attn_tune.kernels.programs import Attention
from attn_tune.kernels.signatures.tvm_cache import emit_paged_decode
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs, with_needles

WORKLOAD = changed("decode", [(1, 300), (1, 16), (1, 0), (1, 17)], page_list="csr", kv_layout="HND", scale=0.2)


class TvmPagedDecode(Attention):
    def emit(self, dialect):
        emit_paged_decode(tiling_of(self.spec, dialect.device, self.config), dialect)


def decode(place, call, rotary_mode=0):
    target, arrays = place.target, call.arrays
    function = place.load(TvmPagedDecode(WORKLOAD.spec, place.choose(WORKLOAD.spec, WORKLOAD.shape, target.device)))
    last_page_lens = np.where(call.kv_lens > 0, (call.kv_lens - 1) % WORKLOAD.spec.page_size + 1, 0)
    pages, positions = np.stack([arrays["k"], arrays["v"]], axis=1), np.zeros_like(call.kv_lens)
    inputs = [call.q, pages, arrays["page_indptr"], arrays["page_table"], last_page_lens, positions, positions]
    results = [target.upload(np.full_like(call.q, np.nan)), target.upload(np.full(call.q.shape[:2], np.nan, "f4"))]
    tensors = [target.upload(array) for array in inputs]
    function(*tensors, *results, rotary_mode, 1.0, 10000.0, call.scale)
    return map(target.download, results)


def test_paged_decode(place):
    random = make_inputs(WORKLOAD)
    for call in (random, with_needles(random)):
        out, lse = decode(place, call)
        assert (lse[2] == -50000).all()
        lse[2] = -np.inf
        Checker(call).check(out, lse * math.log(2))


def test_inline_rope_is_refused(place):
    with pytest.raises(ValueError, match="rotary_mode"):
        decode(place, make_inputs(WORKLOAD), rotary_mode=1)
