"""Targets with no device here. Their kernels are compiled, and their configs run on a device that is here."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
import tvm_ffi
from places import changed, on

from attn_tune.errors import TargetUnavailableError
from attn_tune.kernels.families import default_config, is_legal
from attn_tune.kernels.programs import Attention, Pages, Scatter, Tick
from attn_tune.measure.cases import edge_cases
from attn_tune.problem.call import Call
from attn_tune.problem.checker import Checker
from attn_tune.problem.inputs import make_inputs
from attn_tune.problem.reference import exact, rotate
from attn_tune.problem.rope import Rope
from attn_tune.space.config import Config
from attn_tune.space.device import Device
from attn_tune.targets import open_target
from attn_tune.targets.compiling import compile_program
from attn_tune.targets.device_code import DeviceCode
from attn_tune.targets.tvm_runtime import TvmRuntimeTarget

MI250, MI300 = Device("rocm", "MI250X", "gfx90a", 110, 64, 2**16), Device("rocm", "MI300X", "gfx942", 304, 64, 2**16)
APPLE = Device("metal", "M2", "metal-lanes32", 16, 32, 2**15)
needs_linker = pytest.mark.needs("rocm")
ELF_FOR_AMD = b"\x7fELF\x02\x01\x01\x40"

# A layer of context attention: new tokens follow a cached prefix, in sequences of different lengths.
Q_HEADS, KV_HEADS, DIM, PAGE_SIZE, LOGN_LENGTH = 4, 2, 512, 16, 32
LAYER = changed(
    "prefill", [(9, 60), (20, 20), (1, 45)], head_dim=DIM, alibi_slopes=True, scale=0.03, page_size=PAGE_SIZE
)
SPLIT = Scatter(
    "float16", KV_HEADS, DIM, DIM, Pages("float16", "NHD", PAGE_SIZE), Q_HEADS, bias=True, rotary_dim=DIM, logn=True
)


def wide_config(device):
    knobs = default_config(LAYER.spec, LAYER.shape, device).knobs | {"threads_per_row": 64, "row_groups": 2}
    return Config.of("simt", knobs)


def defaults(device):
    """One case for each default config. Which options a case has makes no difference to what a device can hold."""
    found = {default_config(case.spec, case.shape, device): case for case in reversed(edge_cases())}
    return [pytest.param(Attention(case.spec, config), id=case.name) for config, case in found.items()]


def code_object(program, device):
    binary = compile_program(program, device)
    assert ELF_FOR_AMD in (module := DeviceCode.from_bytes(binary.device_module).module)
    assert device.arch.encode() in module
    return binary


@needs_linker
@pytest.mark.parametrize("program", defaults(MI300))
def test_each_default_compiles_for_rocm(program):
    """The architectures take turns: their limits are the same, and so are their defaults."""
    code_object(program, (MI250, MI300)[len(program.key) % 2])


@needs_linker
@pytest.mark.parametrize("device", [MI250, MI300], ids=lambda device: device.arch)
def test_a_whole_layer_compiles_for_rocm(device):
    code_object(SPLIT, device)
    lines = code_object(Attention(LAYER.spec, wide_config(device)), device).source.splitlines()
    barriers = [i for i, line in enumerate(lines) if "call void @llvm.amdgcn.s.barrier" in line]
    assert barriers and all("s.waitcnt" in lines[i - 1] for i in barriers)
    assert any("ds.bpermute" in line for line in lines)


def test_a_whole_layer_has_metal_source():
    assert "kernel void" in compile_program(SPLIT, APPLE).source
    source = compile_program(Attention(LAYER.spec, default_config(LAYER.spec, LAYER.shape, APPLE)), APPLE).source
    assert source.count("kernel void") == 3 and "simd_shuffle" in source and "INFINITY" not in source


def test_too_much_shared_memory_is_refused_before_compiling():
    """ROCm's compiler would end the process."""
    knobs = {"threads": 256, "threads_per_row": 32, "vector": 8, "rows": 1, "row_groups": 2, "keys": 2}
    spec, config = replace(LAYER.spec, rotary_dim=DIM), Config.of("simt", wide_config(MI300).knobs | knobs)
    assert is_legal(spec, MI300, config) and not is_legal(spec, replace(MI300, shared_bytes=2**15), config)


@on("opencl")
def test_a_whole_layer_with_64_threads_a_row(place):
    call, rng, upload = make_inputs(LAYER), np.random.default_rng(0), place.target.upload
    positions = np.concatenate([call.positions(i, np.arange(q_len)) for i, q_len in enumerate(LAYER.q_lens)])
    pages = call.arrays["page_table"][np.repeat(np.arange(len(LAYER.q_lens)), LAYER.q_lens), positions // PAGE_SIZE]
    qkv = rng.standard_normal((len(positions), Q_HEADS + 2 * KV_HEADS, DIM)).astype(np.float16)
    bias = rng.standard_normal(qkv[0].size).astype(np.float16)
    tensors = {name: upload(array) for name, array in call.arrays.items()}

    tensors["q"], _, _ = place.dispatcher.split_qkv(
        *(upload(qkv), Q_HEADS, KV_HEADS, upload(bias), Rope(), upload(positions), LOGN_LENGTH),
        k_pages=tensors["k"],
        v_pages=tensors["v"],
        slots=upload(pages * PAGE_SIZE + positions % PAGE_SIZE),
    )
    q, k, v = np.split(exact(qkv) + exact(bias).reshape(-1, DIM), [Q_HEADS, Q_HEADS + KV_HEADS], axis=1)
    at = positions[:, None, None]
    q = rotate(q, at, Rope()) * np.maximum(np.log(at + 1) / np.log(LOGN_LENGTH), 1)
    arrays = {name: place.target.download(tensor) for name, tensor in tensors.items()}
    np.testing.assert_allclose(arrays["q"], q, rtol=1e-3, atol=1e-5)
    for name, new in (("k", rotate(k, at, Rope())), ("v", v)):
        call.arrays[name][pages, positions % PAGE_SIZE] = new
        np.testing.assert_allclose(arrays[name], call.arrays[name], rtol=2e-3, atol=1e-5)

    wide = replace(place, choose=lambda *_: wide_config(MI300))
    results = wide.dispatcher.attend("paged", tensors, call.options | {"return_lse": True})
    Checker(Call("paged", arrays, call.options)).check(*map(place.target.download, results))


def test_a_missing_runtime_is_named():
    with pytest.raises(TargetUnavailableError, match="USE_ROCM=ON"):
        open_target("rocm")


def test_tvm_runtime_gets_the_memory_and_the_launches():
    """TVM's CPU device stands in for the GPU, and a function of this test for the module of kernels."""
    target = TvmRuntimeTarget(APPLE, "stand_in", tvm_ffi.device("cpu"))
    binary, launches = compile_program(Tick(), APPLE), []
    (kernel,) = DeviceCode.from_bytes(binary.device_module).kernels

    def tick(words, *numbers):
        launches.append(numbers)
        ctypes.c_int32.from_address(words.value).value += 1

    def load_module(data):
        assert data.startswith(b"\x05\0\0\0\0\0\0\0metal") and data.rstrip().endswith(b"}")
        return {kernel.name: tick}

    tvm_ffi.register_global_func("ffi.Module.load_from_bytes.stand_in", load_module, override=True)
    count = target.upload(np.array([5], np.int32))
    target.load(binary)(twin := target.clone(count))
    assert [target.download(x).item() for x in (count, twin)] == [5, 6] and [x[-2:] for x in launches] == [(1, 1)]
