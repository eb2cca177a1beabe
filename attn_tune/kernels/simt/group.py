"""A group of threads_per_row threads holds `rows` queries and their sums in registers, each a part of the columns.

Keys and values are read once for all of the group's rows.
"""

import operator
from collections.abc import Iterable
from functools import reduce

from attn_tune.kernels.dialects.dialect import Dialect, Floats, Place
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    Local,
    any_of,
    divide,
    let,
    maximum,
    remainder,
    select,
    tree,
    when,
)
from attn_tune.kernels.pieces.rope import TileRows
from attn_tune.kernels.pieces.scores import Scorer
from attn_tune.kernels.pieces.softmax import base_of, outgrown, raise_top
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.kernels.simt.rules import SimtTiling


def partial_product(query: Floats, key: Floats) -> Expr:
    """Over one thread's columns."""
    return reduce(operator.add, [q * k for q, k in zip(query, key, strict=True)])


class Group:
    def __init__(self, tiling: SimtTiling, dialect: Dialect, tile: Tile, place: Place) -> None:
        self._tiling, self._dialect, self._tile = tiling, dialect, tile
        self._reader, self._scorer = TileRows(tile, dialect), Scorer(tile, dialect)
        self._number = divide(place.thread, tiling.threads_per_row)
        self._member = let("member", remainder(place.thread, tiling.threads_per_row))
        self.team = let("team", divide(self._number, tiling.row_groups))
        self._first_row = let("group_row", remainder(self._number, tiling.row_groups) * tiling.rows)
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
            columns.append((self._column(select(real, column, 0)), real))
        return columns

    def _column(self, column: Expr) -> Expr:
        return let("column", column)

    def _key(self, key: Expr, offset: Expr) -> Floats:
        return [x for column, _ in self._k_columns for x in self._reader.key(key, offset, column, self._tiling.vector)]

    def _value(self, offset: Expr) -> Floats:
        return [x for column, _ in self._v_columns for x in self._reader.value(offset, column, self._tiling.vector)]

    def _accumulate(self, scores: Local, values: Iterable[Floats]) -> None:
        rows = range(self._tiling.rows)
        self._rescale([let("best", tree(maximum, scores.row(row))) for row in rows])
        bases = [base_of(self._top[row]) for row in rows]
        for index, value in enumerate(values):
            for row, base in enumerate(bases):
                weight = let("weight", self._dialect.exp2(scores[row, index] - base))
                self._total[row] += weight
                for column, element in enumerate(value):
                    self._sums[row, column] += weight * element

    def _rescale(self, bests: list[Expr]) -> None:
        """One branch for all the rows leaves the compiler longer runs to schedule."""
        with when(any_of(*(outgrown(self._top[row], best) for row, best in enumerate(bests)))):
            for row, best in enumerate(bests):
                self._top[row], factor = raise_top(self._dialect, self._top[row], best)
                self._total[row] *= factor
                for column in range(self._sums.shape[1]):
                    self._sums[row, column] *= factor
