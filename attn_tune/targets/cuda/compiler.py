"""Compiles for an NVIDIA GPU: TIR to CUDA C++ by TVM, and that to a cubin by NVRTC. Needs no driver or toolkit."""

import os
import struct
from unittest import mock

import tvm
from tvm.target import Target

from attn_tune.errors import CompileError
from attn_tune.kernels.dialects.cuda import CudaDialect
from attn_tune.kernels.programs import Program
from attn_tune.kernels.signatures.function import build_function
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.cuda import import_nvrtc
from attn_tune.targets.lowering import build_module, object_code

# Kernels handle the small floats as bits, so of the toolkit's headers TVM's preamble needs only these few names.
# Parsing the real ones would take as long as compiling a decode kernel.
INTEGERS = {"8": "char", "16": "short", "32": "int", "64": "long long"}
TRAITS = (
    "is_same",
    "is_same_v",
    "is_integral",
    "is_signed",
    "is_unsigned",
    "is_floating_point",
    "enable_if",
    "conditional",
)
HEADERS = {
    "cuda/std/cstdint": "namespace cuda::std {{ {} }}".format(
        " ".join(f"using int{n}_t = signed {c}; using uint{n}_t = unsigned {c};" for n, c in INTEGERS.items())
    ),
    "cuda/std/type_traits": "namespace cuda::std {{ {} }}".format(" ".join(f"struct {name};" for name in TRAITS)),
    "cuda.h": "struct __align__(64) CUtensorMap { unsigned long long opaque[16]; };",
    "math_constants.h": (
        "#define CUDART_INF_F __int_as_float(0x7f800000)\n#define CUDART_NAN_F __int_as_float(0x7fffffff)"
    ),
}


def generate_module(program: Program, dialect: CudaDialect, symbol: str, host: object = "llvm") -> tvm.runtime.Module:
    """Host code, which imports a module that holds the kernels as source."""
    target = Target({"kind": "cuda", "arch": dialect.device.arch}, host=host)
    with mock.patch.dict(os.environ, TVM_COMPILE_FORCE_FALLBACK="1"):  # else, with a driver, TVM would compile it
        return build_module(build_function(symbol, dialect, program.emit), target)


def compile_program(program: Program, device: Device, symbol: str) -> Binary:
    module = generate_module(program, CudaDialect(device), symbol)
    source = module.imports[0].inspect_source("cuda")
    return Binary(symbol, object_code(module), _with_cubin(module, source, compile_cubin(source, device.arch)), source)


def compile_cubin(source: str, arch: str) -> bytes:
    nvrtc = import_nvrtc()
    names, texts = ([text.encode() for text in column] for column in (HEADERS.keys(), HEADERS.values()))
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(HEADERS), texts, names)
    try:
        options = [
            f"--gpu-architecture={arch}".encode(),
            b"--use_fast_math",
            b"--disable-warnings",
            b"--pre-include=cuda.h",
        ]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompileError(
                f"NVRTC rejected a kernel for {arch}: {log[:2000].decode(errors='replace').rstrip(chr(0))}"
            )
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _with_cubin(module: tvm.runtime.Module, source: str, cubin: bytes) -> bytes:
    """TVM serializes a CUDA module as its format, its kernels' launch parameters, and its code. Keeps the middle."""

    def sized(data: bytes) -> bytes:
        return struct.pack("<Q", len(data)) + data

    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    _kind, _size, rest = packed.split(sized(b"cuda"), 2)
    return sized(b"cubin") + rest.removesuffix(sized(source.encode())) + sized(cubin)
