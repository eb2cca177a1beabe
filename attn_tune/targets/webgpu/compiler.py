"""Compiles for WebGPU: the kernels to WGSL, and the host code both for this machine and to JavaScript."""

import re

from attn_tune.kernels.dialects.portable import WebGpuDialect
from attn_tune.kernels.programs import Program
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.device_code import DeviceCode
from attn_tune.targets.portable import Compiled

HEADING = re.compile(r"^// Function: (\w+)\n//-+\n// Function: \1\n//-+\n", re.MULTILINE)


def compile_program(program: Program, device: Device, symbol: str) -> Binary:
    limits = {"max_shared_memory_per_block": device.shared_bytes}
    compiled = Compiled.of(program, WebGpuDialect(device), symbol, **limits)
    _, *parts = HEADING.split(compiled.source)
    sources = dict(zip(parts[::2], parts[1::2], strict=True))
    kernels = [kernel._replace(source=sources[kernel.name]) for kernel in compiled.kernels]
    return compiled.binary(DeviceCode(kernels), compiled.source)
