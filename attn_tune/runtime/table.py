"""A device's results, and which of them is nearest to a spec and a shape."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cache, lru_cache, partial
from operator import sub

from attn_tune.kernels.families import OWN, default_config, families_on, is_legal, tiling_of
from attn_tune.kernels.family import LONG_ROWS, ROWS_WEIGHT, likely_rows, unevenness
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.config import Config
from attn_tune.space.device import Device
from attn_tune.store.results import Result

MOST_ROW_DOUBLINGS = 1.0  # a winner with rows further off than this is a worse guess than the default
MOST_ALIKE = 6  # specs whose winners a look-up reads, so that it does not slow down as the database grows
MOST_DEFAULTS = 4096  # that a table remembers
NEAR = 3.0  # a distance
CLEAR_GAIN = 1.03  # over the default. A lesser winner may be far slower than it on another shape

Position = tuple[float, float, float, float]


@dataclass(frozen=True)
class Choice:
    config: Config
    kind: str  # "exact", "nearest" or "default"
    reason: str
    time_us: float | None = None  # of an exact match that was measured with today's generators
    basis: Result | None = None  # the winner that it comes from

    @property
    def family(self) -> str:
        return self.config.family

    @property
    def knobs(self) -> dict[str, int]:
        return dict(self.config.knobs)

    def __str__(self) -> str:
        return f"{self.config} ({self.reason})"


def refusals(spec: Spec, device: Device) -> str:
    """Why faster families cannot serve the spec, or nothing."""
    general = (family for family in families_on(device) if family in OWN and not family.specialist)
    reasons = ((family.family, family.refusal(spec, device)) for family in general)
    return "; ".join(f"{name} cannot serve it, as {reason}" for name, reason in reasons if reason)


def _explained(reason: str, spec: Spec, device: Device) -> str:
    return "; ".join(filter(None, (reason, refusals(spec, device))))


def default_choice(spec: Spec, shape: Shape, device: Device, config: Config | None = None) -> Choice:
    """`config` is the default of a shape near this one."""
    config = config or default_config(spec, shape, device)
    why = "batch_invariant fixes the config" if spec.batch_invariant else f"nothing like it was tuned on {device.name}"
    reason = f"the default of {config.family}: {why}"
    return Choice(config, "default", _explained(reason, spec, device))


def position(spec: Spec, shape: Shape) -> Position:
    """In doublings: the rows of a sequence, the rows of the call, the keys of a sequence, and the unevenness."""
    rows, keys = min(likely_rows(spec, shape), LONG_ROWS), max(shape.kv_capacity, 1)
    all_rows = max(shape.queries, 1) * spec.q_heads
    return math.log2(rows), math.log2(all_rows), math.log2(keys), math.log2(unevenness(spec, shape))


def distance(one: Position, other: Position) -> float:
    rows, all_rows, keys, uneven = map(abs, map(sub, one, other))
    return ROWS_WEIGHT * rows + all_rows + keys + uneven


def _is_exact(result: Result, spec: Spec, shape: Shape) -> bool:
    return result.spec == spec and result.shape[:3] == shape[:3]


def geometry(spec: Spec) -> tuple[object, ...]:
    """What must be equal for one spec's winner to say anything about another."""
    return (
        spec.group,
        spec.head_dim,
        spec.v_dim,
        item_bytes(spec.dtype),
        item_bytes(spec.kv_dtype),
        spec.v_in_k,
        spec.aligned,
    )


@cache
def differences(one: Spec, other: Spec) -> int:
    return sum(getattr(one, field.name) != getattr(other, field.name) for field in fields(one))


def most_alike(spec: Spec, others: Iterable[Spec]) -> list[Spec]:
    alike = (other for other in set(others) if geometry(other) == geometry(spec))
    return sorted(alike, key=lambda other: (differences(spec, other), other.key))[:MOST_ALIKE]


class Table:
    """Of results on one device. Where two are equally near, the earlier wins."""

    def __init__(
        self,
        device: Device,
        results: Sequence[Result],
        fingerprint: str,
        times_beside: Callable[[Result, frozenset[Config]], dict[Config, float]] = lambda *_: {},
    ) -> None:
        """`times_beside` gives the trials of some builds in the search that a result won."""
        self.device, self.results, self.fingerprint, self.times_beside = device, results, fingerprint, times_beside
        self.default = lru_cache(MOST_DEFAULTS)(partial(default_config, device=device))
        self._tiling = cache(partial(tiling_of, device=device))
        self._usable: dict[Spec, list[tuple[Result, Position, int]]] = {}

    def is_legal(self, spec: Spec, config: Config) -> bool:
        return is_legal(spec, self.device, config)

    def usable(self, spec: Spec) -> list[tuple[Result, Position, int]]:
        """The results that say something about the spec, each with the number of fields in which its own differs."""
        if spec not in self._usable:
            alike = set(most_alike(spec, (result.spec for result in self.results)))
            self._usable[spec] = [
                (result, position(result.spec, result.shape), differences(spec, result.spec))
                for result in self.results
                if result.spec in alike and self._applies(result, spec)
            ]
        return self._usable[spec]

    def _applies(self, result: Result, spec: Spec) -> bool:
        """Not if the families' rules see a difference between the specs, such as an option that takes registers."""
        defaults = (self.default(x, result.shape).build for x in (spec, result.spec))
        return self.is_legal(spec, result.config) and (spec == result.spec or len(set(defaults)) == 1)

    def choose(self, spec: Spec, shape: Shape, compiled_only: bool = False) -> Choice | None:
        best = self.nearest(spec, shape, compiled_only)
        return self.choice(best, spec, shape) if best else None

    def nearest(self, spec: Spec, shape: Shape, compiled_only: bool = False) -> Result | None:
        """The nearest result that carries over. `compiled_only` admits just this very spec's, but at any distance."""
        here = position(spec, shape)
        near = (x for x in self.usable(spec) if compiled_only or abs(here[0] - x[1][0]) <= MOST_ROW_DOUBLINGS)
        for best, there, unlike in sorted(near, key=lambda x: distance(here, x[1]) + x[2]):
            if not unlike if compiled_only else self._carries_over(best, there, spec, shape, here):
                break
        else:
            return None
        # Where the default won, that speaks for the rules, which also know how this shape differs.
        by_rules = not compiled_only and not _is_exact(best, spec, shape) and self.confirms_rules(best)
        return None if by_rules and best.config != self.default(spec, shape) else best

    def confirms_rules(self, result: Result) -> bool:
        """Whether the default won, or nearly."""
        is_close = result.time_us and result.default_us and result.default_us < CLEAR_GAIN * result.time_us
        return bool(is_close) or result.config == self.default(result.spec, result.shape)

    def times(self, result: Result, builds: frozenset[Config]) -> dict[Config, float]:
        """Of configs with those builds on a winner's workload. Its final was timed with more care than its search."""
        final = {self.default(result.spec, result.shape): result.default_us, result.config: result.time_us}
        times = self.times_beside(result, builds) | final
        return {config: time_us for config, time_us in times.items() if time_us and config.build in builds}

    def _carries_over(self, result: Result, there: Position, spec: Spec, shape: Shape, here: Position) -> bool:
        """Far from its own shape a winner counts only where the families' rules see the same kind of work."""
        if _is_exact(result, spec, shape):
            return True
        default, default_there = self.default(spec, shape), self.default(spec, result.shape)
        is_same_work = default_there.build == default.build
        if not is_same_work and distance(here, there) > NEAR:
            return False
        tiling = self._tiling(spec, config=result.config)
        if not tiling.suits(shape) and tiling.suits(result.shape):
            return False
        # Another family's smaller tiles win by filling the device, which more rows do anyway.
        is_smaller = tiling.tile_rows < self._tiling(spec, config=default).tile_rows
        if result.config.family != default.family and is_smaller and shape.queries > result.shape.queries:
            return False
        left_behind = result.config.family == default_there.family != default.family
        outgrown = likely_rows(spec, result.shape) <= tiling.tile_rows < likely_rows(spec, shape)
        return is_same_work or not (left_behind or outgrown)

    def choice(self, result: Result, spec: Spec, shape: Shape) -> Choice:
        if result.time_us is None:
            reason = f"the row {result.name} of {result.origin}, which was not measured"
            reason += f" and has the winner of {result.lender}" if result.lender else ""
            kind = "nearest" if result.lender else "default"
            return Choice(result.config, kind, _explained(reason, spec, self.device))
        exact, current = _is_exact(result, spec, shape), result.fingerprint == self.fingerprint
        reason = "the portfolio's best kernel on" if result.stands_in else "the winner of"
        reason += f" {'' if exact else 'the nearest workload, '}{result.name}, from {result.origin}"
        reason += "" if current else ", tuned with another version of the kernels"
        time_us = result.time_us if exact and current else None
        return Choice(
            result.config, "exact" if exact else "nearest", _explained(reason, spec, self.device), time_us, result
        )
