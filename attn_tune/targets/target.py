"""The contract of a target: one device's memory, its kernels and its clock."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import tvm_ffi

from attn_tune.space.device import Device, Peaks
from attn_tune.targets.binary import Binary, load_object

Replay = Callable[[int], list[float]]  # runs some calls so many times over, and gives each pass's microseconds


class Scratch(NamedTuple):
    partials: tvm_ffi.Tensor  # all bits set once; GPU kernels leave them so
    counters: tvm_ffi.Tensor  # zeroed once; kernels leave them zero


class Target(ABC):
    device: Device
    ffi_device: tvm_ffi.Device
    is_host: bool  # kernels run on the cores that also compile, in the caller's thread

    def load(self, binary: Binary) -> tvm_ffi.Function:
        return load_object(binary)[binary.symbol]

    def empty(self, shape: Sequence[int], dtype: str) -> tvm_ffi.Tensor:
        allocate = tvm_ffi.get_global_func("runtime.TVMTensorAllocWithScope")
        return allocate(tvm_ffi.Shape(tuple(shape)), tvm_ffi.dtype(dtype), self.ffi_device, None)

    def upload(self, array: np.ndarray) -> tvm_ffi.Tensor:
        tensor = self.empty(array.shape, array.dtype.name)
        array = np.ascontiguousarray(array)
        self.copy(tensor.data_ptr(), array.ctypes.data, array.nbytes)
        return tensor

    def download(self, tensor: tvm_ffi.Tensor) -> np.ndarray:
        """Once all work on the device has ended."""
        self.synchronize()
        reaches = [(extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + 1 if tensor.numel() else 0, str(tensor.dtype))
        self.copy(span.ctypes.data, tensor.data_ptr() - before * span.itemsize, span.nbytes)
        strides = [stride * span.itemsize for stride in tensor.strides]
        return np.ndarray(tuple(tensor.shape), span.dtype, span, before * span.itemsize if span.size else 0, strides)

    def clone(self, tensor: tvm_ffi.Tensor) -> tvm_ffi.Tensor:
        twin = self.empty(tensor.shape, str(tensor.dtype))
        self.copy(twin.data_ptr(), tensor.data_ptr(), bytes_of(tensor))
        return twin

    def new_scratch(self, floats: int, words: int) -> Scratch:
        scratch = Scratch(self.empty((floats,), "float32"), self.empty((words,), "int32"))
        self.fill(scratch.partials, 0xFF)
        self.fill(scratch.counters, 0)
        return scratch

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None:
        """Between any two addresses, of the host or the device. Returns when it is done."""

    @abstractmethod
    def fill(self, tensor: tvm_ffi.Tensor, byte: int) -> None:
        """Returns when it is done. 0xFF is NaN in every float type."""

    @abstractmethod
    def scratch(self, stream: int, floats: int, words: int) -> Scratch:
        """At least so large, and shared with no call that could run at the same time."""

    @abstractmethod
    def record(self, calls: Sequence[Callable[[], object]]) -> Replay:
        """Prepares the calls for timing. They must be made inside `measuring`."""

    @abstractmethod
    def peaks(self) -> Peaks: ...

    @abstractmethod
    def memory_bytes(self) -> int: ...

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all work on the device."""

    def measuring(self) -> AbstractContextManager[int]:
        """Makes a stream of this target's own current for tvm_ffi tensors, and gives its handle."""
        return nullcontext(0)

    def keeping_current_device(self, function: Callable[..., object]) -> Callable[..., object]:
        """A kernel selects its tensors' device; this undoes that for the caller, where it could matter."""
        return function


def bytes_of(tensor: tvm_ffi.Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize
