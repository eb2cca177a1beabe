"""The public calls and the tuner on WebGPU and OpenCL."""

import gc
from importlib.util import find_spec

import numpy as np
import pytest
from runtime.examples import DECODE, cli, inputs, python, run, workload, workload_file

import attn_tune as at
from attn_tune.kernels.families import default_config
from attn_tune.problem.checker import Checker
from attn_tune.targets import open_target

on_each_target = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("webgpu", "opencl")]
)


@on_each_target
def test_host_arrays_go_there_and_back(name):
    out, lse = run(at.Dispatcher(), inputs(DECODE), target=name, return_lse=True)
    assert isinstance(out, np.ndarray)
    Checker(inputs(DECODE)).check(out, lse)


@pytest.mark.needs("webgpu")
def test_a_search_stores_a_winner_that_calls_then_use(tmp_path):
    knobs = default_config(DECODE.spec, DECODE.shape, open_target("webgpu").device).knobs | {"partitions": [3, 8]}
    (space := tmp_path / "simt.toml").write_text(
        "family = 'simt'\n[knobs]\n" + "".join(f"{k} = {x}\n" for k, x in knobs.items())
    )
    tiny = DECODE.to_json() | {"batch": [{"q_len": 1, "kv_len": 9}]}
    at.search([tiny], "webgpu", trials=2, space=space)
    choice = at.Dispatcher().lookup(tiny, "webgpu")
    assert choice.kind == "exact" and choice.time_us > 0


@on_each_target
def test_a_buffer_is_freed_with_its_tensor(name):
    target = open_target(name)
    address = (tensor := target.empty((4,), "float32")).data_ptr()
    target.find(address)
    del tensor
    gc.collect()
    with pytest.raises(at.InputError, match="pass host arrays"):
        target.find(address)


@pytest.mark.needs("opencl")
def test_bench_gives_no_peer_its_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr("attn_tune.measure.rig.MOST_COPIES", 4)
    options = ["bench", "--target", "opencl", "--workloads", workload_file(tmp_path, workload((1, 9)))]
    assert "simt, default" in cli(*options).stdout
    assert "no peer runs" in cli(*options, "--peers", "tvm", status=2).stderr


@pytest.mark.needs("webgpu")
def test_triton_can_be_imported_after_webgpu_is_opened():
    """PyTorch imports it late, and it has an LLVM of its own."""
    if not find_spec("triton"):
        pytest.skip("needs triton")
    code = "from attn_tune.targets import open_target; open_target('webgpu'); import triton; print(triton.__name__)"
    assert python(code).strip() == "triton"
