"""Memory that host code gets from TVM's runtime, and what it keeps from one call to the next."""

from tvm import tirx
from tvm.tirx.script import builder as T

from attn_tune.kernels.emit import Expr, cast, emit, let, reinterpret, require
from attn_tune.kernels.memory import Memory, pointer_type


def allocate(device_type: int, device_id: Expr, size: Expr) -> Expr:
    """The address of so many bytes from the device's pool."""
    pointer = T.TVMBackendAllocWorkspace(device_type, device_id, cast(size, "uint64"), 0, 32)
    address = let("address", reinterpret("uint64", pointer))
    require(address != 0, f"there is no room for {f'{size} bytes of' if isinstance(size, int) else 'the'} scratch")
    return address


def release(device_type: int, device_id: Expr, address: Expr) -> None:
    emit(T.TVMBackendFreeWorkspace(device_type, device_id, reinterpret("handle", address)))


def static_word(dtype: str) -> Memory:
    """It starts at zero and outlives the call. `dtype` may be as wide as a pointer."""
    return Memory(
        let("kept", reinterpret(pointer_type(dtype), tirx.call_intrin("handle", "tirx.tvm_static_handle"))), dtype
    )
