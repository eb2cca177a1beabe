"""Compiles for WebGPU: the kernels to WGSL, and the host code both for this machine and to JavaScript."""

import re
from collections import Counter

from attn_tune.kernels.dialects.portable import WebGpuDialect
from attn_tune.kernels.programs import Attention, MergeStates, Program, Scatter
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.device_code import DeviceCode
from attn_tune.targets.portable import Compiled
from attn_tune.targets.webgpu.javascript import host_script

IN_BROWSERS = (Attention, MergeStates, Scatter)
HEADING = re.compile(r"^// Function: (\w+)\n//-+\n// Function: \1\n//-+\n", re.MULTILINE)
LONE_ARRAY, FIRST_ELEMENT = re.compile(r"var (\w+) : array<(.+), 1>;"), re.compile(r"\b(\w+)\[0i\]")
ASSIGNED = re.compile(r"^ *(\w+) = ", re.MULTILINE)
DECLARED_AND_ASSIGNED = re.compile(r"var (\w+) : (\S+);\n *\1 = ")


def compile_program(program: Program, device: Device, symbol: str) -> Binary:
    limits = {"max_shared_memory_per_block": device.shared_bytes}
    compiled = Compiled.of(program, WebGpuDialect(device), symbol, **limits)
    _, *parts = HEADING.split(compiled.source)
    sources = dict(zip(parts[::2], map(_simplified, parts[1::2]), strict=True))
    kernels = [kernel._replace(source=sources[kernel.name]) for kernel in compiled.kernels]
    script = host_script(compiled.host) if isinstance(program, IN_BROWSERS) else ""
    return compiled.binary(DeviceCode(kernels, script=script), "".join(sources.values()))


def _simplified(source: str) -> str:
    """TIR's variables are arrays of one element, which become scalars, and conditions lose their short circuits.

    A browser makes a branch of each of those, and SwiftShader then takes minutes to compile a kernel with sink tokens.
    """
    source = source.replace(" && ", " & ").replace(" || ", " | ")
    names = {name for name, _ in LONE_ARRAY.findall(source)}
    source = FIRST_ELEMENT.sub(lambda x: x[1] if x[1] in names else x[0], LONE_ARRAY.sub(r"var \1 : \2;", source))
    stores = Counter(ASSIGNED.findall(source))
    return DECLARED_AND_ASSIGNED.sub(lambda x: f"{'let' if stores[x[1]] == 1 else 'var'} {x[1]} : {x[2]} = ", source)
