"""Compiles for OpenCL: the kernels to OpenCL C."""

import re

from attn_tune.kernels.dialects.portable import OpenClDialect
from attn_tune.kernels.programs import Program
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.device_code import DeviceCode
from attn_tune.targets.portable import Compiled

CONSTRUCTOR = re.compile(r"\b((?:float|uint)[24])\(")  # TVM writes float4(a, b, c, d), which OpenCL C does not have


def compile_program(program: Program, device: Device, symbol: str) -> Binary:
    compiled = Compiled.of(program, OpenClDialect(device), symbol)
    source = OpenClDialect.prelude + CONSTRUCTOR.sub(r"(\1)(", compiled.source)
    return compiled.binary(DeviceCode(compiled.kernels, source.encode()), source)
