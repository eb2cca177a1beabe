"""What can be told from a kernel without running it. None of this needs a device."""

import re

import pytest
from places import CASES, changed

from attn_tune.errors import CompileError
from attn_tune.kernels.dialects.cpu import CpuDialect
from attn_tune.kernels.dialects.cuda import CudaDialect, fp8_pair_to_halves
from attn_tune.kernels.dialects.dialect import Launch
from attn_tune.kernels.emit import cast
from attn_tune.kernels.families import FAMILIES, families_on
from attn_tune.kernels.programs import Attention, MergeStates, Pages, Scatter, Tick
from attn_tune.kernels.signatures.function import build_function
from attn_tune.kernels.signatures.unpack import Unpacked
from attn_tune.problem.dtypes import FP8
from attn_tune.space.device import Device
from attn_tune.targets.compiling import compile_program
from attn_tune.targets.cuda.compiler import generate_module

A100, H100 = Device("cuda", "A100", "sm_80", 108, 32, 163 * 1024), Device("cuda", "H100", "sm_90a", 132, 32, 227 * 1024)
AVX2 = Device("llvm", "any", "x86-64-v3", 8, 8)
GENERAL_FAMILIES = [family.family for family in families_on(A100) if not family.specialist]
on_each_architecture = pytest.mark.parametrize("device", [A100, H100], ids=lambda device: device.arch)
ELF = b"\x7fELF"


def default_program(family, workload, device):
    return Attention(workload.spec, FAMILIES[family].default(workload.spec, workload.shape, device))


@pytest.mark.parametrize(
    ("name", "device"),
    [("rope-partial-interleaved", H100), ("options-together", A100)],
    ids=lambda value: getattr(value, "arch", value),
)
@pytest.mark.parametrize("family", GENERAL_FAMILIES)
def test_attention_compiles_to_a_cubin(family, name, device):
    workload = CASES[name]
    if FAMILIES[family].refusal(workload.spec, device):
        workload = changed(name, kv_dtype=None)
    assert ELF in compile_program(default_program(family, workload, device), device).device_module


@pytest.mark.parametrize("name", ["prefill", "dense-padded", "mla", "rope-fp8-prefill"])
def test_wgmma_compiles_to_a_cubin(name):
    assert ELF in compile_program(default_program("wgmma", CASES[name], H100), H100).device_module


@on_each_architecture
@pytest.mark.parametrize(
    "program",
    [
        Tick(),
        MergeStates("bfloat16", 128, 2, 0),
        Scatter("float16", 2, 64, 64, Pages(FP8, "NHD", 16), 4, bias=True, rotary_dim=64, same_axis=4, logn=True),
    ],
    ids=lambda program: type(program).__name__,
)
def test_other_programs_compile_to_a_cubin(program, device):
    assert ELF in compile_program(program, device).device_module


class NeedsFp8Instructions(Tick):
    """Valid as TIR and as C++, so only the assembler can object."""

    def emit(self, dialect):
        given = Unpacked(self.arguments, dialect)
        count = given.memories["count"]
        launch = Launch(1, 1, lambda _: count.store(0, cast(fp8_pair_to_halves(count.load(0)), "int32")))
        dialect.launch([launch])


def test_a_broken_kernel_does_not_compile():
    assert ELF in compile_program(NeedsFp8Instructions(), H100).device_module
    with pytest.raises(CompileError, match="sm_80"):
        compile_program(NeedsFp8Instructions(), A100)


def test_keys_are_loaded_16_bytes_at_a_time():
    module = generate_module(default_program("simt", CASES["decode"], H100), CudaDialect(H100), "kernel")
    reads = [line for line in module.imports[0].inspect_source("cuda").splitlines() if "(uint*)k)" in line]
    assert reads and all("= *(uint4*)" in line for line in reads)


@pytest.mark.parametrize("family", ["cpu", *GENERAL_FAMILIES])
def test_an_option_that_is_off_leaves_no_trace(family):
    def names(workload):
        dialect = CpuDialect(AVX2) if family == "cpu" else CudaDialect(H100)
        function = build_function("kernel", dialect, default_program(family, workload, dialect.device).emit)
        return set(re.findall("[a-z]+", function.script()))

    traces = {
        "window",
        "sink",
        "sinks",
        "softcap",
        "capped",
        "alibi",
        "slope",
        "mask",
        "masked",
        "rope",
        "turned",
        "scales",
    }
    assert traces <= names(CASES["options-together"]) | names(CASES["rope"])
    assert not traces & names(CASES["prefill"])
