"""What compiling for WebGPU, OpenCL, ROCm and Metal has in common. It needs no device."""

import struct
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import PointerType
from tvm.target import Target

from attn_tune.kernels.dialects.portable import PortableDialect
from attn_tune.kernels.programs import Program
from attn_tune.kernels.signatures.function import build_function
from attn_tune.targets.binary import Binary
from attn_tune.targets.device_code import BUFFER, WRITTEN_BUFFER, DeviceCode, Kernel
from attn_tune.targets.lowering import build_split, object_code, split_kernels


@dataclass(frozen=True)
class Compiled:
    symbol: str
    host: tirx.PrimFunc
    kernels: list[Kernel]
    module: tvm.runtime.Module

    @classmethod
    def of(cls, program: Program, dialect: PortableDialect, symbol: str, **attributes: object) -> "Compiled":
        target = Target({"kind": dialect.device.target, **attributes}, host="llvm")
        split = split_kernels(build_function(symbol, dialect, program.emit), target)
        kernels = [_described(name.name_hint, x) for name, x in split.functions.items() if name.name_hint != symbol]
        return cls(symbol, split[symbol], sorted(kernels), build_split(split, target))

    @property
    def source(self) -> str:
        return self.module.imports[0].inspect_source("")

    def binary(self, code: DeviceCode, source: str) -> Binary:
        return Binary(self.symbol, object_code(self.module), code.to_bytes(), source)

    def for_tvm_runtime(self) -> Binary:
        """TVM packs a module's imports as their tree, then each one's kind and its bytes."""
        packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(self.module).numpy().tobytes()
        kind = self.module.imports[0].kind.encode()
        module = packed.partition(struct.pack("<Q", len(kind)) + kind)[2][8:]
        return self.binary(DeviceCode(self.kernels, module), self.source)


def _described(name: str, kernel: tirx.PrimFunc) -> Kernel:
    declared: list[tirx.DeclBuffer] = []
    stored: set[tirx.Var] = set()
    tvm_ffi.structural_walk(
        kernel.body, [(tirx.DeclBuffer, declared.append), (tirx.BufferStore, lambda store: stored.add(store.buffer))]
    )

    def kind(parameter: tirx.Var) -> str:
        if not isinstance(parameter.ty, PointerType):
            return str(parameter.ty.dtype)
        return WRITTEN_BUFFER if any(x.data.same_as(parameter) and x.buffer in stored for x in declared) else BUFFER

    return Kernel(name, list(map(kind, kernel.params)))
