"""Shared prefixes in groups, and bits that do not depend on the batch."""

import numpy as np
import pytest
from places import changed

from attn_tune.errors import InputError
from attn_tune.problem.call import Call
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs, with_needles


def grouped_call():
    """Sequence 0 is in no group; 1 to 3 share 200 keys, which end inside a page; 4 and 5 share 64; 6 is in none."""
    call = make_inputs(changed("decode", [(1, length) for length in (90, 300, 208, 450, 64, 130, 75)]))
    table = call.arrays["page_table"].copy()
    table[2:4, :13], table[5, :4] = table[1, :13], table[4, :4]
    return with_needles(call.with_arrays(page_table=table))


def groups(lengths=(200, 0, 64), edges=(1, 4, 4, 6)):
    return {"shared_prefix": np.int64(lengths), "prefix_indptr": np.int32(edges)}


def test_groups_with_prefixes_of_their_own(place):
    call = grouped_call()
    Checker(call).check(*place.run(call.with_arrays(**groups())))


def test_a_prefix_is_read_through_its_first_sequence_only(place):
    call = grouped_call()
    table = call.arrays["page_table"].copy()
    table[2:4, :12] = 0  # a page of NaN
    Checker(call).check(*place.run(call.with_arrays(page_table=table, **groups())))


@pytest.mark.parametrize(
    ("wrong", "named", "spoilt"),
    [(groups(lengths=(209, 0, 64)), "shared_prefix", [2]), (groups(edges=(1, 5, 4, 6)), "prefix_indptr", range(7))],
)
def test_a_wrong_prefix_is_an_error_or_nan(place, wrong, named, spoilt):
    call = grouped_call().with_arrays(**wrong)
    if place.target.is_host:
        with pytest.raises(InputError, match=named):
            place.run(call)
    else:
        out, _ = place.run(call)
        assert np.flatnonzero(np.isnan(out).all(axis=(1, 2))).tolist() == list(spoilt)


def test_options_that_depend_on_position_ignore_the_prefix(place):
    place.check_workload(changed("shared-prefix", window=100))


def only(call, sequences):
    rows = np.concatenate([np.arange(*call.q_starts[i : i + 2]) for i in sequences])
    q_lens = np.diff(call.q_starts)[sequences]
    arrays = {name: call.arrays[name][sequences] for name in ("page_table", "kv_lens")}
    arrays |= {"q": call.q[rows], "k": call.arrays["k"], "v": call.arrays["v"]}
    if (q_lens != 1).any():
        arrays["q_indptr"] = np.int32([0, *np.cumsum(q_lens)])
    return Call(call.layout, arrays, call.options), rows


def test_batch_invariant_bits_are_the_same_alone_and_in_any_batch(place):
    lengths = [(1, 2000), (40, 900), (4, 1100), (1, 300), (16, 600), (17, 17), *[(1, 520)] * 36]
    call = make_inputs(changed("batch-invariant", lengths))
    whole = place.run(call)
    for sequences in ([0], [1], [2], [4], [5], [3, 0, 7], [2, 0], [6, 1], list(range(41, 5, -1))):
        part, rows = only(call, sequences)
        for result, expected in zip(place.run(part), whole, strict=True):
            assert result.tobytes() == expected[rows].tobytes(), sequences
