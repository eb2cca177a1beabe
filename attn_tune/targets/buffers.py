"""A target whose memory is buffers, and whose kernels are launched from Python.

Its tensors are DLPack descriptions with the made-up addresses of kernels/addresses.py. A binary's host code checks them
as on any target, and calls back here for each launch.
"""

import ctypes
import itertools
import math
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from attn_tune.errors import InputError
from attn_tune.kernels.addresses import (
    GATHER_FUNCTION,
    GATHERED,
    OFFSET_BITS,
    SCRATCH_FUNCTION,
    TABLE_FUNCTION,
    WORD_BYTES,
)
from attn_tune.kernels.arithmetic_probe import OPERATIONS_EACH, ArithmeticProbe
from attn_tune.kernels.family import ceil_to
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.spec import ALIGNMENT_BYTES
from attn_tune.space.device import Device, Peaks
from attn_tune.targets import BACKENDS
from attn_tune.targets.binary import Binary, load_object, load_runtime_library
from attn_tune.targets.compiling import compile_program
from attn_tune.targets.device_code import DeviceCode
from attn_tune.targets.dlpack import described
from attn_tune.targets.target import Replay, Scratch, Target, bytes_of

Buffer = Any  # the driver's
BANDWIDTH_BYTES = 2**27


class Allocation(NamedTuple):
    buffer: Buffer
    size: int


class Copy(NamedTuple):
    """All of `source`."""

    source: Allocation
    destination: Buffer
    offset: int


class Dispatch(NamedTuple):
    kernel: Any  # from `prepare`
    buffers: list[Buffer]
    numbers: Sequence[int | float]
    blocks: int
    threads: int


Command = Copy | Dispatch
_calling: ContextVar["_Call"] = ContextVar("calling")


class BufferTarget(Target):
    """All work goes through one queue, in order."""

    def __init__(self, device: Device, index: int, most_bytes: int) -> None:
        load_runtime_library()
        self.device, self._most_bytes = device, most_bytes
        self.ffi_device = tvm_ffi.device(BACKENDS[device.target].dlpack_devices[0], index)
        self._allocations: dict[int, Allocation] = {}
        self._numbers, self._free_numbers = itertools.count(GATHERED + 1), list[int]()
        self._spare: dict[object, Allocation] = {}
        self._scratch: Scratch | None = None
        self._lock = threading.RLock()
        self._recording: list[Command] | None = None

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        """Bytes that make whole words."""

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, size: int) -> memoryview:
        """Whole words, once the queue has run."""

    @abstractmethod
    def prepare(self, code: DeviceCode) -> list[Any]:
        """Something to dispatch for each kernel."""

    @abstractmethod
    def submit(self, command: Command) -> None: ...

    def timer(self, commands: Sequence[Command]) -> Callable[[], float]:
        """A function that runs the commands and gives their microseconds, here by the host's clock."""

        def once() -> float:
            self.synchronize()
            start = time.perf_counter()
            for command in commands:
                self.submit(command)
            self.synchronize()
            return (time.perf_counter() - start) * 1e6

        return once

    def _allocation(self, size: int) -> Allocation:
        size = ceil_to(max(size, 1), ALIGNMENT_BYTES)
        if size > self._most_bytes:
            raise InputError(f"a tensor has {size:,} bytes; {self.device.name} binds at most {self._most_bytes:,}")
        return Allocation(self.allocate(size), size)

    def spare(self, purpose: object, size: int = 0) -> Buffer:
        """A buffer of at least this size, which the next use for the same purpose overwrites."""
        if purpose not in self._spare or self._spare[purpose].size < size:
            self._spare[purpose] = self._allocation(size)
        return self._spare[purpose].buffer

    def find(self, address: int) -> tuple[Allocation, int]:
        """With the offset in it."""
        number, offset = divmod(address, 2**OFFSET_BITS)
        if number not in self._allocations:
            raise InputError(
                f"the {self.device.target} target does not take another library's device tensors; "
                f"pass host arrays with target={self.device.target!r}"
            )
        return self._allocations[number], offset

    def empty(self, shape: Sequence[int], dtype: str) -> tvm_ffi.Tensor:
        allocation = self._allocation(math.prod(shape) * item_bytes(dtype))
        with self._lock:
            number = self._free_numbers.pop() if self._free_numbers else next(self._numbers)
        self._allocations[number] = allocation
        tensor, owner = described(number << OFFSET_BITS, shape, dtype, self.ffi_device)
        weakref.finalize(owner, self._free, number).atexit = False
        return tensor

    def _free(self, number: int) -> None:
        del self._allocations[number]
        self._free_numbers.append(number)

    def copy(self, destination: int, source: int, size: int) -> None:
        """Within the device, only whole tensors."""
        if not size:
            return
        to_device, from_device = (address >> OFFSET_BITS >= GATHERED for address in (destination, source))
        (buffer, _), offset = self.find(destination if to_device else source)
        skipped = offset % WORD_BYTES
        start, span = offset - skipped, ceil_to(skipped + size, WORD_BYTES)
        with self._lock:
            if to_device and from_device:
                self.submit(Copy(self.find(source)[0], buffer, offset))
            elif to_device and span == size:
                self.write(buffer, start, _host_bytes(source, size))
            elif to_device:
                words = np.array(self.read(buffer, start, span), np.uint8)
                words[skipped : skipped + size] = _host_bytes(source, size)
                self.write(buffer, start, words)
            else:
                _host_bytes(destination, size)[:] = np.frombuffer(
                    self.read(buffer, start, span), np.uint8, size, skipped
                )

    def fill(self, tensor: tvm_ffi.Tensor, byte: int) -> None:
        data = np.full(bytes_of(tensor), byte, np.uint8)
        self.copy(tensor.data_ptr(), data.ctypes.data, data.nbytes)

    def scratch(self, stream: int, floats: int, words: int) -> Scratch:
        """One for all threads, since a call is queued whole."""
        with self._lock:
            held = [tensor.numel() for tensor in self._scratch or ()] or [0, 0]
            if self._scratch is None or floats > held[0] or words > held[1]:
                self._scratch = self.new_scratch(max(floats, held[0]), max(words, held[1]))
            return self._scratch

    def load(self, binary: Binary) -> tvm_ffi.Function:
        code, host = DeviceCode.from_bytes(binary.device_module), load_object(binary)[binary.symbol]
        kernels = dict(zip((kernel.name for kernel in code.kernels), self.prepare(code), strict=True))
        for name in kernels:  # host code that has no module of kernels looks for global functions
            tvm_ffi.register_global_func(name, lambda *x, name=name: _calling.get().launch(name, *x), override=True)

        def call(*arguments: object) -> None:
            with self._lock:
                token = _calling.set(_Call(self, kernels))
                try:
                    host(*arguments)
                finally:
                    _calling.reset(token)

        return tvm_ffi.convert(call)

    def run(self, command: Command) -> None:
        self.submit(command) if self._recording is None else self._recording.append(command)

    def record(self, calls: Sequence[Callable[[], object]]) -> Replay:
        with self._lock:
            commands = self._recording = []
            try:
                for call in calls:
                    call()
            finally:
                self._recording = None
        once = self.timer(commands) if commands else lambda: 0.0
        return lambda passes: [once() for _ in range(passes)]

    def peaks(self) -> Peaks:
        """Measured, since these drivers do not tell: a copy, and float32 arithmetic, which 16-bit kernels use too."""
        size = min(BANDWIDTH_BYTES, self._most_bytes)
        source, destination = self._allocation(size), self._allocation(size)
        copies = [Copy(source, destination.buffer, 0)] * (1 if self.is_host else 16)
        copying = BufferTarget.timer(self, copies)
        probe = self.load(compile_program(ArithmeticProbe(), self.device))
        values = self.upload(np.zeros(2**12 if self.is_host else 2**20, np.float32))
        operations = values.numel() * OPERATIONS_EACH / min(self.record([lambda: probe(values)])(3))
        return Peaks(0.0, 2 * size * len(copies) / min(copying() for _ in range(3)), operations, operations)

    def memory_bytes(self) -> int:
        """The host's, where a driver does not tell."""
        import psutil

        return psutil.virtual_memory().available


def _host_bytes(address: int, size: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class _Call:
    """What one run of host code calls."""

    def __init__(self, target: BufferTarget, kernels: dict[str, Any]) -> None:
        self._target, self._kernels = target, kernels
        self._gathered: list[tuple[Allocation, int]] = []
        self._gathered_bytes = 0

    def gather(self, pointer: ctypes.c_void_p | None) -> int:
        if not (pointer and pointer.value):
            return -1
        (allocation, offset), start = self._target.find(pointer.value), self._gathered_bytes
        self._gathered.append((allocation, start))
        self._gathered_bytes += allocation.size
        return start + offset

    def scratch(self, floats: int) -> int:
        return self._target.scratch(0, floats, 0).partials.data_ptr() >> OFFSET_BITS

    def table(self, *words: int) -> int:
        return _resident(self._target, words).data_ptr() >> OFFSET_BITS

    def launch(self, name: str, *arguments: Any) -> None:
        *given, blocks, threads = arguments
        numbers = [x for x in given if isinstance(x, int | float)]
        buffers = [self._buffer(x, place) for place, x in enumerate(given[: len(given) - len(numbers)])]
        self._target.run(Dispatch(self._kernels[name], buffers, numbers, blocks, threads))

    def _buffer(self, pointer: ctypes.c_void_p | None, place: int) -> Buffer:
        target = self._target
        if not (pointer and pointer.value):
            return target.spare(place)  # one for each binding, since a written buffer may not be bound twice
        if pointer.value >> OFFSET_BITS != GATHERED:
            return target.find(pointer.value)[0].buffer
        buffer = target.spare("gathered", self._gathered_bytes)
        for allocation, start in self._gathered:
            target.run(Copy(allocation, buffer, start))
        self._gathered, self._gathered_bytes = [], 0
        return buffer


@cache
def _resident(target: BufferTarget, words: tuple[int, ...]) -> tvm_ffi.Tensor:
    return target.upload(np.array(words, np.int32))


tvm_ffi.register_global_func(GATHER_FUNCTION, lambda pointer: _calling.get().gather(pointer))
tvm_ffi.register_global_func(SCRATCH_FUNCTION, lambda floats: _calling.get().scratch(floats))
tvm_ffi.register_global_func(TABLE_FUNCTION, lambda *words: _calling.get().table(*words))
