"""Compiles for a CPU with the LLVM inside TVM."""

import platform
import re
import tempfile
from pathlib import Path

import tvm_ffi
from tvm.target import Target

from attn_tune.kernels.dialects.cpu import LINE_BYTES, CpuDialect
from attn_tune.kernels.programs import Program
from attn_tune.kernels.signatures.function import build_function
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.llvm import THREADS_SOURCE
from attn_tune.targets.lowering import build_module, object_code

TVM_LAUNCH = "load ptr, ptr @__TVMBackendParallelLaunch"


def compile_program(program: Program, device: Device, symbol: str) -> Binary:
    target = _target(device.arch)
    module = build_module(build_function(symbol, CpuDialect(device), program.emit), target.with_host(target))
    source = _with_threads(_with_aligned_tiles(module.inspect_source("ll")))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.ll")).write_text(source)
        return Binary(symbol, object_code(tvm_ffi.load_module(path, keep_module_alive=False)), b"", source)


def _target(arch: str) -> Target:
    """`arch` is a level of x86-64, or another machine's name. Of those, only the base instructions are used."""
    machine, level = ("x86_64", arch) if arch.startswith("x86-64") else (arch, "generic")
    foreign = {} if machine == platform.machine() else {"mtriple": f"{machine}-linux-gnu"}
    return Target({"kind": "llvm", "mcpu": level, **foreign})


def _with_aligned_tiles(source: str) -> str:
    """TVM aligns arrays on the stack to 16 bytes at most, so that wider vectors would straddle cache lines."""
    return re.sub(r"(= alloca \[\d+ x float\], align) 16\b", rf"\1 {LINE_BYTES}", source)


def _with_threads(source: str) -> str:
    if TVM_LAUNCH not in source:
        return source
    source = re.sub(r"^declare .*@attn_tune_.*$", "", source, flags=re.MULTILINE)
    return source.replace(TVM_LAUNCH, "load ptr, ptr @attn_tune.launcher") + THREADS_SOURCE.read_text()
