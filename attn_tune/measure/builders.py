"""Compiles programs in a pool of warm processes."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import psutil

from attn_tune.errors import CompileError
from attn_tune.kernels.programs import Program
from attn_tune.measure.worker import Worker, WorkerLostError
from attn_tune.space.device import Device
from attn_tune.store.cache import KernelCache
from attn_tune.targets.binary import Binary
from attn_tune.targets.compiling import compile_program, symbol_of

BUILD_SECONDS = 120
BYTES_PER_BUILDER = 2**30
MOST_BUILDERS = 32
NICENESS = 10  # beside a process that times kernels, which must not wait for a core


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Builders:
    """Builds each program once. It reads the kernel cache, and leaves it to the caller what goes into it."""

    def __init__(self, device: Device, spare_cores: int = 0) -> None:
        affordable = psutil.virtual_memory().available // BYTES_PER_BUILDER
        self.count = max(min(usable_cores() - spare_cores, affordable, MOST_BUILDERS), min(usable_cores(), 2))
        self._device, self._threads, self._own = device, ThreadPoolExecutor(self.count), threading.local()
        self._workers: list[Worker] = []
        self._builds: dict[str, Future[Binary]] = {}
        self._closed = False
        self._niceness = NICENESS if spare_cores else 0

    def build(self, program: Program) -> Future[Binary]:
        if program.key not in self._builds or self._builds[program.key].cancelled():
            self._builds[program.key] = self._threads.submit(self._build, program)
        return self._builds[program.key]

    def _build(self, program: Program) -> Binary:
        if cached := KernelCache().get(symbol_of(program, self._device)):
            return cached
        try:
            return self._call(BUILD_SECONDS, compile_program, program, self._device)
        except WorkerLostError as error:
            raise CompileError(f"the compiler failed: {error}") from None

    def compute[T](self, seconds: float, function: Callable[..., T], *arguments: object) -> Future[T]:
        """Other work for the same processes."""
        return self._threads.submit(self._call, seconds, function, *arguments)

    def _call[T](self, seconds: float, function: Callable[..., T], *arguments: object) -> T:
        if not (worker := getattr(self._own, "worker", None)) or not worker.alive:
            worker = self._own.worker = Worker()
            self._workers.append(worker)
            if self._closed:  # meanwhile, without seeing this one
                worker.kill()
            worker.call(seconds, os.nice, self._niceness)
        return worker.call(seconds, function, *arguments)

    def cancel_waiting(self) -> None:
        for build in list(self._builds.values()):
            build.cancel()

    def forget(self) -> None:
        """Frees the binaries built so far."""
        self._builds.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()


def fill_cache(programs: Iterable[Program], device: Device) -> None:
    """Compiles on all cores. A program that does not compile is left to fail where it is used."""
    with Builders(device) as builders:
        for build in {builders.build(program) for program in programs}:
            if build.exception() is None:
                KernelCache().put(build.result())
