"""Compiles for a CPU with the LLVM inside TVM."""

from tvm.target import Target

from attn_tune.kernels.dialects.cpu import CpuDialect
from attn_tune.kernels.programs import Program
from attn_tune.kernels.signatures.function import build_function
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.lowering import build_module, object_code


def compile_program(program: Program, device: Device, symbol: str) -> Binary:
    target = Target({"kind": "llvm", "mcpu": device.arch})
    module = build_module(build_function(symbol, CpuDialect(device), program.emit), target.with_host(target))
    return Binary(symbol, object_code(module), b"", module.inspect_source("ll"))
