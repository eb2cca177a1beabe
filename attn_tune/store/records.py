"""What the database holds, as Python values."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from attn_tune.problem.workload import Workload
from attn_tune.space.config import Config
from attn_tune.space.device import Device, Peaks
from attn_tune.store.results import Result

OK = "ok"


@dataclass(frozen=True)
class Trial:
    config: Config
    status: str  # "ok", or how it failed: "build", "wrong", "crash" or "timeout"
    time_us: float | None = None
    noise_us: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class History:
    """The search of one workload on one device, under the fingerprint of its latest trial."""

    device: Device
    workload: Workload
    fingerprint: str
    trials: list[Trial]  # oldest first

    def is_of(self, result: Result) -> bool:
        workload = self.workload
        return (workload.name, workload.spec, workload.shape) == (result.name, result.spec, result.shape)

    def best_times(self) -> dict[str, dict[str, dict[int, float]]]:
        """By family, knob and value: the least time of any trial with that value."""
        best: dict[str, dict[str, dict[int, float]]] = {}
        for trial in self.trials:
            if trial.time_us is not None:
                for knob, value in trial.config.values:
                    times = best.setdefault(trial.config.family, {}).setdefault(knob, {})
                    times[value] = min(times.get(value, trial.time_us), trial.time_us)
        return best


@dataclass(frozen=True)
class Winner:
    device: Device
    peaks: Peaks
    workload: Workload
    config: Config
    time_us: float
    default_us: float | None  # None if the default failed
    fingerprint: str

    @property
    def gain(self) -> float | None:
        return self.default_us and self.default_us / self.time_us

    @cached_property
    def floor_us(self) -> float:
        return self.peaks.floor_us(self.workload)

    @property
    def share(self) -> float:
        """Of the hardware's limit."""
        return self.floor_us / self.time_us

    @property
    def result(self) -> Result:
        return Result(
            self.workload.name,
            self.workload.spec,
            self.workload.shape,
            self.config,
            self.time_us,
            self.fingerprint,
            "your database",
            default_us=self.default_us,
        )

    def to_json(self) -> dict[str, Any]:
        where = {"device": self.device.name, "target": self.device.target, "workload": self.workload.name}
        times = {"time_us": self.time_us, "default_us": self.default_us, "gain": self.gain, "floor_us": self.floor_us}
        what = {"family": self.config.family, "knobs": self.config.knobs, "fingerprint": self.fingerprint}
        return where | what | times | {"share_of_limit": self.share}


def in_listing_order(winners: Iterable[Winner]) -> list[Winner]:
    """By their names up to the last slash, then from the least work to the most."""
    return sorted(winners, key=lambda w: (w.workload.name.rpartition("/")[0], w.floor_us))
