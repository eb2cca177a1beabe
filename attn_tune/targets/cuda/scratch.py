"""Scratch for each stream and each graph capture."""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from attn_tune.kernels.family import power_of_two
from attn_tune.targets.cuda.driver import cu, driver
from attn_tune.targets.target import Scratch

PER_THREAD_STREAM = 2  # this handle means another stream in each thread
NO_DESTRUCTOR_SYNC = 1
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


@dataclass
class _Block:
    floats: int
    words: int
    scratch: Scratch


class _GraphEnd:
    """Learns when a graph, its copies and their launches are all gone.

    The driver reports that from a thread of its own, where Python may not run, so the callback is libc's sem_post.
    """

    def __init__(self, graph: Any) -> None:
        self._semaphore = ctypes.c_void_p(_libc.malloc(64))  # not Python's: it may be posted during shutdown
        _libc.sem_init(self._semaphore, 0, 0)
        post = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
        token = cu("UserObjectCreate", self._semaphore.value, post, 1, NO_DESTRUCTOR_SYNC)
        cu("GraphRetainUserObject", graph, token, 1, int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))

    def reached(self) -> bool:
        """True once."""
        if _libc.sem_trywait(self._semaphore):
            return False
        _libc.free(self._semaphore)
        return True


@dataclass
class _Owner:
    blocks: list[_Block] = field(default_factory=list)  # the last is the largest; queued work may use the others
    end: _GraphEnd | None = None


class ScratchPool:
    """Never frees, since that would wait for the device. What a destroyed graph held goes to the next owner."""

    def __init__(self, allocate: Callable[[int, int], Scratch]) -> None:
        self._allocate, self._lock = allocate, threading.Lock()
        self._owners: dict[object, _Owner] = {}
        self._spare: list[_Block] = []

    def get(self, stream: int, floats: int, words: int) -> Scratch:
        key: object = stream
        graph = None
        if stream:  # the default stream cannot be captured
            _, capturing, capture, captured, *_ = driver.cuStreamGetCaptureInfo(stream)
            if capturing:
                key, graph = (stream, int(capture)), captured
            elif stream == PER_THREAD_STREAM:
                key = (threading.get_ident(),)
        if owner := self._owners.get(key):
            block = owner.blocks[-1]
            if block.floats >= floats and block.words >= words:
                return block.scratch
            floats, words = max(floats, block.floats), max(words, block.words)
        with self._lock:
            block = self._take(floats, words)
            if key in self._owners:
                self._owners[key].blocks.append(block)
            else:
                self._owners[key] = _Owner([block], None if graph is None else _GraphEnd(graph))
        return block.scratch

    def _take(self, floats: int, words: int) -> _Block:
        for key in [key for key, owner in self._owners.items() if owner.end and owner.end.reached()]:
            self._spare += self._owners.pop(key).blocks
        for index, block in enumerate(self._spare):
            if block.floats >= floats and block.words >= words:
                return self._spare.pop(index)
        floats, words = power_of_two(floats), power_of_two(words)
        return _Block(floats, words, self._allocate(floats, words))
