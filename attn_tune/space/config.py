"""A config: one point of a family's search space."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

# Every family has these, and takes them as arguments of the call: one build serves all their values.
RUN_TIME_KNOBS = ("blocks", "partitions", "partition_keys")
MAY_BE_ZERO = ("partitions", "prefetch", "overlap", "ping_pong", "packed", "held_dims")


def doublings(one: int, other: int) -> float:
    """Between two values of a knob."""
    return abs(math.log2(max(one, 0.5) / max(other, 0.5)))


@dataclass(frozen=True)
class Config:
    family: str
    values: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, family: str, knobs: Mapping[str, int]) -> "Config":
        return cls(family, tuple(sorted(knobs.items())))

    @cached_property
    def knobs(self) -> dict[str, int]:
        return dict(self.values)

    @cached_property
    def build_knobs(self) -> dict[str, int]:
        return {name: value for name, value in self.values if name not in RUN_TIME_KNOBS}

    @property
    def run_time_knobs(self) -> dict[str, int]:
        return {name: value for name, value in self.values if name in RUN_TIME_KNOBS}

    @cached_property
    def build(self) -> "Config":
        """What the configs that share a compiled kernel have in common."""
        return Config.of(self.family, self.build_knobs)

    @property
    def key(self) -> str:
        return json.dumps(self.knobs)

    def distance(self, other: "Config") -> float:
        """In doublings, over the knobs of two configs of one family."""
        pairs = zip(self.values, other.values, strict=True)
        return sum(doublings(mine, theirs) for (_, mine), (_, theirs) in pairs)

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.values)])
