"""Attention on CUDA cores.

A group of threads_per_row threads holds `rows` queries and their sums in registers, each thread a part of the columns.
Keys and values come straight from global memory, once for all of the group's rows.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce

from attn_tune.kernels.dialects.cuda import CudaDialect, lane_reduce
from attn_tune.kernels.dialects.dialect import Launch, Place
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    Local,
    all_of,
    any_of,
    divide,
    let,
    maximum,
    remainder,
    select,
    stride_loop,
    tree,
    when,
)
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.block import Staging, Sums, block_launch
from attn_tune.kernels.pieces.rope import TileRows
from attn_tune.kernels.pieces.scores import Scorer
from attn_tune.kernels.pieces.softmax import base_of, outgrown, raise_top
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.kernels.simt.rules import SimtTiling


def generate(access: Access, tiling: SimtTiling, dialect: CudaDialect) -> list[Launch]:
    return [block_launch(access, tiling, dialect, partial(_attend, tiling, dialect))]


def _attend(
    tiling: SimtTiling, dialect: CudaDialect, tile: Tile, place: Place, shared: Memory, under_way: Callable[[], None]
) -> Sums:
    under_way()
    group = _Group(tiling, dialect, tile, place)
    steps, first, end = tile.steps(tiling.teams * tiling.keys)
    with stride_loop("step", first, end, 1) as step:
        group.add_keys(let("first_key", steps.first_key(step) + group.team * tiling.keys))
    return Sums(group.bad.value, group.stage)


class _Group:
    def __init__(self, tiling: SimtTiling, dialect: CudaDialect, tile: Tile, place: Place) -> None:
        self._tiling, self._dialect, self._tile = tiling, dialect, tile
        self._reader, self._scorer = TileRows(tile, dialect), Scorer(tile, dialect)
        group = divide(place.thread, tiling.threads_per_row)
        self._member = let("member", remainder(place.thread, tiling.threads_per_row))
        self.team = let("team", divide(group, tiling.row_groups))
        self._first_row = let("group_row", remainder(group, tiling.row_groups) * tiling.rows)
        self._rows = [self._scorer.row(self._first_row + row) for row in range(tiling.rows)]
        self._seen_by_all = tile.seen_by_all(self._first_row, tiling.rows)
        self._k_columns, self._v_columns = self._columns(tiling.spec.head_dim), self._columns(tiling.spec.v_dim)
        self._queries = [
            [
                let("query", select(real, value, 0.0))
                for column, real in self._k_columns
                for value in self._reader.query(row.row, column, tiling.vector)
            ]
            for row in self._rows
        ]
        self._top, self._total = Local("top", tiling.rows, fill=-INFINITY), Local("total", tiling.rows, fill=0.0)
        self._sums = Local("sums", (tiling.rows, len(self._v_columns) * tiling.vector), fill=0.0)
        self.bad = Cell("bad", False)

    def _columns(self, width: int) -> list[tuple[Expr, Expr]]:
        """Where each of this thread's vectors starts, and whether it is real. One past the width repeats column 0."""
        tiling, columns = self._tiling, []
        for start in range(0, width, tiling.threads_per_row * tiling.vector):
            column = start + self._member * tiling.vector
            real = start + tiling.threads_per_row * tiling.vector <= width or column < width
            columns.append((let("column", select(real, column, 0)), real))
        return columns

    def add_keys(self, first_key: Expr) -> None:
        reader, vector = self._reader, self._tiling.vector
        found, bad = self._tile.locate_run(first_key, self._tiling.keys)
        self.bad.value = any_of(self.bad.value, bad)
        keys = [[x for column, _ in self._k_columns for x in reader.key(key, k, column, vector)] for key, k, _ in found]
        values = [[x for column, _ in self._v_columns for x in reader.value(v, column, vector)] for _, _, v in found]
        scores = self._score(keys, first_key)
        for row in range(self._tiling.rows):
            self._rescale(row, let("best", tree(maximum, scores.row(row))))
            base = base_of(self._top[row])
            for score, value in zip(scores.row(row), values, strict=True):
                weight = let("weight", self._dialect.exp2(score - base))
                self._total[row] += weight
                for column, element in enumerate(value):
                    self._sums[row, column] += weight * element

    def _score(self, keys: list[list[Expr]], first_key: Expr) -> Local:
        scores = Local("scores", (len(self._rows), len(keys)))
        for row, query in enumerate(self._queries):
            for index, key in enumerate(keys):
                own = reduce(operator.add, [q * k for q, k in zip(query, key, strict=True)])
                product = lane_reduce(operator.add, own, self._tiling.threads_per_row)
                scores[row, index] = self._scorer.score(product, self._rows[row], first_key, index)
        with when(self._scorer.needs_mask(self._seen_by_all, first_key, len(keys))):
            for row, scored in enumerate(self._rows):
                for index in range(len(keys)):
                    scores[row, index] = self._scorer.masked(scores[row, index], scored, first_key + index)
        return scores

    def _rescale(self, row: int, best: Expr) -> None:
        with when(outgrown(self._top[row], best)):
            self._top[row], factor = raise_top(self._dialect, self._top[row], best)
            self._total[row] *= factor
            for column in range(self._sums.shape[1]):
                self._sums[row, column] *= factor

    def stage(self, staging: Staging) -> None:
        vector = self._tiling.vector
        for index in range(self._tiling.rows):
            row, sums = self._first_row + index, self._sums.row(index)
            for part, (column, real) in enumerate(self._v_columns):
                with when(all_of(real, row < self._tile.rows)):
                    staging.store_sums(self.team, row, column, sums[part * vector : (part + 1) * vector])
            with when(all_of(self._member == 0, row < self._tile.rows)):
                staging.store_weights(self.team, row, self._top[index], self._total[index])
