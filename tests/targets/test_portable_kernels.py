"""The simt family on WebGPU and OpenCL. ATTN_TUNE_TEST_PLACES=webgpu,opencl gives them all of tests/kernels."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest
from places import CASES, changed, named, on

from attn_tune.errors import InputError
from attn_tune.kernels.pieces import grid
from attn_tune.kernels.simt.rules import SimtTiling
from attn_tune.measure.cases import random_case
from attn_tune.problem.inputs import make_inputs
from attn_tune.problem.reference import attend_all
from attn_tune.problem.workload import Workload
from attn_tune.space.config import Config
from attn_tune.targets.buffers import Dispatch

EDGES = {
    "webgpu": (
        *("decode", "decode-around-tiles", "no-keys", "negative-scale", "empty-sequences", "prefill", "dense-padded"),
        *("additive-mask", "options-together", "shared-prefix", "batch-invariant"),
    ),
    "webgpu_plain": ("rope-partial-interleaved",),
    "opencl": ("decode", "no-keys", "options-together"),
}
GEMMA = {"q_heads": 8, "kv_heads": 2, "head_dim": 512, "dtype": "float32"}
FORMS = {
    "ragged": {"layout": "ragged"},
    "paged": {"layout": "paged"},
    "sliding": {"layout": "paged", "window": 100, "sink_tokens": 5},
}
EVERY_FORM = [(form, causal, rope) for form in FORMS for causal in (False, True) for rope in (False, True)]
SOME_FORMS = [("ragged", False, True), ("paged", True, False), ("sliding", True, True)]
PLACES = os.environ.get("ATTN_TUNE_TEST_PLACES")
SEEDS = range(*map(int, os.environ.get("ATTN_TUNE_TEST_SEEDS", "2").split(":")))


@pytest.mark.parametrize(
    ("place", "name"),
    [named(where, name, id=f"{where}-{name}") for where, names in EDGES.items() for name in names],
    indirect=["place"],
)
def test_edge_case(place, name):
    place.check_workload(CASES[name])


@on("webgpu")
@pytest.mark.parametrize(("form", "causal", "rope"), EVERY_FORM if PLACES else SOME_FORMS)
def test_512_wide_heads_to_a_fixed_tolerance(place, form, causal, rope):
    for few_keys in (1, 23):
        batch = [{"q_len": 7, "kv_len": few_keys}, {"q_len": 17, "kv_len": 513}]
        fields = GEMMA | FORMS[form] | {"causal": causal, "batch": batch} | ({"rope": {}} if rope else {})
        call = make_inputs(Workload.from_json(fields))
        if rope:
            call = call.with_arrays(kv_offsets=np.array([3, 70_000], np.int32))
        (out, lse), (right_out, right_lse) = place.run(call), attend_all(call)
        np.testing.assert_allclose(out, right_out, rtol=2e-4, atol=2e-5)
        np.testing.assert_allclose(lse, right_lse, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("place", "seed"),
    [named(x, seed, id=f"{x}-{seed}") for x in (PLACES or "webgpu").split(",") for seed in SEEDS],
    indirect=["place"],
)
def test_random_case_and_config(place, seed):
    workload = random_case(np.random.default_rng(seed))

    def choose(spec, shape, device):
        rng = random.Random(seed)
        build = rng.choice(list(SimtTiling.builds(spec, device, SimtTiling.space())))
        return Config.of("simt", build.config.knobs | rng.choice(build.settings))

    replace(place, choose=choose).check_workload(workload, seed)


@on("webgpu")
def test_bad_indices_spoil_their_own_rows(place):
    call = make_inputs(CASES["empty-sequences"])
    table, offsets = call.arrays["page_table"].copy(), call.arrays["q_indptr"].copy()
    table[0, 30], offsets[2] = 10**6, 1
    out, _ = place.run(call.with_arrays(page_table=table))
    assert np.isnan(out[:5]).all() and np.array_equal(out[5:], place.run(call)[0][5:])
    assert np.isnan(place.run(call.with_arrays(q_indptr=offsets))[0]).all()


@on("webgpu")
def test_padding_rows_see_no_key(place):
    call = make_inputs(CASES["empty-sequences"])
    place.check(call.with_arrays(q=np.concatenate([call.q, np.full_like(call.q[:2], np.nan)])))


def dispatches(place, monkeypatch):
    seen, submit = [], place.target.submit
    monkeypatch.setattr(place.target, "submit", lambda command: (seen.append(command), submit(command)))
    return lambda: [command for command in seen if isinstance(command, Dispatch)]


@on("webgpu")
@pytest.mark.parametrize("partitions", [0, 8])
def test_a_long_context_takes_several_launches(place, partitions, monkeypatch):
    """Unsplit, a thread has 70,000 steps, more than lavapipe runs in one launch."""
    knobs = {"threads": 64, "threads_per_row": 4, "row_groups": 16, "rows": 1, "keys": 1, "partitions": partitions}
    workload = changed("decode", [(1, 70_000), (1, 5)], q_heads=1, kv_heads=1, head_dim=8)
    seen = dispatches(place, monkeypatch)
    place.with_knobs(**knobs).check(make_inputs(workload))
    slots = place.target.device.units * partitions
    assert len(seen()) >= 70_000 / grid.MOST_STEPS / min(max(slots // 2, 1), 128)


@on("webgpu")
def test_tiles_beyond_the_slots_come_in_waves(place, monkeypatch):
    workload = changed("prefill", [(70, 600), (33, 900), (0, 4), (45, 300)])
    seen = dispatches(place, monkeypatch)
    place.with_knobs(blocks=4, partitions=3, partition_keys=64).check(make_inputs(workload))
    slots = place.target.device.units * 3
    assert all(x.blocks <= slots for x in seen() if x.kernel is seen()[0].kernel)
    assert len(seen()) > 3 or slots > 100


@on("webgpu")
def test_kernels_keep_to_a_browsers_bindings(place, monkeypatch):
    seen = dispatches(place, monkeypatch)
    place.run(make_inputs(CASES["options-together"]))
    assert max(len(dispatch.buffers) for dispatch in seen()) == 8


@on("webgpu")
def test_a_tensor_past_the_binding_limit_is_refused(place):
    with pytest.raises(InputError, match="binds at most"):
        place.target.empty((2**31,), "float16")


@on("webgpu")
def test_float16_results_round_to_nearest(place):
    """The mean of two neighbouring values is a tie, and no tie lies between equal ones."""
    low = np.arange(0x7BFF, dtype=np.uint16)[: 0x7BFF // 8 * 8].reshape(1, -1, 8)
    outs = [(low + step | sign).view(np.float16) for sign in (0, 0x8000) for step in (0, 1)]
    lse, upload = np.zeros(low.shape[:-1], np.float32), place.target.upload
    for pair in (outs[:2], outs[2:], [outs[0]] * 2):
        out, _ = place.dispatcher.merge_states(list(map(upload, pair)), [upload(lse), upload(lse)])
        np.testing.assert_array_equal(place.target.download(out), np.mean(pair, 0, np.float32).astype(np.float16))
