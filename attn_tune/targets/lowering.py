"""The passes from a generated function to machine code.

Generators say exactly what they want, so TVM's optimizing passes are left out. They would take longer than all the
rest, and the simplifier would undo choices such as where a value is computed.
"""

import tempfile
from pathlib import Path

import tvm
from tvm.target import Target
from tvm.tirx import PrimFunc, transform
from tvm.tirx.build import codegen_build, split_host_device_mods, tir_to_runtime


def split_kernels(function: PrimFunc, target: Target) -> tvm.IRModule:
    """The function as host code, and a function for each of its launches."""
    module = tvm.IRModule({str(function.attrs["global_symbol"]): function})
    passes = [transform.BindTarget(target), transform.LowerTIRxOpaque(), transform.SplitHostDevice()]
    with target:
        return tvm.transform.Sequential(passes)(module)


def build_module(function: PrimFunc, target: Target) -> tvm.runtime.Module:
    return build_split(split_kernels(function, target), target)


def build_split(module: tvm.IRModule, target: Target) -> tvm.runtime.Module:
    with target:
        host, devices = split_host_device_mods(transform.MakePackedAPI()(module))
        host = transform.LowerIntrin()(transform.LowerTVMBuiltin()(host))
        return tir_to_runtime(host, {device: _lowered(kernels) for device, kernels in devices.items()}, target.host)


def build_kernels(kernels: tvm.IRModule, target: Target) -> tvm.runtime.Module:
    """Without host code."""
    with target:
        return codegen_build(_lowered(kernels), target)


def _lowered(kernels: tvm.IRModule) -> tvm.IRModule:
    return transform.LowerIntrin()(_may_alias(kernels))


def _may_alias(kernels: tvm.IRModule) -> tvm.IRModule:
    """Drops __restrict__, which would let loads move ahead of the wait for the previous kernel or another block."""
    return tvm.IRModule({name: kernel.without_attr("tirx.noalias") for name, kernel in kernels.functions.items()})


def object_code(module: tvm.runtime.Module) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        module.write_to_file(str(path))
        return path.read_bytes()
