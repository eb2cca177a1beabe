"""A device's identity and limits: all that rules and generators may know about it."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple

from attn_tune.problem.cost import cost_of
from attn_tune.problem.workload import Workload


@dataclass(frozen=True)
class Device:
    target: str
    name: str
    arch: str  # what the compiler is told: "sm_90a", or an LLVM processor name
    units: int  # multiprocessors, or the threads that CPU kernels run on
    lanes: int  # threads in a warp, or float32 values in a vector register
    shared_bytes: int = 0  # the most that one block may have

    @property
    def capability(self) -> int:
        """An NVIDIA GPU's compute capability times ten; 0 for other devices."""
        return int(self.arch[3:].rstrip("a")) if self.arch.startswith("sm_") else 0

    def runs_code_of(self, other: "Device") -> bool:
        if self.arch.startswith("x86-64") and other.arch.startswith("x86-64"):
            return self.arch >= other.arch  # each level includes those before it
        return self.arch == other.arch and self.shared_bytes >= other.shared_bytes

    @cached_property
    def key(self) -> str:
        """Times measured under one key never count for another."""
        return json.dumps(asdict(self), sort_keys=True)


class Peaks(NamedTuple):
    """What a device sustains at best."""

    launch_us: float
    bytes_per_us: float
    half_operations_per_us: float
    float32_operations_per_us: float

    def floor_us(self, workload: Workload) -> float:
        """A time that no kernel reading all of its inputs can beat by much."""
        cost = cost_of(workload)
        rate = self.float32_operations_per_us if workload.spec.dtype == "float32" else self.half_operations_per_us
        return self.launch_us + max(cost.bytes / self.bytes_per_us, cost.operations / rate)
