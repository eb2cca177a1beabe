"""A spec's decision table: a few rows over at most MOST_KERNELS kernels, of which a call takes the nearest.

Dispatchers and bundles evaluate the same rows. They are the winners of the spec and of specs like it, and as few more
as it takes to give a grid of shapes the nearest winner that carries over to them, or else their default.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product, starmap
from typing import Any, NamedTuple

import numpy as np

from attn_tune.kernels.family import crowded_batch
from attn_tune.problem.spec import Spec
from attn_tune.problem.workload import Shape
from attn_tune.runtime.parts import LONG_SHAPE, SHORT_SHAPE
from attn_tune.runtime.table import Choice, Position, Table, default_choice, distance, position
from attn_tune.space.config import Config
from attn_tune.store.results import Result

MOST_KERNELS = 8
# The grid: queries of a sequence, sequences, and keys of each. It is finest where defaults change most.
QUERIES_EACH = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)
SMALL_TILES = (16, 32)  # it also has the queries that just fill these, and one more, which would need a second tile
BATCHES, KEYS = (16, 1, 4, 256), (4096, 128, 512, 1024, 131072)
FEW_ROWS = 64  # of a sequence, up to which the number of tiles decides the kernel
PROMPTS = (384, 768, 1536)  # more lengths of a lone prompt
DECODE_BATCHES, DECODE_KEYS = (16, 1, 2, 4, 8, 32, 64, 128, 256), (4096, 128, 256, 512, 1024, 2048, 16384, 131072)
# And batches in which one sequence has so many queries, and the others one each.
LONGEST, MIXED_BATCHES, MIXED_KEYS = (12, 48, 128, 256, 512, 2048), (3, 12, 96), (256, 1024, 2048, 16384)
MOST_QUERIES = 2**17  # of a shape in it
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
        rows = [*winners, *map(self._sample, _grid(spec, known.device.units, whole=spec.aligned or bool(winners)))]
        gaps = _distances(rows)
        if len({row.config.build for row in rows}) > MOST_KERNELS:
            rows = self._reduced(rows, gaps)
        self._rows = _condensed(rows, gaps, len(winners))

    def _winners(self) -> list[_Row]:
        """The spec's own first. Another's is left out if one that differs in fewer fields is near it."""
        spec, rows = self._spec, list[_Row]()
        for result, at, differences in sorted(self._known.usable(spec), key=lambda entry: entry[2]):
            is_possible = not spec.decode or result.shape.queries == result.shape.batch
            if differences and self._known.confirms_rules(result):  # the spec may have another
                continue
            rivals = (row for row in rows if row.at == at or (row.basis and row.basis.spec != result.spec))
            if is_possible and all(distance(at, row.at) > differences for row in rivals):
                rows.append(_Row(result.shape, at, result.config, result, True))
        return rows

    def _sample(self, shape: Shape) -> _Row:
        spec, known = self._spec, self._known
        basis = None if spec.batch_invariant else known.nearest(spec, shape)
        return _Row(shape, position(spec, shape), basis.config if basis else known.default(spec, shape), basis, False)

    def _reduced(self, rows: list[_Row], gaps: np.ndarray) -> list[_Row]:
        """Drops the build that is missed least, again and again, and gives its rows the best of those that stay."""
        builds: dict[Config, int] = {}
        numbers = np.array([builds.setdefault(row.config.build, len(builds)) for row in rows])
        # For each row and build: the nearest row with that build, and the share of time that its config would lose.
        having = (np.flatnonzero(numbers == build) for build in builds.values())
        lenders = np.stack([own[gaps[:, own].argmin(axis=1)] for own in having], axis=1)
        losses = GUESSED_LOSS * (1 + np.take_along_axis(gaps, lenders, axis=1))
        present = frozenset(builds)
        measured = {
            (number, builds[stand_in.config.build]): (loss, stand_in)
            for number, row in enumerate(rows)
            for loss, stand_in in self._stand_ins(row, present)
        }
        for place, (loss, _) in measured.items():
            losses[place] = loss + 1e-9
        losses[range(len(rows)), numbers] = 0
        alike = Counter(row.at[0] for row in rows if not row.is_winner)  # together they count as one winner
        weighted = losses * np.array([1 if row.is_winner else 1 / alike[row.at[0]] for row in rows])[:, None]
        kept = list(range(len(builds)))
        while len(kept) > MOST_KERNELS:
            kept.remove(min(reversed(kept), key=lambda x: weighted[:, [y for y in kept if y != x]].min(axis=1).sum()))

        def served(number: int, row: _Row) -> _Row:
            if (build := kept[losses[number, kept].argmin()]) == numbers[number]:
                return row
            if (number, build) in measured:
                return measured[number, build][1]
            lender = rows[lenders[number, build]]
            return row._replace(config=lender.config, basis=lender.basis, is_winner=False)

        return list(starmap(served, enumerate(rows)))

    def _stand_ins(self, row: _Row, builds: frozenset[Config]) -> Iterator[tuple[float, _Row]]:
        """A winner's row with each timed config of those builds, and the share that it would lose; the worst first."""
        if row.is_winner and row.basis and (times := self._known.times(row.basis, builds)):
            least_us = min(times.values())
            for config, time_us in sorted(times.items(), key=lambda entry: -entry[1]):
                if self._known.is_legal(self._spec, config):
                    basis = replace(row.basis, config=config, time_us=time_us, stands_in=True)
                    yield time_us / least_us - 1, row._replace(config=config, basis=basis)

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
            name = f"{row.shape.batch}x{round(row.shape.queries / row.shape.batch)}on{row.shape.kv_capacity}"
            lender = row.basis.name if row.basis else None
            return Result(name, spec, row.shape, row.config, None, version, "the bundle", lender=lender)

        return list(map(result, self._rows))

    def choose(self, shape: Shape) -> Choice:
        spec, at = self._spec, position(self._spec, shape)
        row = min(self._rows, key=lambda row: distance(at, row.at))
        if row.basis:
            return self._known.choice(row.basis, spec, shape)
        return default_choice(spec, shape, self._known.device, row.config)


def _grid(spec: Spec, units: int, whole: bool) -> Iterator[Shape]:
    """Unaligned calls are rare, and one kernel serves them."""
    if spec.batch_invariant:
        yield from (SHORT_SHAPE, LONG_SHAPE)
        return
    queries = sorted({*QUERIES_EACH, *(max(rows // spec.group + more, 1) for rows in SMALL_TILES for more in (0, 1))})
    crowded = [crowded_batch(spec, units)]
    if spec.decode:
        sizes = list(product([1], [*DECODE_BATCHES, *crowded], DECODE_KEYS))
    else:
        few = [each for each in queries if each * spec.group <= FEW_ROWS]
        sizes = [*product(queries, BATCHES, KEYS), *product(few, crowded, KEYS), *product(queries, [1], [2048])]
        sizes += [(length, 1, length) for length in PROMPTS]
    shapes = dict.fromkeys(Shape(batch, batch * each, max(keys, each), each) for each, batch, keys in sizes)
    if not spec.decode and spec.layout != "dense":
        mixed = product(LONGEST, MIXED_BATCHES, MIXED_KEYS)
        shapes |= dict.fromkeys(Shape(batch, batch - 1 + most, keys, most) for most, batch, keys in mixed)
    yield from islice((shape for shape in shapes if shape.queries <= MOST_QUERIES), None if whole else 1)


def _distances(rows: Sequence[_Row]) -> np.ndarray:
    """A few rows at a time, since fresh memory for large temporaries costs more than the arithmetic."""
    axes: Any = np.array([row.at for row in rows]).T
    blocks = range(0, len(rows), 32)
    return np.vstack([distance(axes[:, first : first + 32, None], axes[:, None, :]) for first in blocks])


def _condensed(rows: list[_Row], gaps: np.ndarray, winners: int) -> list[_Row]:
    """The first so many, and others until each one's nearest row has its config, or lies where it does."""
    kept = list[int]()
    nearest, least = np.zeros(len(rows), int), np.full(len(rows), np.inf)  # for each row, among those that are kept

    def keep(number: int) -> None:
        kept.append(number)
        closer = gaps[number] < least
        nearest[closer], least[closer] = number, gaps[number, closer]

    for number in range(winners or 1):
        keep(number)
    while True:
        count = len(kept)
        for number in range(winners, len(rows)):
            if least[number] and rows[nearest[number]].config != rows[number].config:
                keep(number)
        if len(kept) == count:
            return [rows[number] for number in kept]
