"""Whose threads run CPU kernels: TVM's pool, or PyTorch's once a call has had its tensors.

Idle threads of both spin for a while, so with two pools each would take the cores from the other.
"""

import ctypes
import os
import threading
from functools import cache

import tvm_ffi.libinfo

from attn_tune.targets.binary import load_runtime_library

SET_MAX_CONCURRENCY = "_ZN3tvm7runtime9threading17SetMaxConcurrencyEi"  # of the calling thread; 1 bypasses the pool
# Unlike OpenMP's own count, PyTorch's follows torch.set_num_threads in every thread.
LENT = {
    "count": "_ZN2at15get_num_threadsEv",
    "parallel": "GOMP_parallel",
    "thread": "omp_get_thread_num",
    "team": "omp_get_num_threads",
}


class Lender(ctypes.Structure):
    """The functions through which native/threads.ll borrows threads. It does so while `count` is set."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in LENT)


_lender, _forked = Lender(), threading.Event()


@cache
def prepare_threads() -> None:
    """Before a kernel is loaded."""
    load_runtime_library()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_lender))  # kernels may outlive the interpreter's modules
    register = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi()).TVMFFIEnvModRegisterContextSymbol
    register(b"attn_tune_lender", ctypes.byref(_lender))
    os.register_at_fork(after_in_child=_work_alone)


def _work_alone() -> None:
    """A forked child has both pools without their threads, and would wait for them for ever."""
    _forked.set()
    _lender.count = None
    load_runtime_library()[SET_MAX_CONCURRENCY](1)


def sleep_when_idle() -> None:
    """For TVM's pool, if it has not started.

    Beside the spinning threads of NumPy's BLAS, one that spins waits milliseconds for a core; a woken one does not.
    """
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")


def borrow_threads(library_path: str) -> None:
    """From the OpenMP that this library of PyTorch's is linked with, if there is one."""
    prepare_threads()
    library = ctypes.CDLL(library_path)
    if not _forked.is_set() and all(hasattr(library, symbol) for symbol in LENT.values()):
        for name, symbol in reversed(LENT.items()):
            setattr(_lender, name, ctypes.cast(library[symbol], ctypes.c_void_p))
