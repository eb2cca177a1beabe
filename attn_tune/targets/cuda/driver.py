"""Calls into NVIDIA's driver."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attn_tune.errors import AttnTuneError, TargetUnavailableError
from attn_tune.targets.cuda import INSTALL

try:
    ctypes.CDLL("libcuda.so.1")
except OSError:
    raise TargetUnavailableError(
        "the cuda target needs an NVIDIA GPU and its driver: libcuda.so.1 was not found"
    ) from None
try:
    from cuda.bindings import driver
    from cuda.pathfinder import load_nvidia_dynamic_lib

    load_nvidia_dynamic_lib("cudart")  # TVM's CUDA runtime links to it by name
except (ImportError, RuntimeError) as missing:
    raise TargetUnavailableError(f"the cuda target lacks a package ({missing}); {INSTALL}") from None

RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class DeviceError(AttnTuneError):
    """The driver refused a call, or a kernel faulted."""


def cu(name: str, *arguments: Any) -> Any:
    """Calls cu<name>, and returns its first result."""
    status, *results = getattr(driver, f"cu{name}")(*arguments)
    if status:
        raise DeviceError(f"cu{name} failed with {status.name}")
    return results[0] if results else None


@contextmanager
def beside_capture(context: Any) -> Iterator[None]:
    """Lets this thread allocate and copy on a device, even while it captures a graph."""
    cu("CtxPushCurrent", context)
    mode = cu("ThreadExchangeStreamCaptureMode", RELAXED)
    try:
        yield
    finally:
        cu("ThreadExchangeStreamCaptureMode", mode)
        cu("CtxPopCurrent")
