import importlib.util
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from runtime.examples import DECODE, cli, default, plant, python, shrink_grid, workload, workload_file

from attn_tune.export.linking import header_folders
from attn_tune.space.config import Config
from attn_tune.space.device import Device
from attn_tune.store.cache import KernelCache

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="linking needs a C compiler")
HOPPER = Device("cuda", 'Made-up "Hopper"', "sm_90a", 132, 32, 227 * 1024)
PREFILL = workload((2048, 2048), causal=True, name="prefill")

# Calls the library on host memory that claims to be a GPU's. With "tvm", each call is then repeated with the same
# kernel under TVM's own CUDA runtime.
CALL_WITHOUT_A_GPU = """
    import ctypes, json, os
    from pathlib import Path
    import numpy as np, tvm_ffi
    from export.c_calls import CLibrary, lend
    from attn_tune.targets.binary import load_object
    from attn_tune.store.cache import KernelCache
    bundle, with_tvm = Path(sys.argv[1]), sys.argv[2:]
    library, manifest = CLibrary(bundle, gpu=0), json.loads((bundle / "manifest.json").read_text())
    for tokens, shift in (1, 0), (2048, 0), (1, 1):
        q = np.zeros(tokens * 256 + 1, "f2")[shift:][: tokens * 256].reshape(tokens, 4, 64)
        arrays = {"q": q, "k": np.zeros((128, 16, 2, 64), "f2"), "v": np.zeros((128, 16, 2, 64), "f2")}
        arrays |= {"out": q.copy(), "page_table": np.zeros((1, 128), "i4"), "kv_lens": np.zeros(1, "i8")}
        arrays |= {"q_indptr": np.zeros(2, "i4")} if tokens > 1 else {}
        config = library.lookup(**arrays, causal=True)
        row, *_ = (
            row
            for row in manifest["table"]
            if (row["spec"].get("decode", False), row["spec"].get("aligned", True)) == (tokens == 1, not shift)
            and config == " ".join([row["family"], *(f"{name}={x}" for name, x in row["knobs"].items())])
        )
        os.environ["PARAMETER_BYTES"] = json.loads(os.environ["BYTES_OF_KERNELS"])[row["kernel"]]
        library.attention(**arrays, causal=True, scale=0.3, stream=77)
        if with_tvm:
            module = load_object(binary := KernelCache().get(row["kernel"]))
            module.import_module(tvm_ffi.get_global_func("ffi.Module.load_from_bytes.cuda")(binary.device_module))
            scratch = np.split(library.scratch.view("i4"), [library.floats])
            values = {name: tvm_ffi.from_dlpack(lend(x, gpu=0)) for name, x in arrays.items()} | row["knobs"]
            for name, array in ("partials", scratch[0].view("f4")), ("counters", scratch[1]):
                values[name] = tvm_ffi.from_dlpack(lend(array, gpu=0))
            values |= {"scale": 0.3, "units": 114}
            names = [argument.partition(":")[0] for argument in manifest["kernels"][row["kernel"]]["arguments"]]
            with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 77):
                module[row["kernel"]](*map(values.get, names))
    print("mapped", "libtvm_runtime" in Path("/proc/self/maps").read_text())
"""
TRY_SCRATCH = """
    import json
    from pathlib import Path
    from export.c_calls import CLibrary
    try:
        CLibrary(Path(sys.argv[1]), gpu=json.loads(sys.argv[2]))
    except ValueError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def hopper(session_folders, tmp_path_factory):
    """A bundle from a database of a GPU that is not here, beside a stand-in for the driver."""
    folder = tmp_path_factory.mktemp("hopper")
    clustered = Config.of("wgmma", default(PREFILL, HOPPER).knobs | {"cluster": 2})
    plant(PREFILL, clustered, HOPPER, db=folder / "results.db")
    with pytest.MonkeyPatch.context() as patch:
        shrink_grid(patch)
        patch.setattr("attn_tune.runtime.portfolio.BATCHES", (1,))
        patch.setattr("attn_tune.runtime.portfolio.KEYS", (4096,))
        patch.setattr("attn_tune.export.contents._splits", lambda *_: [])
        cli("export", "--db", folder / "results.db", "-o", folder)
    flags = [f"-I{include}" for include in header_folders("cuda")] + ["-Wl,-soname,libcuda.so.1"]
    source = Path(__file__).with_name("stand_in_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    return folder


def parameter_bytes(symbol):
    """From the kernel's declaration in its source."""
    declared = re.search(rf"{symbol}_kernel\((.*?)\)", KernelCache().get(symbol).source)[1].split(",")
    return " ".join("128" if "CUtensorMap" in x else "8" if "*" in x or "int64_t" in x else "4" for x in declared)


def launched(hopper, *argv, preloaded=()):
    kernels = json.loads((hopper / "manifest.json").read_text())["kernels"]
    sizes = json.dumps({symbol: parameter_bytes(symbol) for symbol in kernels})
    libraries = " ".join(map(str, [hopper / "libcuda.so.1", *preloaded]))
    printed = python(CALL_WITHOUT_A_GPU, hopper, *argv, LD_PRELOAD=libraries, BYTES_OF_KERNELS=sizes, CAPABILITY=90)
    return [line for line in printed.splitlines() if line.startswith("launch")], printed


def test_a_library_is_built_without_a_gpu_and_needs_only_tvm_ffi_and_the_driver(hopper):
    launches, printed = launched(hopper)
    assert len({line.split()[1] for line in launches}) == 3 and "mapped False" in printed
    assert all(" cubin " in line and " stream 77 " in line and " overlaps 1 " in line for line in launches)


def test_it_launches_what_tvms_own_runtime_launches(hopper):
    from cuda.pathfinder import load_nvidia_dynamic_lib

    ffi, tvm = (Path(importlib.util.find_spec(name).origin).with_name("lib") for name in ("tvm_ffi", "tvm"))
    runtime = [load_nvidia_dynamic_lib("cudart").abs_path, ffi / "libtvm_ffi.so", tvm / "libtvm_runtime_cuda.so"]
    launches, _ = launched(hopper, "tvm", preloaded=runtime)
    assert len(launches) == 6 and launches[::2] == launches[1::2]
    assert max(map(len, launches[2].split())) == 2 * 128  # the prefill has tensor maps
    assert any(" cluster 2 " in line for line in launches)


@pytest.mark.parametrize(
    ("gpu", "capability", "cause"),
    [
        (0, 80, 'built for Made-up "Hopper" (sm_90a), and does not run on Stand-in (sm_80)'),
        ("null", 90, "does not run on a device of DLPack type 1"),
        (3, 90, "cuDeviceGet failed on GPU 3: invalid device"),
    ],
)
def test_another_device_is_refused(hopper, gpu, capability, cause):
    assert cause in python(TRY_SCRATCH, hopper, gpu, LD_PRELOAD=hopper / "libcuda.so.1", CAPABILITY=capability)


@pytest.mark.gpu
def test_search_export_and_load_in_another_process(tmp_path, monkeypatch):
    shrink_grid(monkeypatch, (1, 1024))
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
        for case in DECODE, workload((1, 20_000)), *(workload((n, 3000), (1, 5), causal=True) for n in (70, 2000)):
            Checker(inputs(case)).check(*run_call(calls, open_target("cuda"), inputs(case)))
        print(calls.lookup(DECODE, "cuda").kind, "tvm" in sys.modules)
    """
    elsewhere = {"ATTN_TUNE_DB": tmp_path / "absent.db", "ATTN_TUNE_CACHE": tmp_path / "absent"}
    assert python(code, tmp_path / "bundle", **elsewhere).split() == ["exact", "False"]
