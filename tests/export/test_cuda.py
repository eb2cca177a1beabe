import hashlib
import json
import shutil
import subprocess

import pytest
from runtime.examples import DECODE, GPU, cli, default, plant, python, workload_file

from attn_tune.store.cache import KernelCache

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="linking needs a C compiler")

# Loads the library with stand-ins for the CUDA runtime, and calls a kernel on host memory that claims to be a GPU's.
LOAD_WITHOUT_A_GPU = """
    import ctypes, hashlib
    import numpy as np, tvm_ffi
    from attn_tune.targets.binary import load_runtime_library
    library, stand_in, symbol = sys.argv[1:]
    load_runtime_library()

    def load_from_bytes(data):
        print(hashlib.sha256(data).hexdigest(), flush=True)
        return tvm_ffi.load_module(stand_in) if symbol.encode() in data else tvm_ffi.system_lib()

    def on_gpu(*shape, dtype):
        address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        capsule = np.zeros(shape, dtype).__dlpack__()
        tensor = address(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(tensor + 8).value = 2
        return tvm_ffi.from_dlpack(capsule)

    tvm_ffi.register_global_func("ffi.Module.load_from_bytes.cuda", load_from_bytes, override=True)
    tvm_ffi.register_global_func("__tvm_set_device", lambda *device: None, override=True)
    stacked = on_gpu(2, 3, 4, 64, dtype="f2"), on_gpu(2, 3, 4, dtype="f4")
    tvm_ffi.load_module(library)[symbol](*stacked, on_gpu(3, 4, 64, dtype="f2"), on_gpu(3, 4, dtype="f4"), 8)
"""


@pytest.fixture(autouse=True)
def few_kernels(monkeypatch):
    monkeypatch.setattr("attn_tune.runtime.portfolio.QUERIES_EACH", (1,))


def test_a_library_is_built_without_a_gpu_and_finds_its_kernels(tmp_path):
    plant(DECODE, default(DECODE, GPU), GPU)
    cli("export", "-o", tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    modules = {symbol: KernelCache().get(symbol).device_module for symbol in manifest["kernels"]}
    assert all(b"\x7fELF" in module and f"{symbol}_kernel".encode() in module for symbol, module in modules.items())

    symbol = next(name for name, kernel in manifest["kernels"].items() if kernel["program"].get("parts") == 0)
    source = f'#include <stdio.h>\nint __tvm_ffi_{symbol}_kernel(void) {{ return puts("launched") < 0; }}'
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "stand_in.so"]
    subprocess.run(command, input=source, text=True, check=True)
    printed = python(LOAD_WITHOUT_A_GPU, tmp_path / manifest["library"]["file"], tmp_path / "stand_in.so", symbol)
    assert printed.split() == [*(hashlib.sha256(module).hexdigest() for module in modules.values()), "launched"]


@pytest.mark.gpu
def test_search_export_and_load_in_another_process(tmp_path):
    result = cli("search", "--target", "cuda", "--workloads", workload_file(tmp_path, DECODE), "--trials", 4, "--json")
    (winner,) = json.loads(result.stdout)
    assert winner["target"] == "cuda" and winner["gain"] >= 1 and "0 failed" in result.stderr
    cli("export", "-o", tmp_path / "bundle")
    code = """
        import attn_tune as at
        from attn_tune.measure.checking import run_call
        from attn_tune.problem.checker import Checker
        from attn_tune.targets import open_target
        from runtime.examples import DECODE, inputs, workload
        calls = at.load(sys.argv[1])
        for case in DECODE, workload((1, 20_000)), workload((70, 300), (1, 5), causal=True):
            Checker(inputs(case)).check(*run_call(calls, open_target("cuda"), inputs(case)))
        print(calls.lookup(DECODE, "cuda").kind, "tvm" in sys.modules)
    """
    elsewhere = {"ATTN_TUNE_DB": tmp_path / "absent.db", "ATTN_TUNE_CACHE": tmp_path / "absent"}
    assert python(code, tmp_path / "bundle", **elsewhere).split() == ["exact", "False"]
