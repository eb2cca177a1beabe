"""A device's results, and which of them is nearest to a spec and a shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial

from attn_tune.kernels.families import OWN, default_config, families_on, is_legal, tiling_of
from attn_tune.kernels.family import LONG_ROWS, ROWS_WEIGHT, likely_rows
from attn_tune.problem.dtypes import item_bytes
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.space.config import Config
from attn_tune.space.device import Device
from attn_tune.store.results import Result

MOST_ROW_DOUBLINGS = 1.0  # a winner with rows further off than this is a worse guess than the default
NEAR = 3.0  # a distance

Position = tuple[float, float, float]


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
    """In doublings: the rows of a sequence, the rows of the call, and the keys of a sequence."""
    rows = min(likely_rows(spec, shape), LONG_ROWS)
    return math.log2(rows), math.log2(max(shape.queries, 1) * spec.q_heads), math.log2(max(shape.kv_capacity, 1))


def distance(one: Position, other: Position) -> float:
    return ROWS_WEIGHT * abs(one[0] - other[0]) + abs(one[1] - other[1]) + abs(one[2] - other[2])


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


class Table:
    """Of results on one device. Where two are equally near, the earlier wins."""

    def __init__(
        self,
        device: Device,
        results: Sequence[Result],
        fingerprint: str,
        times_beside: Callable[[Result], dict[Config, float]] = lambda _: {},
    ) -> None:
        """`times_beside` gives the trials of the search that a result won."""
        self.device, self.results, self.fingerprint, self.times_beside = device, results, fingerprint, times_beside
        self._default = cache(partial(default_config, device=device))  # of the results' shapes
        self._usable: dict[Spec, list[tuple[Result, Position, int]]] = {}

    def is_legal(self, spec: Spec, config: Config) -> bool:
        return is_legal(spec, self.device, config)

    def usable(self, spec: Spec) -> list[tuple[Result, Position, int]]:
        """The results that say something about the spec, each with the number of fields in which its own differs."""
        if spec not in self._usable:
            self._usable[spec] = [
                (
                    result,
                    position(result.spec, result.shape),
                    sum(getattr(spec, f.name) != getattr(result.spec, f.name) for f in fields(spec)),
                )
                for result in self.results
                if geometry(result.spec) == geometry(spec) and self._applies(result, spec)
            ]
        return self._usable[spec]

    def _applies(self, result: Result, spec: Spec) -> bool:
        """Not if the families' rules see a difference between the specs, such as an option that takes registers."""
        defaults = (self._default(x, result.shape).build for x in (spec, result.spec))
        return self.is_legal(spec, result.config) and (spec == result.spec or len(set(defaults)) == 1)

    def choose(self, spec: Spec, shape: Shape, compiled_only: bool = False) -> Choice | None:
        """The nearest result that carries over. `compiled_only` admits just this very spec's, but at any distance."""
        here, default = position(spec, shape), cache(lambda: default_config(spec, shape, self.device))
        for best, there, differences in sorted(self.usable(spec), key=lambda x: distance(here, x[1]) + x[2]):
            if not differences if compiled_only else self._carries_over(best, there, spec, shape, here, default()):
                break
        else:
            return None
        # Where the default won, that speaks for the rules, which also know how this shape differs.
        by_rules = not compiled_only and not _is_exact(best, spec, shape) and self.is_default(best)
        return None if by_rules and best.config != default() else self.choice(best, spec, shape)

    def is_default(self, result: Result) -> bool:
        return result.config == self._default(result.spec, result.shape)

    def _carries_over(
        self, result: Result, there: Position, spec: Spec, shape: Shape, here: Position, default: Config
    ) -> bool:
        """Far from its own shape a winner counts only where the families' rules see the same kind of work."""
        if _is_exact(result, spec, shape):
            return True
        if abs(here[0] - there[0]) > MOST_ROW_DOUBLINGS:
            return False
        tiling = tiling_of(spec, self.device, result.config)
        if tiling.suits(result.shape) and not tiling.suits(shape):
            return False
        default_there = self._default(spec, result.shape)
        left_behind = result.config.family == default_there.family != default.family
        outgrown = likely_rows(spec, result.shape) <= tiling.tile_rows < likely_rows(spec, shape)
        return default_there.build == default.build or (distance(here, there) <= NEAR and not (left_behind or outgrown))

    def choice(self, result: Result, spec: Spec, shape: Shape) -> Choice:
        if result.time_us is None:
            reason = f"the row {result.name} of {result.origin}, which was not measured"
            return Choice(result.config, "default", _explained(reason, spec, self.device))
        exact, current = _is_exact(result, spec, shape), result.fingerprint == self.fingerprint
        reason = "the portfolio's best kernel on" if result.stands_in else "the winner of"
        reason += f" {'' if exact else 'the nearest workload, '}{result.name}, from {result.origin}"
        reason += "" if current else ", tuned with another version of the kernels"
        time_us = result.time_us if exact and current else None
        return Choice(
            result.config, "exact" if exact else "nearest", _explained(reason, spec, self.device), time_us, result
        )
