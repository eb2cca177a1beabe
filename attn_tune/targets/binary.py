"""A compiled program, and how it is loaded with TVM's runtime alone."""

import ctypes
import importlib.util
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tvm_ffi


@dataclass(frozen=True)
class Binary:
    symbol: str
    host_object: bytes  # an object file: the checks of the arguments, then the kernel or its launch
    device_module: bytes  # the GPU's code, in a form that is the target's own; empty for a CPU
    source: str  # of the kernels, in the target's language


def cpu_threads() -> int:
    """The size of TVM's thread pool. Its own default ignores the process's affinity and halves the count."""
    for variable in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        if os.environ.get(variable, "").isdecimal():
            return max(int(os.environ[variable]), 1)
    import psutil

    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


@cache
def load_runtime_library(name: str = "tvm_runtime") -> ctypes.CDLL:
    """Finds the library without importing the package, which takes seconds."""
    os.environ.setdefault("TVM_NUM_THREADS", str(cpu_threads()))
    os.environ.setdefault("TVM_BIND_THREADS", "0")  # binding would also pin the caller's own thread
    spec = importlib.util.find_spec("tvm")
    assert spec is not None and spec.origin is not None
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return ctypes.CDLL(str(Path(spec.origin).parent / "lib" / f"lib{name}.{suffix}"), ctypes.RTLD_GLOBAL)


def load_object(binary: Binary) -> tvm_ffi.Module:
    import tvm_ffi_orcjit

    load_runtime_library()
    return tvm_ffi_orcjit.default_session().load_module(binary.host_object)
