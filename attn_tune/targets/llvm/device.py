"""The host's processor and memory."""

import ctypes
import platform
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from numpy._core._multiarray_umath import __cpu_features__

from attn_tune.space.device import Device, Peaks
from attn_tune.targets.binary import cpu_threads
from attn_tune.targets.llvm.threads import prepare_threads
from attn_tune.targets.target import Replay, Scratch, Target, bytes_of

# LLVM's processor levels, best first: what NumPy must have found on the processor, and the float32 lanes.
X86_LEVELS = {
    "x86-64-v4": (("AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL"), 16),
    "x86-64-v3": (("AVX2", "FMA3", "F16C"), 8),
    "x86-64": (("SSE2",), 4),
}


def open_device(index: int) -> Target:
    return CpuTarget()


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return f"{platform.machine()} {fields.get('CPU part', platform.processor())}".strip()
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


def _best_microseconds(call: Callable[[], object]) -> float:
    return min(CpuTarget.record([call])(4))


class CpuTarget(Target):
    is_host = True

    def __init__(self) -> None:
        prepare_threads()
        levels = ((arch, lanes) for arch, (needs, lanes) in X86_LEVELS.items() if all(map(__cpu_features__.get, needs)))
        arch, lanes = next(levels, (platform.machine(), 4))
        self.device = Device("llvm", _processor_name(), arch, cpu_threads(), lanes)
        self.ffi_device = tvm_ffi.device("cpu")
        self._of_thread = threading.local()

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def fill(self, tensor: tvm_ffi.Tensor, byte: int) -> None:
        ctypes.memset(tensor.data_ptr(), byte, bytes_of(tensor))

    def scratch(self, stream: int, floats: int, words: int) -> Scratch:
        held: Any = getattr(self._of_thread, "held", (0, 0, None))
        if floats > held[0] or words > held[1]:
            floats, words = max(floats, held[0]), max(words, held[1])
            held = self._of_thread.held = (floats, words, self.new_scratch(floats, words))
        return held[2]

    @staticmethod
    def record(calls: Sequence[Callable[[], object]]) -> Replay:
        def once() -> float:
            start = time.perf_counter()
            for call in calls:
                call()
            return (time.perf_counter() - start) * 1e6

        return lambda passes: [once() for _ in range(passes)]

    def peaks(self) -> Peaks:
        """Measured through NumPy's BLAS: a product that streams 256 MiB, and a square one."""
        tall, square = np.ones((2**16, 2**10), np.float32), np.ones((1536, 1536), np.float32)
        operations = 2 * len(square) ** 3 / _best_microseconds(lambda: square @ square)
        return Peaks(0.0, tall.nbytes / _best_microseconds(lambda: tall @ tall[0]), operations, operations)

    def memory_bytes(self) -> int:
        import psutil

        return psutil.virtual_memory().available
