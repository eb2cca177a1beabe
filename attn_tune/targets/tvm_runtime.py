"""A device that TVM's own runtime drives, in a build of TVM that has it. Never run on ROCm or Metal hardware."""

import ctypes
from enum import IntEnum
from typing import Any

import numpy as np
import tvm_ffi

from attn_tune.errors import TargetUnavailableError
from attn_tune.space.device import Device
from attn_tune.targets import BACKENDS
from attn_tune.targets.binary import load_runtime_library
from attn_tune.targets.buffers import Buffer, BufferTarget, Command, Copy
from attn_tune.targets.device_code import DeviceCode

MOST_BYTES = 2**40  # what an address's offset can hold


class Attribute(IntEnum):
    """As TVM numbers them."""

    EXISTS = 0
    LANES = 2
    SHARED_BYTES = 3
    NAME = 5
    UNITS = 7
    ARCHITECTURE = 10


def _runtime(name: str) -> tvm_ffi.Function:
    return tvm_ffi.get_global_func(f"runtime.{name}")


def _part(buffer: Buffer, offset: int, size: int) -> tvm_ffi.Tensor:
    return _runtime("TVMTensorCreateView")(buffer, tvm_ffi.Shape((size,)), buffer.dtype, offset)


def attributes_of(target: str, index: int) -> dict[Attribute, Any]:
    """Also finds the runtime and the device, or says which is missing."""
    load_runtime_library()
    try:
        load_runtime_library(f"tvm_runtime_{target}")
    except OSError as error:
        raise TargetUnavailableError(
            f"the {target} target needs TVM's {target} runtime, which only a build of TVM with USE_{target.upper()}=ON "
            f"has ({error})"
        ) from None
    (kind,) = BACKENDS[target].dlpack_devices
    if not _runtime("GetDeviceAttr")(kind, index, int(Attribute.EXISTS)):
        raise TargetUnavailableError(f"the {target} target found no GPU number {index}")
    return {attribute: _runtime("GetDeviceAttr")(kind, index, int(attribute)) for attribute in Attribute}


class TvmRuntimeTarget(BufferTarget):
    is_host = False

    def __init__(self, device: Device, module_kind: str, hardware: tvm_ffi.Device) -> None:
        super().__init__(device, hardware.index, MOST_BYTES)
        self._module_kind, self._hardware = module_kind, hardware

    def allocate(self, size: int) -> Buffer:
        return _runtime("TVMTensorAllocWithScope")(tvm_ffi.Shape((size,)), tvm_ffi.dtype("uint8"), self._hardware, None)

    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        _runtime("TVMTensorCopyFromBytes")(
            _part(buffer, offset, data.nbytes), ctypes.c_void_p(data.ctypes.data), data.nbytes
        )

    def read(self, buffer: Buffer, offset: int, size: int) -> memoryview:
        data = np.empty(size, np.uint8)
        _runtime("TVMTensorCopyToBytes")(_part(buffer, offset, size), ctypes.c_void_p(data.ctypes.data), size)
        return data.data

    def synchronize(self) -> None:
        _runtime("Device_StreamSync")(self._hardware, 0)

    def prepare(self, code: DeviceCode) -> list[Any]:
        module = tvm_ffi.get_global_func(f"ffi.Module.load_from_bytes.{self._module_kind}")(code.module)
        return [module[kernel.name] for kernel in code.kernels]

    def submit(self, command: Command) -> None:
        if isinstance(command, Copy):
            (source, size), destination, offset = command
            _runtime("TVMTensorCopyFromTo")(source, _part(destination, offset, size))
            return
        kernel, buffers, numbers, blocks, threads = command
        tvm_ffi.get_global_func("__tvm_set_device")(self._hardware.dlpack_device_type(), self._hardware.index)
        kernel(*(ctypes.c_void_p(buffer.data_ptr()) for buffer in buffers), *numbers, blocks, threads)
