"""One OpenCL device."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attn_tune.errors import CompileError, TargetUnavailableError
from attn_tune.kernels.simt.rules import MAX_PORTABLE_THREADS
from attn_tune.space.device import Device
from attn_tune.targets.buffers import Buffer, BufferTarget, Command, Copy
from attn_tune.targets.device_code import BUFFER, WRITTEN_BUFFER, DeviceCode
from attn_tune.targets.target import Target

try:
    import pyopencl as cl
except ImportError:
    raise TargetUnavailableError(
        'the opencl target needs pyopencl; install the opencl extra: pip install ".[opencl]" in a checkout of attn-tune'
    ) from None

SHARED_BYTES = 2**16  # a CPU claims far more, which no config needs


def open_device(index: int) -> Target:
    """GPUs come first."""
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise TargetUnavailableError(
            f"the opencl target found no driver ({error}); install one, such as PoCL"
        ) from None
    devices = [device for device in devices if device.max_work_group_size >= MAX_PORTABLE_THREADS]
    if index >= len(devices):
        raise TargetUnavailableError(
            f"the opencl target found no device number {index} that runs {MAX_PORTABLE_THREADS} threads in a group"
        )
    return OpenClTarget(sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)[index], index)


class OpenClTarget(BufferTarget):
    def __init__(self, handle: Any, index: int) -> None:
        self._handle, self._context = handle, cl.Context([handle])
        self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.is_host = bool(handle.type & cl.device_type.CPU)
        name, shared_bytes = f"{handle.name.strip()} through {handle.platform.name}", handle.local_mem_size
        device = Device("opencl", name, "opencl", handle.max_compute_units, 1, min(shared_bytes, SHARED_BYTES))
        super().__init__(device, index, handle.max_mem_alloc_size)

    def allocate(self, size: int) -> Buffer:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)

    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset)

    def read(self, buffer: Buffer, offset: int, size: int) -> memoryview:
        cl.enqueue_copy(self._queue, data := np.empty(size, np.uint8), buffer, src_offset=offset)
        return data.data

    def synchronize(self) -> None:
        self._queue.finish()

    def prepare(self, code: DeviceCode) -> list[Any]:
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program = cl.Program(self._context, code.module.decode()).build()
        except cl.Error as error:
            raise CompileError(f"{self.device.name} rejected a kernel: {str(error)[:2000]}") from None
        return [
            (cl.Kernel(program, name), [np.dtype(x).type for x in parameters if x not in (BUFFER, WRITTEN_BUFFER)])
            for name, parameters, _ in code.kernels
        ]

    def _enqueue(self, command: Command) -> Any:
        if isinstance(command, Copy):
            (source, size), destination, offset = command
            return cl.enqueue_copy(self._queue, destination, source, byte_count=size, dst_offset=offset)
        (kernel, types), buffers, numbers, blocks, threads = command
        for place, value in enumerate([*buffers, *(kind(x) for kind, x in zip(types, numbers, strict=True))]):
            kernel.set_arg(place, value)
        return cl.enqueue_nd_range_kernel(self._queue, kernel, (blocks * threads,), (threads,))

    def submit(self, command: Command) -> None:
        self._enqueue(command)
        self._queue.flush()

    def timer(self, commands: Sequence[Command]) -> Callable[[], float]:
        def once() -> float:
            """Each command's own time, since the device may wait for Python between two."""
            events = list(map(self._enqueue, commands))
            self._queue.finish()
            return sum(event.profile.end - event.profile.start for event in events) / 1e3

        return once

    def memory_bytes(self) -> int:
        return self._handle.global_mem_size
