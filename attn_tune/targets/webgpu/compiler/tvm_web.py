"""Compiles for TVM's web runtime: one WebAssembly object, which holds the host code and its kernels' WGSL.

TVM's own module of WGSL can be neither edited nor read back from a cache, so the object has none. Each launch first
hands its source to the runtime, as that module would.
"""

import json

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.target import Target
from tvm.tirx.build import codegen_build
from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.tvm_web import CREATE_SHADER, TvmWebDialect
from attn_tune.kernels.programs import Program
from attn_tune.kernels.signatures.function import build_function
from attn_tune.space.device import Device
from attn_tune.targets.binary import Binary
from attn_tune.targets.lowering import build_kernels, build_split, object_code, split_kernels
from attn_tune.targets.webgpu.compiler.wgsl import kernel_sources

WASM = {"kind": "llvm", "mtriple": "wasm32-unknown-unknown-wasm"}
SYSTEM_LIBRARY = {"system_lib_prefix": ""}  # WebAssembly loads no libraries: objects register their functions at start


def system_library() -> tvm.runtime.Module:
    """An empty one. TVM learns how to export a model from its LLVM modules, and a small model may have no other."""
    return codegen_build(tvm.IRModule({}, attrs=SYSTEM_LIBRARY), Target(WASM))


def compile_for_tvm_web(program: Program, device: Device, symbol: str) -> Binary:
    dialect = TvmWebDialect(device)
    limits = {"max_shared_memory_per_block": device.shared_bytes, "supports_subgroups": device.lanes > 1}
    target = Target({"kind": "webgpu", **limits}, host=WASM)
    split = split_kernels(build_function(symbol, dialect, program.emit), target)
    kernels = build_kernels(tvm.IRModule({x: y for x, y in split.functions.items() if x.name_hint != symbol}), target)
    sources, descriptions = kernel_sources(kernels.inspect_source("")), json.loads(kernels.inspect_source("func_info"))

    def with_shader(statement: tirx.Evaluate) -> tirx.Stmt:
        call = statement.value
        if not (isinstance(call, ir.Call) and call.op.name.endswith(".call_ffi_kernel")):
            return statement
        name = call.args[0].value
        with IRBuilder() as builder, T.prim_func():
            dialect.define(name, CREATE_SHADER, json.dumps(descriptions[name]), sources[name])
            T.add_to_parent(statement)
        return builder.get().body

    function = split[symbol].with_body(tvm_ffi.structural_map(split[symbol].body, (tirx.Evaluate, with_shader)))
    module = tvm.IRModule({symbol: function}, attrs=SYSTEM_LIBRARY)
    return Binary(symbol, object_code(build_split(module, target)), b"", "".join(sources.values()))
