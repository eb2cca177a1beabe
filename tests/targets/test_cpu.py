"""The CPU's instruction sets, and the threads that its kernels run on."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from places import CASES, Place, changed
from runtime.examples import CPU, DECODE, default, python, workload

import attn_tune as at
from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.kernels.programs import Attention
from attn_tune.space.device import Device
from attn_tune.targets.compiling import compile_program
from attn_tune.targets.llvm import device as processor
from attn_tune.targets.llvm.device import X86_LEVELS, CpuTarget

DEVICES = {arch: Device("llvm", "any", arch, 8, lanes) for arch, (_, lanes) in X86_LEVELS.items()}
DEVICES["aarch64"] = Device("llvm", "any", "aarch64", 8, 4)
LONG = workload((1, 20000))


def target_without(monkeypatch, *lacking):
    features = {name: name not in lacking for needs, _ in X86_LEVELS.values() for name in needs}
    monkeypatch.setattr(processor, "__cpu_features__", features)
    return CpuTarget()


@pytest.mark.parametrize(
    ("lacking", "arch", "lanes"),
    [("", "x86-64-v4", 16), ("AVX512VL", "x86-64-v3", 8), ("AVX512F FMA3", "x86-64", 4)],
)
def test_the_width_comes_from_the_processor(monkeypatch, lacking, arch, lanes):
    device = target_without(monkeypatch, *lacking.split()).device
    assert (device.arch, default(DECODE, device).knobs["vector"]) == (arch, lanes)


@pytest.mark.skipif(not shutil.which("llvm-objdump"), reason="needs llvm-objdump")
@pytest.mark.parametrize(
    ("arch", "used", "unused"),
    [
        ("x86-64", r"\smulps", r"\sv[a-z]+p[sd]\s|%[yz]mm"),
        ("x86-64-v3", r"vfmadd\d+ps.*%ymm", "%zmm|%k[0-7]"),
        ("x86-64-v4", r"vfmadd\d+ps.*%zmm", "fmla"),
        ("aarch64", r"fmla\s+v\d+\.4s", r"\sz\d+\."),
    ],
)
def test_a_kernel_uses_the_instructions_of_its_level_and_no_later_ones(arch, used, unused, tmp_path):
    binary = compile_program(Attention(DECODE.spec, default(DECODE, DEVICES[arch])), DEVICES[arch])
    (path := tmp_path / "kernel.o").write_bytes(binary.host_object)
    assembly = subprocess.run(["llvm-objdump", "-d", path], capture_output=True, text=True, check=True).stdout
    assert re.search(used, assembly) and not re.search(unused, assembly)


@pytest.mark.skipif(CPU.arch not in ("x86-64-v3", "x86-64-v4"), reason="needs a processor with AVX2")
def test_a_lesser_processor_takes_no_kernel_from_the_cache(monkeypatch):
    at.Dispatcher().warmup([DECODE], "cpu")
    lesser, loaded = target_without(monkeypatch, "AVX512F", "AVX2"), []
    monkeypatch.setattr(lesser, "load", lambda binary: loaded.append(binary) or CpuTarget.load(lesser, binary))
    Place(lesser, "cpu", CpuTiling.default).check_workload(DECODE)
    assert set(re.findall('"target-cpu"="(.*?)"', loaded[0].source)) == {"x86-64"}


@pytest.mark.parametrize("name", ["decode", "prefill"])
def test_sixteen_lanes_are_right(name):
    """LLVM splits vectors that are wider than the processor's. The last one of each row is half empty."""
    wide = CpuTarget()
    wide.device = replace(CPU, lanes=16)
    Place(wide, "cpu", CpuTiling.default).check_workload(changed(name, head_dim=40, v_dim=72))


@pytest.mark.parametrize("lengths", [[3000], [2500, 0, 9, 700], [20]], ids=["split", "uneven", "too short to join"])
def test_joined_heads_keep_their_own_sums_and_slots(lengths):
    """Two tiles of six heads each."""
    case = workload(*((1, x) for x in lengths), q_heads=36, kv_heads=12, head_dim=32)
    Place.open("cpu", "").with_knobs(heads=8, partition_keys=16).check_workload(case)


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_preferred_configs_are_legal_and_in_the_space(device):
    space = CpuTiling.space().knobs
    for case in CASES.values():
        config = CpuTiling.default(case.spec, case.shape, device)
        assert config.knobs == CpuTiling.preferred(case.spec, case.shape, device)
        assert all(value in space[name] for name, value in config.values)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_pytorchs_threads_run_the_kernels_once_a_call_has_had_its_tensors():
    pytest.importorskip("torch")
    at.Dispatcher().warmup([LONG], "cpu")
    code = """
        del sys.modules["torch"]
        import json, os, signal, torch
        from concurrent.futures import ThreadPoolExecutor
        import attn_tune as at
        from attn_tune.problem.checker import Checker
        from runtime.examples import inputs, run, workload

        call = inputs(workload((1, 20000)))
        checker = Checker(call)

        def threads_started(count):
            torch.set_num_threads(count)
            before = len(os.listdir("/proc/self/task"))
            checker.check(run(at, call, torch.from_numpy).numpy())
            return len(os.listdir("/proc/self/task")) - before

        started = [threads_started(1), threads_started(5)]
        before = len(os.listdir("/proc/self/task"))
        torch.ones(2**20).sum(), checker.check(run(at, call))
        started.append(len(os.listdir("/proc/self/task")) - before)
        with ThreadPoolExecutor(3) as callers:
            list(map(checker.check, callers.map(lambda _: run(at, call, torch.from_numpy).numpy(), range(12))))
        if (child := os.fork()) == 0:
            signal.alarm(60)
            checker.check(run(at, call, torch.from_numpy).numpy())
            sys.exit(int(len(os.listdir("/proc/self/task")) < 5))
        print(json.dumps([started, os.waitpid(child, 0)[1]]))
    """
    assert json.loads(python(code, TVM_NUM_THREADS=3)) == [[0, 4, 0], 0]


def test_idle_threads_sleep_in_a_numpy_program(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    at.Dispatcher().warmup([LONG], "cpu")
    code = """
        import os, psutil
        import attn_tune as at
        from runtime.examples import inputs, run, workload

        call, process = inputs(workload((1, 20000))), psutil.Process()
        before = {thread.id for thread in process.threads()}
        for _ in range(20):
            run(at, call)
        (worker,) = {thread.id for thread in process.threads()} - before
        assert os.system('test -z "$OMP_WAIT_POLICY"') == 0, "it would reach other libraries and programs"
        print(psutil.Process(worker).num_ctx_switches().voluntary)
    """
    assert int(python(code, TVM_NUM_THREADS=2)) >= 10
