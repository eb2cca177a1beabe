"""Attention on a CPU.

A thread widens each block of keys and values to float32 once, the keys transposed, and multiplies all the rows of its
tile by them. Partitions are merged by a second pass over the threads.
"""

import operator
from collections.abc import Callable

from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.kernels.cpu.vectors import across_lanes, multiply, transposed
from attn_tune.kernels.dialects.cpu import CpuDialect
from attn_tune.kernels.dialects.dialect import Floats, Launch, Place
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    Local,
    any_of,
    lanes_of,
    let,
    loop,
    maximum,
    ramp,
    select,
    spread,
    stride_loop,
    tree,
    when,
)
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.output import fill_padding, poisoned, store_row
from attn_tune.kernels.pieces.partials import Partials
from attn_tune.kernels.pieces.rope import TileRows
from attn_tune.kernels.pieces.schedule import Schedule, Strides, block_count
from attn_tune.kernels.pieces.scores import Scorer
from attn_tune.kernels.pieces.softmax import State, base_of, combine_in_loop, outgrown, raise_top
from attn_tune.kernels.pieces.tile import Tile


def generate(access: Access, tiling: CpuTiling, dialect: CpuDialect) -> list[Launch]:
    def attend(place: Place) -> None:
        schedule = Schedule(access, tiling, dialect, place)
        with schedule.tiles(Strides(place)) as tile:
            worker = _Worker(tiling, dialect, tile)
            steps, first, end = tile.steps(tiling.keys)
            with stride_loop("step", first, end, 1) as step:
                worker.add_keys(steps.first_key(step))
            worker.store()
        fill_padding(access, dialect, place, schedule.broken)

    def merge(place: Place) -> None:
        with Schedule(access, tiling, dialect, place).tiles(Strides(place)) as tile, when(tile.partition.count > 1):
            _merge(tile, Partials(tile, dialect), dialect)

    launches = [Launch(block_count(access, tiling), 1, attend)]
    if access.split:  # splitting takes at least two slots for each KV head
        launches.append(Launch(select(access.split.slots >= 2 * access.spec.kv_heads, access.units, 0), 1, merge))
    return launches


def _merge(tile: Tile, partials: Partials, dialect: CpuDialect) -> None:
    with stride_loop("row", tile.partition.number, tile.rows, tile.partition.count) as row:
        with stride_loop("column", 0, tile.access.spec.v_dim, dialect.columns) as column:
            state = combine_in_loop(dialect, tile.partition.count, lambda part: partials.load(part, row, column))
            store_row(tile, dialect, row, column, state)


class _Worker:
    def __init__(self, tiling: CpuTiling, dialect: CpuDialect, tile: Tile) -> None:
        self._tiling, self._dialect, self._tile = tiling, dialect, tile
        self._reader, self._scorer, self._bad = TileRows(tile, dialect), Scorer(tile, dialect), Cell("bad", tile.bad)
        spec, rows, lanes = tiling.spec, tiling.rows, tiling.vector
        self._queries, self._scores = Local("queries", (rows, spec.head_dim)), Local("scores", (rows, tiling.keys))
        self._keys = Local("keys", (spec.head_dim, tiling.keys))
        self._values, self._sums = (
            Local("values", (tiling.keys, tiling.v_columns)),
            Local("sums", (rows, tiling.v_columns)),
        )
        self._top, self._total = Local("top", rows), Local("total", (rows, lanes))  # totals stay spread over lanes
        self._padded_rows = let(
            "padded_rows", (tile.rows + tiling.register_rows - 1) // tiling.register_rows * tiling.register_rows
        )
        with loop("row", self._padded_rows) as row:
            query = tile.row(row)
            self._fill(
                self._queries, row, spec.head_dim, lambda column, count: self._reader.query(query, column, count)
            )
            self._top[row], self._total[row, 0] = -INFINITY, spread(0.0, lanes)
            with stride_loop("column", 0, tiling.v_columns, lanes) as column:
                self._sums[row, column] = spread(0.0, lanes)

    def _fill(self, target: Local, row: Expr, width: int, read: Callable[[Expr, int], Floats]) -> None:
        """One row, with zeros from `width` to the row's end."""
        lanes = self._tiling.vector

        def put(column: Expr, values: Floats) -> None:
            for value in values:
                target[row, column] = value
                column = column + lanes_of(value)

        with loop("part", width // lanes) as part:
            put(part * lanes, read(part * lanes, lanes))
        if rest := width % lanes:
            put(width - rest, read(width - rest, rest))
        if target.shape[1] > width:
            put(width, [spread(0.0, target.shape[1] - width)])

    def _load(self, first_key: Expr) -> None:
        tiling, reader, lanes, spec = self._tiling, self._reader, self._tiling.vector, self._tiling.spec
        square = Local("plain_keys", (lanes, tiling.k_columns))
        with stride_loop("first", 0, tiling.keys, lanes) as first:
            with loop("index", lanes) as index:
                ((key, k, v),), bad = self._tile.locate_run(first_key + first + index, 1)
                self._bad.value = any_of(self._bad.value, bad)
                self._fill(square, index, spec.head_dim, lambda column, count: reader.key(key, k, column, count))
                self._fill(
                    self._values, first + index, spec.v_dim, lambda column, count: reader.value(v, column, count)
                )

            def transpose(column: Expr, count: int) -> None:
                rows = transposed([let("key_row", square.vector((i, column), lanes)) for i in range(lanes)])
                for i in range(count):
                    self._keys[column + i, first] = rows[i]

            with loop("part", spec.head_dim // lanes, unroll=1) as part:
                transpose(part * lanes, lanes)
            if rest := spec.head_dim % lanes:
                transpose(spec.head_dim - rest, rest)

    def add_keys(self, first_key: Expr) -> None:
        tiling, rows = self._tiling, self._tiling.register_rows
        self._load(first_key)
        with stride_loop("first_row", 0, self._padded_rows, rows) as first_row:
            with when(self._tile.seen_by_any(first_row, rows).meets(first_key, tiling.keys)):
                multiply(tiling, self._scores, self._queries, self._keys, first_row, accumulate=False)
                with loop("row", rows, unroll=1) as row:
                    self._weigh(let("row", first_row + row), first_key)
                multiply(tiling, self._sums, self._scores, self._values, first_row, accumulate=True)

    def _weigh(self, row: Expr, first_key: Expr) -> None:
        """Turns a row's products into softmax weights."""
        scores, scorer, lanes, keys = self._scores, self._scorer, self._tiling.vector, self._tiling.keys
        scored, starts = scorer.row(row), range(0, keys, lanes)
        for start in starts:
            scores[row, start] = scorer.score(scores.vector((row, start), lanes), scored, first_key, ramp(start, lanes))
        with when(scorer.needs_mask(scored.span, first_key, keys)), loop("index", keys) as index:
            scores[row, index] = scorer.masked(scores[row, index], scored, first_key + index)
        best = across_lanes(maximum, tree(maximum, [scores.vector((row, start), lanes) for start in starts]))
        with when(outgrown(self._top[row], best)):
            self._top[row], factor = raise_top(self._dialect, self._top[row], best)
            self._total[row, 0] = self._total.vector((row, 0), lanes) * factor
            with stride_loop("column", 0, self._tiling.v_columns, lanes) as column:
                self._sums[row, column] = self._sums.vector((row, column), lanes) * factor
        base = base_of(self._top[row])
        for start in starts:
            weights = let("weights", self._dialect.exp2(scores.vector((row, start), lanes) - base))
            scores[row, start], self._total[row, 0] = weights, self._total.vector((row, 0), lanes) + weights

    def store(self) -> None:
        tile, columns = self._tile, self._dialect.columns
        partials = Partials(tile, self._dialect)
        with loop("row", tile.rows) as row:
            total = across_lanes(operator.add, self._total.vector((row, 0), self._tiling.vector))
            total = poisoned(tile.access, total, self._bad.value)
            with stride_loop("column", 0, self._tiling.spec.v_dim, columns) as column:
                partials.store(row, column, State(self._top[row], total, [self._sums.vector((row, column), columns)]))
