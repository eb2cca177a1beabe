"""Compiles for WebGPU: the kernels to WGSL, and the host code both for this machine and to JavaScript."""

from attn_tune.kernels.dialects.portable import WebGpuDialect
from attn_tune.kernels.programs import Attention, MergeStates, Program, Scatter
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.device_code import DeviceCode
from attn_tune.targets.portable import Compiled
from attn_tune.targets.webgpu import TVM_WEB
from attn_tune.targets.webgpu.compiler.javascript import host_script
from attn_tune.targets.webgpu.compiler.tvm_web import compile_for_tvm_web
from attn_tune.targets.webgpu.compiler.wgsl import kernel_sources

IN_BROWSERS = (Attention, MergeStates, Scatter)


def compile_program(program: Program, device: Device, symbol: str) -> Binary:
    if device.arch.endswith(TVM_WEB):
        return compile_for_tvm_web(program, device, symbol)
    limits = {"max_shared_memory_per_block": device.shared_bytes}
    compiled = Compiled.of(program, WebGpuDialect(device), symbol, **limits)
    sources = kernel_sources(compiled.source)
    kernels = [kernel._replace(source=sources[kernel.name]) for kernel in compiled.kernels]
    script = host_script(compiled.host) if isinstance(program, IN_BROWSERS) else ""
    return compiled.binary(DeviceCode(kernels, script=script), "".join(sources.values()))
