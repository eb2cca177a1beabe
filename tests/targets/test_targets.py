from dataclasses import replace

import numpy as np
import pytest
import tvm_ffi
from runtime.examples import CPU, DECODE, DENSE, GPU, default

from attn_tune.errors import CompileError
from attn_tune.kernels.programs import Attention, Tick
from attn_tune.targets import compiling, open_target
from attn_tune.targets.binary import cpu_threads
from attn_tune.targets.compiling import compile_program, symbol_of

on_each_target = pytest.mark.parametrize(
    "name",
    [
        "llvm",
        pytest.param("cuda", marks=pytest.mark.gpu),
        *(pytest.param(x, marks=pytest.mark.needs(x)) for x in ("webgpu", "opencl")),
    ],
)


def test_cpu_is_another_name_for_llvm():
    assert open_target("cpu") is open_target("llvm")


@pytest.mark.gpu
def test_the_best_device_is_the_gpu():
    assert open_target() is open_target("cuda")


@on_each_target
def test_copies_are_equal_and_apart(name):
    target, array = open_target(name), np.arange(24, dtype=np.float32).reshape(2, 3, 4).T
    tensor = target.upload(array)
    twin = target.clone(tensor)
    target.fill(tensor, 0xFF)
    assert np.isnan(target.download(tensor)).all() and np.array_equal(target.download(twin), array)


@on_each_target
def test_scratch_grows_and_its_counters_start_at_zero(name):
    target = open_target(name)
    small, large = target.scratch(0, 10, 3), target.scratch(0, 2**22, 5000)
    assert small.partials.numel() >= 10 and large.partials.numel() >= 2**22 and large.counters.numel() >= 5000
    assert not target.download(large.counters).any()
    assert target.scratch(0, 10, 3).partials.data_ptr() == large.partials.data_ptr()


@on_each_target
def test_a_copy_of_a_few_bytes_leaves_their_neighbours(name):
    target, bytes_ = open_target(name), np.array([7, 8], np.uint8)
    tensor = target.upload(np.arange(7, dtype=np.uint8))
    target.copy(tensor.data_ptr() + 3, bytes_.ctypes.data, 2)
    assert target.download(tensor).tolist() == [0, 1, 2, 7, 8, 5, 6]


def test_download_follows_strides():
    view = np.arange(60, dtype=np.int32).reshape(3, 4, 5)[::-1, 1:, ::2]
    assert np.array_equal(open_target("llvm").download(tvm_ffi.from_dlpack(view)), view)


def test_a_symbol_changes_with_the_code_and_only_with_it(monkeypatch):
    def symbol(case=DECODE, device=CPU, **knobs):
        return symbol_of(Attention(case.spec, default(DECODE, **knobs)), device)

    assert symbol() == symbol(partitions=5, partition_keys=7) == symbol(device=replace(CPU, name="Twin", units=99))
    symbols = {symbol(), symbol(DENSE), symbol(keys=48), symbol(device=replace(CPU, arch="another"))}
    monkeypatch.setattr(compiling, "fingerprint", lambda _: "upgraded")
    assert len(symbols | {symbol()}) == 5


def test_an_unknown_architecture_is_a_compile_error():
    with pytest.raises(CompileError, match="sm_13"):
        compile_program(Tick(), replace(GPU, arch="sm_13"))


def test_the_thread_count_follows_the_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.setenv("TVM_NUM_THREADS", "3")
    assert cpu_threads() == 3
    monkeypatch.setenv("TVM_NUM_THREADS", "lots")
    assert cpu_threads() == 5
