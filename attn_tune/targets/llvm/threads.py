"""Whose threads run CPU kernels: those of an OpenMP that suits the caller's tensors, or else TVM's pool.

Idle threads spin for a while, so two pools would take the cores from each other. And TVM's pool does not survive a
fork: the child hangs or crashes when it exits.
"""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tvm_ffi.libinfo

from attn_tune.targets.binary import cpu_threads, load_runtime_library

SET_MAX_CONCURRENCY = "_ZN3tvm7runtime9threading17SetMaxConcurrencyEi"  # of the calling thread; 1 bypasses the pool
PYTORCHS_COUNT = "_ZN2at15get_num_threadsEv"  # unlike OpenMP's own, it follows torch.set_num_threads in every thread
LENT = {"parallel": "GOMP_parallel", "thread": "omp_get_thread_num", "team": "omp_get_num_threads"}
WAIT_POLICY, OMP_PAUSE_SOFT = "OMP_WAIT_POLICY", 1


class Lender(ctypes.Structure):
    """Through which native/threads.ll borrows threads: as many as `count` returns, or without it `threads`."""

    _fields_ = (*((name, ctypes.c_void_p) for name in (*LENT, "count")), ("threads", ctypes.c_int32))


_lender = ctypes.c_void_p()  # one word, so that it can change while kernels run


def _lasting_address(value: ctypes.c_void_p | Lender) -> int:
    """Kernels may outlive the interpreter's modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return ctypes.addressof(value)


@cache
def prepare_threads() -> None:
    """Before a kernel is loaded."""
    bypass_pool = load_runtime_library()[SET_MAX_CONCURRENCY]
    os.register_at_fork(after_in_child=lambda: bypass_pool(1))  # it would wait for ever for threads that it lacks
    register = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi()).TVMFFIEnvModRegisterContextSymbol
    register(b"attn_tune_lender", ctypes.c_void_p(_lasting_address(_lender)))


def borrow_pytorchs_threads(library_path: str) -> None:
    _lender.value = _lender_of(library_path, count=PYTORCHS_COUNT) or _lender.value


def borrow_sleeping_threads() -> None:
    """Unless PyTorch's are in use. They are of the OpenMP in XGBoost's wheel, which every install has.

    Beside the spinning threads of NumPy's BLAS, one that spins waits milliseconds for a core; a woken one does not.
    """
    if _lender or not (package := find_spec("xgboost")):
        return
    os.putenv(WAIT_POLICY, os.environ.get(WAIT_POLICY, "passive"))  # it is read as the library loads
    lender = _lender_of(str(Path(str(package.origin)).parent / "lib" / "libxgboost.so"))
    if WAIT_POLICY not in os.environ:
        os.unsetenv(WAIT_POLICY)
    _lender.value = _lender.value or lender


def _lender_of(library_path: str, **more: str) -> int | None:
    """Of the OpenMP that a library is linked with, if there is one.

    Its threads end before a fork. Parent and child each start their own when they next need them.
    """
    try:
        library = ctypes.CDLL(library_path)
        functions = {name: ctypes.cast(library[symbol], ctypes.c_void_p) for name, symbol in (LENT | more).items()}
        pause = library.omp_pause_resource_all
    except (OSError, AttributeError):
        return None
    prepare_threads()
    os.register_at_fork(before=lambda: pause(OMP_PAUSE_SOFT))
    return _lasting_address(Lender(threads=cpu_threads(), **functions))
