"""Compiles for an AMD GPU, with the LLVM inside TVM. Needs no device, and of ROCm only a linker."""

import tvm

from attn_tune.kernels.dialects.portable import RocmDialect
from attn_tune.kernels.programs import Program
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.portable import Compiled

BITCODE_FILES = "tvm_callback_rocm_bitcode_path"


def compile_program(program: Program, device: Device, symbol: str) -> Binary:
    """The kernels call nothing in ROCm's device libraries, which TVM would otherwise look for and link."""
    usual = tvm.get_global_func(BITCODE_FILES)
    tvm.register_global_func(BITCODE_FILES, lambda: tvm.runtime.convert([]), override=True)
    try:
        return Compiled.of(program, RocmDialect(device), symbol, mcpu=device.arch).for_tvm_runtime()
    finally:
        tvm.register_global_func(BITCODE_FILES, usual, override=True)
