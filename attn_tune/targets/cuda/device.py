"""One NVIDIA GPU."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import Any

import tvm_ffi

from attn_tune.errors import TargetUnavailableError
from attn_tune.space.device import Device, Peaks
from attn_tune.targets.binary import Binary, load_object, load_runtime_library
from attn_tune.targets.cuda.driver import RELAXED, DeviceError, beside_capture, cu, driver
from attn_tune.targets.cuda.scratch import ScratchPool
from attn_tune.targets.target import Replay, Scratch, Target, bytes_of

LEAST_DRIVER, LEAST_CAPABILITY = 13000, 80
NON_BLOCKING = 1
LAUNCH_US, SUSTAINED_BANDWIDTH = 1.6, 0.952
# Dense 16-bit operations per multiprocessor and cycle of the nominal clock. Hopper's is what an H100 sustains within
# its power limit (769 TFLOP/s); the others are the architectures' nominal rates.
OPERATIONS_PER_CYCLE = {80: 2048, 90: 2942, 100: 8192, 103: 8192}
USUAL_OPERATIONS_PER_CYCLE = 1024
FLOAT32_SLOWDOWN = 6  # three passes in TF32, at half the rate


def open_device(index: int) -> Target:
    try:
        cu("Init", 0)
        handle = cu("DeviceGet", index)
    except DeviceError as error:
        raise TargetUnavailableError(f"the cuda target found no GPU number {index}: {error}") from None
    if (version := cu("DriverGetVersion")) < LEAST_DRIVER:
        raise TargetUnavailableError(
            f"the driver supports CUDA {version // 1000}; the cuda target needs 13 (driver 580)"
        )
    return CudaTarget(handle, index)


class CudaTarget(Target):
    is_host = False

    def __init__(self, handle: Any, index: int) -> None:
        self._handle, name = handle, cu("DeviceGetName", 256, handle).split(b"\0")[0].decode()
        capability = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < LEAST_CAPABILITY:
            raise TargetUnavailableError(f"{name} is sm_{capability}; the cuda target needs sm_80 or later")
        self.device = Device(
            "cuda",
            name,
            f"sm_{capability}{'a' * (capability == 90)}",
            self._attribute("MULTIPROCESSOR_COUNT"),
            self._attribute("WARP_SIZE"),
            self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        load_runtime_library()
        load_runtime_library("tvm_runtime_cuda")
        self.ffi_device = tvm_ffi.device("cuda", index)
        self._scratch = ScratchPool(self.new_scratch)

    def _attribute(self, name: str) -> int:
        return cu("DeviceGetAttribute", getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._handle)

    @cached_property
    def _context(self) -> Any:
        return cu("DevicePrimaryCtxRetain", self._handle)

    @cached_property
    def _copy_stream(self) -> Any:
        return cu("StreamCreate", NON_BLOCKING)

    @cached_property
    def _measuring_stream(self) -> int:
        return int(cu("StreamCreate", NON_BLOCKING))

    def load(self, binary: Binary) -> tvm_ffi.Function:
        module = load_object(binary)
        module.import_module(tvm_ffi.get_global_func("ffi.Module.load_from_bytes.cuda")(binary.device_module))
        return module[binary.symbol]

    def empty(self, shape: Sequence[int], dtype: str) -> tvm_ffi.Tensor:
        with beside_capture(self._context):
            return super().empty(shape, dtype)

    def copy(self, destination: int, source: int, size: int) -> None:
        self._finish("MemcpyAsync", destination, source, size)

    def fill(self, tensor: tvm_ffi.Tensor, byte: int) -> None:
        self._finish("MemsetD8Async", tensor.data_ptr(), byte, bytes_of(tensor))

    def _finish(self, operation: str, destination: int, source: int, size: int) -> None:
        """On a stream of its own, so that it neither waits for the caller's work nor joins a capture."""
        if size:
            with beside_capture(self._context):
                cu(operation, destination, source, size, self._copy_stream)
                cu("StreamSynchronize", self._copy_stream)

    def synchronize(self) -> None:
        with beside_capture(self._context):
            cu("CtxSynchronize")

    def scratch(self, stream: int, floats: int, words: int) -> Scratch:
        return self._scratch.get(stream, floats, words)

    def keeping_current_device(self, function: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> None:
            cu("CtxPushCurrent", self._context)
            try:
                function(*arguments)
            finally:
                cu("CtxPopCurrent")

        return function if cu("DeviceGetCount") == 1 else call

    @contextmanager
    def measuring(self) -> Iterator[int]:
        cu("CtxSetCurrent", self._context)
        with tvm_ffi.use_raw_stream(self.ffi_device, self._measuring_stream):
            yield self._measuring_stream

    def record(self, calls: Sequence[Callable[[], object]]) -> Replay:
        stream = self._measuring_stream
        cu("StreamBeginCapture", stream, RELAXED)
        try:
            for call in calls:
                call()
        finally:
            graph = cu("StreamEndCapture", stream)
        executable = cu("GraphInstantiate", graph, 0)
        cu("GraphDestroy", graph)
        cu("GraphUpload", executable, stream)

        def replay(passes: int) -> list[float]:
            """Queues the passes back to back, so that after the first the device never waits for the host."""
            events = [cu("EventCreate", 0) for _ in range(passes + 1)]
            cu("EventRecord", events[0], stream)
            for event in events[1:]:
                cu("GraphLaunch", executable, stream)
                cu("EventRecord", event, stream)
            cu("StreamSynchronize", stream)
            times = [cu("EventElapsedTime", start, end) * 1e3 for start, end in pairwise(events)]
            for event in events:
                cu("EventDestroy", event)
            return times

        # Holding `calls` keeps the kernels and tensors that the graph points to.
        weakref.finalize(replay, lambda _: driver.cuGraphExecDestroy(executable), calls).atexit = False
        return replay

    def peaks(self) -> Peaks:
        bus_bytes_per_us = (
            2 * self._attribute("MEMORY_CLOCK_RATE") / 1e3 * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        )
        per_cycle = OPERATIONS_PER_CYCLE.get(self.device.capability, USUAL_OPERATIONS_PER_CYCLE)
        operations = per_cycle * self.device.units * self._attribute("CLOCK_RATE") / 1e3
        return Peaks(LAUNCH_US, bus_bytes_per_us * SUSTAINED_BANDWIDTH, operations, operations / FLOAT32_SLOWDOWN)

    def memory_bytes(self) -> int:
        with beside_capture(self._context):
            return cu("MemGetInfo")
