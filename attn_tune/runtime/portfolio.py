"""A spec's decision table: a few rows over at most MOST_KERNELS kernels, of which a call takes the nearest.

Dispatchers and bundles evaluate the same rows. They are the winners of the spec and of specs like it, and as few more
as it takes to give a grid of shapes the nearest winner that carries over to them, or else their default.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.runtime.parts import LONG_SHAPE, SHORT_SHAPE
from attn_tune.runtime.table import Choice, Position, Table, default_choice, distance, position
from attn_tune.space.config import Config
from attn_tune.store.results import Result

MOST_KERNELS = 8
QUERIES_EACH, BATCHES, KEYS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024), (16, 1, 256), (4096, 128, 131072)
GUESSED_LOSS = 0.03  # of a kernel that was not measured on a shape, for each doubling from where it is the choice


class _Row(NamedTuple):
    shape: Shape
    at: Position
    config: Config
    basis: Result | None  # the winner that the config comes from
    is_winner: bool  # the shape is that of the basis


class Portfolio:
    def __init__(self, known: Table, spec: Spec) -> None:
        self._known, self._spec = known, spec
        winners = [] if spec.batch_invariant else self._winners()
        rows = [*winners, *map(self._sample, _grid(spec, whole=spec.aligned or bool(winners)))]
        if len({row.config.build for row in rows}) > MOST_KERNELS:
            rows = self._reduced(rows)
        self._rows = _condensed(rows[: len(winners)], rows[len(winners) :])

    def _winners(self) -> list[_Row]:
        """The spec's own first. Another's is left out if one that differs in fewer fields is near it."""
        spec, rows = self._spec, list[_Row]()
        for result, at, differences in sorted(self._known.usable(spec), key=lambda entry: entry[2]):
            is_possible = not spec.decode or result.shape.queries == result.shape.batch
            rivals = (row for row in rows if row.at == at or (row.basis and row.basis.spec != result.spec))
            if is_possible and all(distance(at, row.at) > differences for row in rivals):
                rows.append(_Row(result.shape, at, result.config, result, True))
        return rows

    def _sample(self, shape: Shape) -> _Row:
        spec, known = self._spec, self._known
        choice = (not spec.batch_invariant and known.choose(spec, shape)) or default_choice(spec, shape, known.device)
        return _Row(shape, position(spec, shape), choice.config, choice.basis, False)

    def _reduced(self, rows: list[_Row]) -> list[_Row]:
        """Drops the build that is missed least, again and again, and gives its rows the best of those that stay."""
        builds = list(dict.fromkeys(row.config.build for row in rows))
        options = [self._options(row, rows) for row in rows]
        losses = np.array([[own[build][0] for build in builds] for own in options])
        losses *= np.array([1 if row.is_winner else 1 / (len(BATCHES) * len(KEYS)) for row in rows])[:, None]
        kept = list(range(len(builds)))
        while len(kept) > MOST_KERNELS:
            kept.remove(min(reversed(kept), key=lambda x: losses[:, [y for y in kept if y != x]].min(axis=1).sum()))
        return [min((own[builds[x]] for x in kept), key=lambda option: option[0])[1] for own in options]

    def _options(self, row: _Row, rows: Sequence[_Row]) -> dict[Config, tuple[float, _Row]]:
        """For each build: the share of time that the row would lose with it, and what the row would become."""
        options: dict[Config, tuple[float, _Row]] = {}
        for other in sorted(rows, key=lambda other: -distance(row.at, other.at)):
            moved = row._replace(config=other.config, basis=other.basis, is_winner=False)
            options[other.config.build] = GUESSED_LOSS * (1 + distance(row.at, other.at)), moved
        if row.is_winner and row.basis and (times := self._known.times_beside(row.basis)):
            least_us = min(times.values())
            for config, time_us in sorted(times.items(), key=lambda entry: -entry[1]):
                if config.build in options and self._known.is_legal(self._spec, config):
                    basis = replace(row.basis, config=config, time_us=time_us, stands_in=True)
                    options[config.build] = time_us / least_us - 1 + 1e-9, row._replace(config=config, basis=basis)
        return options | {row.config.build: (0, row)}

    @property
    def configs(self) -> list[Config]:
        """One for each kernel."""
        return list({row.config.build: row.config for row in self._rows}.values())

    @property
    def results(self) -> list[Result]:
        """The rows, for a bundle. Only those that were measured as they stand have a time."""
        spec, version = self._spec, self._known.fingerprint

        def result(row: _Row) -> Result:
            if row.is_winner and row.basis and row.basis.spec == spec:
                return row.basis
            name = f"{row.shape.batch}x{row.shape.queries // row.shape.batch}on{row.shape.kv_capacity}"
            return Result(name, spec, row.shape, row.config, None, version, "the bundle")

        return list(map(result, self._rows))

    def choose(self, shape: Shape) -> Choice:
        spec, row = self._spec, _nearest(self._rows, position(self._spec, shape))
        if row.basis:
            return self._known.choice(row.basis, spec, shape)
        return default_choice(spec, shape, self._known.device, row.config)


def _grid(spec: Spec, whole: bool) -> Iterator[Shape]:
    """Unaligned calls are rare, and one kernel serves them."""
    if spec.batch_invariant:
        yield from (SHORT_SHAPE, LONG_SHAPE)
        return
    for each, batch, keys in product(QUERIES_EACH[:1] if spec.decode else QUERIES_EACH, BATCHES, KEYS):
        yield Shape(batch, batch * each, max(keys, each), each)
        if not whole:
            return


def _nearest(rows: Sequence[_Row], at: Position) -> _Row:
    return min(rows, key=lambda row: distance(at, row.at))


def _condensed(rows: list[_Row], samples: list[_Row]) -> list[_Row]:
    """Adds samples until each one's nearest row has its config, or lies where it does."""

    def is_served(sample: _Row) -> bool:
        nearest = _nearest(rows, sample.at) if rows else None
        return nearest is not None and (nearest.config == sample.config or nearest.at == sample.at)

    while True:
        count = len(rows)
        for sample in samples:
            rows += [] if is_served(sample) else [sample]
        if len(rows) == count:
            return rows
