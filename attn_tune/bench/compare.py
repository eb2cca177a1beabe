"""One row of the benchmark: every contender checked, then timed by the same protocol on the same inputs."""

import gc
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from types import ModuleType
from typing import Any

import tvm_ffi

from attn_tune.bench.peers.contract import Backend
from attn_tune.measure.rig import Rig, copy_count
from attn_tune.measure.stopwatch import PASSES, Stopwatch
from attn_tune.problem.workload import Workload
from attn_tune.runtime.dispatcher import Dispatcher
from attn_tune.runtime.table import Choice
from attn_tune.targets.target import Target

FEWEST_COPIES = 4
SLOW_US, SLOW_PASSES = 50_000, 3  # a call slower than this is timed on one copy of the inputs, and fewer times


@dataclass
class Row:
    workload: Workload
    choice: Choice
    floor_us: float
    time_us: float
    peers: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # the back ends that failed or were wrong, with the cause

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return min(self.peers.values()) / self.time_us if self.peers else None

    def to_json(self) -> dict[str, Any]:
        ours = {
            "time_us": self.time_us,
            "family": self.choice.family,
            "knobs": self.choice.knobs,
            "choice": self.choice.kind,
        }
        peers = {"best_peer": self.best_peer, "speedup": self.speedup, "peers_us": self.peers, "skipped": self.skipped}
        return {"workload": self.workload.name, "floor_us": self.floor_us} | ours | peers


class Comparison:
    def __init__(self, dispatcher: Dispatcher, target: Target, peers: Iterable[ModuleType]) -> None:
        self._dispatcher, self._target, self._peers = dispatcher, target, list(peers)
        self._stopwatch, self._peaks = Stopwatch(target), target.peaks()

    def row(self, workload: Workload) -> Row:
        """Raises WrongResultError if attn-tune's own result is wrong."""
        target = self._target
        rig = Rig(workload, target, copy_count(workload, FEWEST_COPIES), poison=False)  # peers read unused slots
        rig.check(self._dispatcher)
        choice = self._dispatcher.lookup(workload, target.device.target)
        row = Row(workload, choice, self._peaks.floor_us(workload), self._time(rig.calls(self._dispatcher)))
        for peer in self._peers:
            with target.measuring() as stream:
                backends = peer.backends(workload, target.device.target, stream)
            while backends:
                name = next(iter(backends))
                try:
                    with warnings.catch_warnings(action="ignore"):  # a refusal's reasons, at great length
                        row.peers[name] = self._time_peer(rig, backends.pop(name))
                except Exception as error:  # a peer's way of saying that it does not serve this row
                    row.skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
                gc.collect(0)
        return row

    def _time_peer(self, rig: Rig, backend: Backend) -> float:
        with self._target.measuring():
            first = backend(rig.copies[0])
            first.run()
            rig.checker.check(self._target.download(tvm_ffi.from_dlpack(first.result())))
            calls = [first.run, *(backend(inputs).run for inputs in rig.copies[1:])]
        return self._time(calls)

    def _time(self, calls: Sequence[Callable[[], object]]) -> float:
        (single_us,) = self._stopwatch.record(calls[:1])(1)
        if single_us > SLOW_US:
            return median(self._stopwatch.record(calls[:1])(SLOW_PASSES))
        return median(self._stopwatch.record(calls)(PASSES))
