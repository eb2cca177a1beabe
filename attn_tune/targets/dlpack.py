"""Tensors over memory that tvm-ffi did not allocate."""

import ctypes
from collections.abc import Sequence

import numpy as np
import tvm_ffi

from attn_tune.problem.dtypes import item_bytes

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
    )

    @classmethod
    def inside(cls, capsule: object) -> "DLTensor":
        """It may be changed until the capsule is consumed."""
        return cls.from_address(_capsule_pointer(capsule, b"dltensor"))


def is_read_only(capsule: object) -> bool:
    """Only a capsule of DLPack 1.0 or later has flags. They follow its version, its owner and its deleter."""
    try:
        return bool(ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor_versioned") + 24).value & 1)
    except ValueError:
        return False


def described(address: int, shape: Sequence[int], dtype: str, device: tvm_ffi.Device) -> tuple[tvm_ffi.Tensor, object]:
    """A compact tensor at `address`, and an object that lives as long as it or any view of it does."""
    size, owner = item_bytes(dtype), np.empty(1, f"u{item_bytes(dtype)}")
    strides = [size * int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    capsule = np.lib.stride_tricks.as_strided(owner, shape, strides).__dlpack__()
    tensor = DLTensor.inside(capsule)
    tensor.data, tensor.type_code = address, tvm_ffi.dtype(dtype).type_code
    tensor.device_type, tensor.device_index = device.dlpack_device_type(), device.index
    return tvm_ffi.from_dlpack(capsule), owner
