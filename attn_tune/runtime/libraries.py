"""Tensor libraries: how each one lends its tensors, makes new ones, and names its current stream."""

import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import tvm_ffi

from attn_tune.errors import InputError
from attn_tune.targets.dlpack import is_read_only
from attn_tune.targets.llvm.threads import borrow_pytorchs_threads, borrow_sleeping_threads
from attn_tune.targets.target import Target

Tensor = Any  # of any library that speaks DLPack
VERSION = (1, 0)  # of DLPack. Older ones cannot lend a read-only tensor
NO_SYNCHRONIZATION = -1  # DLPack's stream argument for a consumer that orders its own work


class Library:
    """TVM's own tensors. The other libraries override what differs."""

    native = True  # kernels take its tensors as they are, and find its current stream by themselves
    waits = False  # it has no current stream to join, so a call returns when the device is done

    def place(self, tensor: Tensor) -> Hashable:
        """Tells devices apart, quickly."""
        return tensor.__dlpack_device__()

    def lend(self, tensor: Tensor) -> tvm_ffi.Tensor:
        return tensor

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str, target: Target) -> Tensor:
        return target.empty(shape, dtype)

    def hand_over(self, result: Tensor, like: Tensor) -> Tensor:
        """Turns what `empty` made into what the caller gets, once the kernel is launched."""
        return result

    def contiguous(self, name: str, tensor: Tensor) -> Tensor:
        raise InputError(f"{name} has strides {tuple(self.lend(tensor).strides)}; its last axis must be contiguous")

    def is_writable(self, tensor: Tensor) -> bool:
        return True

    def stream_finder(self, device: tvm_ffi.Device) -> Callable[[], int]:
        """A function that gives the handle of the current stream."""
        return partial(tvm_ffi.get_raw_stream, device)

    def on_stream(self, device: tvm_ffi.Device, stream: int) -> AbstractContextManager[object]:
        return tvm_ffi.use_raw_stream(device, stream)


class NumPy(Library):
    native = False

    def __init__(self) -> None:
        borrow_sleeping_threads()

    def lend(self, tensor: np.ndarray) -> tvm_ffi.Tensor:
        if tensor.dtype.isbuiltin == 2:  # of ml_dtypes, which NumPy does not export; kernels accept the bits
            tensor = tensor.view(f"u{tensor.itemsize}")
        return tvm_ffi.from_dlpack(tensor.__dlpack__(max_version=VERSION))

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str, target: Target) -> Tensor:
        return np.empty(shape, dtype)

    def contiguous(self, name: str, tensor: Tensor) -> Tensor:
        return np.ascontiguousarray(tensor)

    def is_writable(self, tensor: Tensor) -> bool:
        return tensor.flags.writeable


class PyTorch(Library):
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        borrow_pytorchs_threads(self._torch._C.__file__)

    def place(self, tensor: Tensor) -> Hashable:
        return tensor.device

    def lend(self, tensor: Tensor) -> tvm_ffi.Tensor:
        return tvm_ffi.from_dlpack(tensor)

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str, target: Target) -> Tensor:
        return like.new_empty(shape, dtype=getattr(self._torch, dtype))

    def contiguous(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def stream_finder(self, device: tvm_ffi.Device) -> Callable[[], int]:
        return partial(self._torch._C._cuda_getCurrentRawStream, device.index)  # the public way builds an object

    def on_stream(self, device: tvm_ffi.Device, stream: int) -> AbstractContextManager[object]:
        cuda, index = self._torch.cuda, device.index
        return cuda.stream(cuda.ExternalStream(stream, index) if stream else cuda.default_stream(index))


class CuPy(Library):
    native = False

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def lend(self, tensor: Tensor) -> tvm_ffi.Tensor:
        return tvm_ffi.from_dlpack(tensor.__dlpack__(stream=NO_SYNCHRONIZATION))

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str, target: Target) -> Tensor:
        with like.device:
            return self._cupy.empty(shape, dtype)

    def contiguous(self, name: str, tensor: Tensor) -> Tensor:
        return self._cupy.ascontiguousarray(tensor)

    def stream_finder(self, device: tvm_ffi.Device) -> Callable[[], int]:
        return lambda: self._cupy.cuda.get_current_stream(device.index).ptr

    def on_stream(self, device: tvm_ffi.Device, stream: int) -> AbstractContextManager[object]:
        return self._cupy.cuda.ExternalStream(stream, device.index)


class ArrayApi(Library):
    """Any other library, such as JAX."""

    native, waits = False, True

    def lend(self, tensor: Tensor) -> tvm_ffi.Tensor:
        return tvm_ffi.from_dlpack(self._capsule(tensor))

    def is_writable(self, tensor: Tensor) -> bool:
        return not is_read_only(self._capsule(tensor))

    @staticmethod
    def _capsule(tensor: Tensor) -> object:
        """Never of a copy, to which writes would be lost."""
        try:
            return tensor.__dlpack__(max_version=VERSION, copy=False)
        except TypeError:  # DLPack's way to find a producer from before version 1.0
            return tensor.__dlpack__()

    def hand_over(self, result: Tensor, like: Tensor) -> Tensor:
        return like.__array_namespace__().from_dlpack(result) if hasattr(like, "__array_namespace__") else result


_BY_CLASS = {
    ("tvm_ffi", "Tensor"): Library,
    ("numpy", "ndarray"): NumPy,
    ("torch", "Tensor"): PyTorch,
    ("cupy", "ndarray"): CuPy,
}


@cache
def _the(library: type[Library]) -> Library:
    """One for all subclasses of its tensors, such as PyTorch's Parameter, so that they mix as native."""
    return library()


def _find_library(kind: type) -> Library:
    for (module, name), library in _BY_CLASS.items():
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return _the(library)
    return ArrayApi()


library_of: Callable[[type], Library] = cache(_find_library)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def stream_handle(stream: Any) -> int:
    """Of a number, or of the stream objects of PyTorch, CuPy and cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int) or handle < 0:
        raise InputError(f"stream is {stream!r}; it must be a CUDA stream or its handle")
    return handle
