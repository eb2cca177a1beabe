"""Stands in for the driver's encoder of tensor maps, with its documented limits."""

import ctypes

import tvm_ffi

DRIVER_ENCODER, ENCODER = "runtime.cuTensorMapEncodeTiled", "emulate.cuTensorMapEncodeTiled"
MOST_AXES, SWIZZLE_128_BYTES = 5, 3


class TensorMap(ctypes.Structure):
    """CUtensorMap of cuda_shim.h."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("rank", ctypes.c_uint32),
        ("element_bytes", ctypes.c_uint32),
        ("extents", ctypes.c_int64 * MOST_AXES),
        ("strides", ctypes.c_int64 * (MOST_AXES - 1)),
        ("box", ctypes.c_uint32 * MOST_AXES),
    )


def with_emulated_encoder(host_object: bytes) -> bytes:
    """Renames the function that this host code looks up, so that code for a real GPU still finds the driver's."""
    return host_object.replace(DRIVER_ENCODER.encode(), ENCODER.encode())


@tvm_ffi.register_global_func(ENCODER)
def encode(target: ctypes.c_void_p, dtype: str, rank: int, data: ctypes.c_void_p | None, *numbers: int) -> None:
    """Axes are listed innermost first, and strides are in bytes."""
    extents, strides, box = numbers[:rank], numbers[rank : 2 * rank - 1], numbers[2 * rank - 1 : 3 * rank - 1]
    *steps, interleave, swizzle, _promotion, fill = numbers[3 * rank - 1 :]
    address, size = data.value if data else 0, tvm_ffi.dtype(dtype).itemsize
    limits = {
        "1 to 5 axes": 1 <= rank <= MOST_AXES,
        "an address that is a multiple of 16, and not null": address and address % 16 == 0,
        "extents from 1 to 2^32": all(1 <= extent <= 2**32 for extent in extents),
        "strides that are multiples of 16 below 2^40": all(0 <= x < 2**40 and x % 16 == 0 for x in strides),
        "a box of 1 to 256 along each axis": all(1 <= extent <= 256 for extent in box),
        "swizzled rows of 128 bytes": swizzle == SWIZZLE_128_BYTES and box[0] * size == 128,
        "dense boxes that are filled with zeros": steps == [1] * rank and not interleave and not fill,
    }
    for limit, kept in limits.items():
        if not kept:
            raise ValueError(f"a tensor map needs {limit}: {address=:#x}, {extents=}, {strides=}, {box=}")
    ctypes.cast(target, ctypes.POINTER(TensorMap))[0] = TensorMap(address, rank, size, extents, strides, box)
