"""The devices that a search measures on. All are of one kind, and each takes the next job when it is free."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from attn_tune.errors import AttnTuneError, InputError
from attn_tune.measure.worker import Worker
from attn_tune.problem.fields import whole
from attn_tune.space.device import Device, Peaks
from attn_tune.targets import open_target
from attn_tune.targets.target import Target
from attn_tune.tuner import runner

START_SECONDS = 600


class StationLostError(AttnTuneError):
    """A device can no longer be used, through no fault of the config that it was measuring."""


@dataclass(frozen=True)
class Facts:
    """What a search must know of its devices."""

    device: Device
    peaks: Peaks
    free_bytes: int
    is_host: bool  # its kernels run on the cores that compile

    @classmethod
    def of(cls, target: Target) -> "Facts":
        return cls(target.device, target.peaks(), target.memory_bytes(), target.is_host)

    def memory_bytes(self) -> int:
        return self.free_bytes


class Station(ABC):
    """One device, behind a process that runs the functions of `runner`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.held: set[str] = set()  # the keys of the workloads whose inputs are on it

    def call(self, seconds: float, function: Callable[..., Any], *arguments: object) -> Any:
        """A fault may have spoilt the process's device context or its inputs, so the next call gets a new one."""
        try:
            return self._call(seconds, function, *arguments)
        except runner.DeviceBusyError:
            raise
        except AttnTuneError:
            self.held.clear()
            self._after_fault()
            raise

    @abstractmethod
    def _call(self, seconds: float, function: Callable[..., Any], *arguments: object) -> Any: ...

    def _after_fault(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def close(self) -> None:
        """Also ends a call that another thread is making."""


class LocalStation(Station):
    def __init__(self, target_name: str, index: int) -> None:
        super().__init__(f"{target_name} device {index}")
        self._place = target_name, index
        self._worker: Worker | None = None
        self._lock, self._closed = threading.Lock(), False

    def _call(self, seconds: float, function: Callable[..., Any], *arguments: object) -> Any:
        with self._lock:
            if self._closed:
                raise StationLostError("the search has ended")
            is_new = self._worker is None
            worker = self._worker = self._worker or Worker()
        if is_new:
            worker.call(START_SECONDS, runner.begin, *self._place)
        return worker.call(seconds, function, *arguments)

    def _after_fault(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.kill()
            self._worker = None

    def close(self) -> None:
        self._closed = True
        self._after_fault()


class Fleet:
    """A lost station's job goes to another. With none left, jobs wait `patience` seconds for a new one, then fail."""

    facts: Facts

    def __init__(self, say: Callable[[str], None], patience: float = 0) -> None:
        self.say, self._patience = say, patience
        self._jobs: queue.SimpleQueue[tuple[Callable[[Station], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._stations: list[Station] = []
        self._change = threading.Condition()
        self.closed = False

    @classmethod
    def local(cls, target_name: str | None, indices: Sequence[int], say: Callable[[str], None]) -> "Fleet":
        if not isinstance(indices, Sequence) or not indices or len(set(indices)) < len(indices):
            raise InputError(f"devices is {indices!r:.60}; it must be a list of different numbers")
        first = open_target(target_name, whole("a device's number", indices[0], 0))
        if first.device.target == "llvm" and list(indices) != [0]:
            raise InputError(f"devices is {list(indices)}; the CPU is one device, number 0")
        targets = [open_target(first.device.target, whole("a device's number", index, 0)) for index in indices]
        for index, target in zip(indices, targets, strict=True):
            if target.device != first.device:
                raise InputError(
                    f"device {indices[0]} is {first.device.name} and device {index} is {target.device.name}; "
                    "the devices of one search must be alike"
                )
        fleet = cls(say)
        fleet.facts = replace(Facts.of(first), free_bytes=min(target.memory_bytes() for target in targets))
        for index in indices:
            fleet.add(LocalStation(first.device.target, index))
        return fleet

    def __len__(self) -> int:
        return len(self._stations)

    def add(self, station: Station) -> None:
        with self._change:
            if self.closed:
                station.close()
                return
            self._stations.append(station)
            self._threads.append(threading.Thread(target=self._serve, args=[station], daemon=True))
            self._threads[-1].start()
            self._change.notify_all()

    def submit[T](self, job: Callable[[Station], T]) -> Future[T]:
        outcome: Future[T] = Future()
        self._jobs.put((job, outcome))
        return outcome

    def warm_up(self) -> None:
        """Starts the measuring processes. What fails here fails again in the first job, which reports it."""

        def start(station: Station) -> None:
            with suppress(AttnTuneError):
                station.call(START_SECONDS, int)

        for _ in range(len(self)):
            self.submit(start)

    def has_station_within(self, seconds: float) -> bool:
        with self._change:
            return bool(self._change.wait_for(lambda: self._stations or self.closed, seconds))

    def _serve(self, station: Station) -> None:
        fault: AttnTuneError | None = None
        while (entry := self._jobs.get()) and not self.closed:
            job, outcome = entry
            try:
                if fault:
                    raise fault
                outcome.set_result(job(station))
            except StationLostError as error:
                self._jobs.put(entry)
                self._drop(station, error)
                if self.has_station_within(self._patience):
                    return
                fault = AttnTuneError(
                    f"no device is left ({station.name}: {error}); "
                    "the finished trials are stored, and the same command resumes"
                )
            except BaseException as error:
                outcome.set_exception(error)

    def _drop(self, station: Station, error: StationLostError) -> None:
        station.close()
        with self._change:
            self._stations.remove(station)
        if not self.closed:
            self.say(f"Giving up {station.name}: {error}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Jobs that have not run are dropped, and those that are running have ended when it returns."""
        with self._change:
            self.closed, stations = True, list(self._stations)
            self._change.notify_all()
        for station in stations:
            station.close()
        for _thread in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
