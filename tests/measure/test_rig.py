"""A kernel is checked in such a way that no leftover passes for its result, and timed by the protocol."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from runtime.examples import DECODE, default, workload

from attn_tune.errors import InputError, WrongResultError
from attn_tune.kernels.programs import Attention
from attn_tune.measure.rig import COLD_BYTES, Rig, check_fits, copy_count, input_bytes
from attn_tune.measure.stopwatch import Stopwatch, noise_of
from attn_tune.problem.inputs import make_inputs
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.runtime.sources import Pinned
from attn_tune.targets import open_target

TARGET = open_target("llvm")


def lazy(kernel, given):
    pass


def loses_a_key(kernel, given):
    kernel(*(given | {"kv_lens": TARGET.upload(TARGET.download(given["kv_lens"]) - 1)}).values())


def leaves_counters(kernel, given):
    kernel(*given.values())
    TARGET.fill(given["counters"], 1)


@pytest.mark.parametrize(
    ("fault", "cause"), [(lazy, "not written"), (loses_a_key, "the reference is"), (leaves_counters, "counters")]
)
def test_a_faulty_kernel_fails_even_after_a_right_one(fault, cause):
    program, rig = Attention(DECODE.spec, default(DECODE)), Rig(DECODE, TARGET, 1)
    kernel = Pinned(TARGET).function(program, TARGET)

    def faulty(*values):
        fault(kernel, dict(zip(program.arguments.names, values, strict=True)))

    right = Dispatcher.over(Pinned(TARGET))
    rig.check(right)
    with pytest.raises(WrongResultError, match=cause):
        rig.check(Dispatcher.over(Pinned(TARGET, load=lambda _: faulty)))
    rig.check(right)


def test_copies_of_the_inputs_share_no_memory():
    copies = Rig(DECODE, TARGET, 3).copies
    assert len({tensor.data_ptr() for copy in copies for tensor in copy.values()}) == 3 * len(copies[0])


@pytest.mark.parametrize("layout", ["dense", "ragged", "paged"])
def test_the_estimate_of_memory_is_close(layout):
    case = workload((50, 3000), (50, 700), layout=layout)
    arrays = make_inputs(case).arrays
    assert input_bytes(case) == pytest.approx(sum(arrays[name].nbytes for name in "qkvq"), rel=0.01)


def test_there_are_enough_copies_to_overflow_a_cache():
    case = workload((1, 65536))
    assert 1 <= copy_count(case) * input_bytes(case) / COLD_BYTES < 1.2
    assert copy_count(workload((1, 65536), window=16384)) > 3 * copy_count(case)


def test_a_workload_larger_than_memory_is_refused():
    huge = workload((1, 2**26), name="huge", q_heads=1024, kv_heads=1024, head_dim=512)
    with pytest.raises(InputError, match=r"huge takes [\d,.]+ GB; .* GB free"):
        check_fits(huge, TARGET)


def test_a_time_is_for_one_call():
    clock = SimpleNamespace(
        is_host=True, measuring=nullcontext, record=lambda calls: lambda passes: [2.0 + 7.0 * len(calls)] * passes
    )
    assert Stopwatch(clock).record([print] * 4)(3) == [7.0] * 3


def test_an_outlier_is_not_noise():
    assert noise_of([9, 10, 10, 11, 12]) == noise_of([9, 10, 10, 11, 500]) > 0
