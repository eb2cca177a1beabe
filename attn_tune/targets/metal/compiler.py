"""Generates Metal Shading Language."""

from attn_tune.kernels.dialects.portable import MetalDialect
from attn_tune.kernels.programs import Program
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.portable import Compiled

MOST_PARAMETERS = 256  # TVM counts numbers against Metal's limit on buffers, though it passes them all in one


def compile_program(program: Program, device: Device, symbol: str) -> Binary:
    return Compiled.of(program, MetalDialect(device), symbol, max_function_args=MOST_PARAMETERS).for_tvm_runtime()
