"""The two products of a step, for a block of rows: queries by keys, and weights by values."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from attn_tune.kernels.cpu.addresses import Step
from attn_tune.kernels.cpu.rules import CpuTiling
from attn_tune.kernels.cpu.vectors import Accumulators, as_vector, folded, transposed, vectors_of
from attn_tune.kernels.emit import Expr, Local, divide, let, loop, spread, stride_loop
from attn_tune.kernels.pieces.rope import TileRows


class Panel(NamedTuple):
    """Columns of the values that go through the registers together."""

    column: Expr
    widths: list[int]  # of its vectors


def panels_of(tiling: CpuTiling) -> Iterator[Panel]:
    """For a Python `for`. The panels differ by one vector at most, since a narrow one would wait for its sums."""
    lanes, vectors = tiling.vector, tiling.v_columns // tiling.vector
    count, column = -(-vectors // tiling.register_vectors), 0
    sizes = [[lanes] * (vectors // count + (i < vectors % count)) for i in range(count)]
    sizes[-1][-1] -= tiling.v_columns - tiling.spec.v_dim
    for widths in map(list, dict.fromkeys(map(tuple, sizes))):
        with loop("panel", sizes.count(widths)) as number:
            yield Panel(let("column", column + number * sum(widths)), widths)
        column += sizes.count(widths) * sum(widths)


class Products(ABC):
    def __init__(self, tiling: CpuTiling, reader: TileRows, step: Step) -> None:
        self._tiling, self._reader, self._step = tiling, reader, step

    @abstractmethod
    def score(self, scores: Local, queries: Local, first_row: Expr, first: Expr) -> None:
        """For the panel of keys from `first` on."""

    @abstractmethod
    def _value(self, panel: Panel, index: Expr, vector: int) -> Expr: ...

    def _read_key(self, index: Expr, offset: Expr, column: Expr, count: int) -> Expr:
        return as_vector(self._reader.key(self._step.first_key + index, offset, column, count), self._tiling.vector)

    def _read_value(self, panel: Panel, index: Expr, vector: int) -> Expr:
        lanes, offset = self._tiling.vector, self._step.v(index)
        return as_vector(self._reader.value(offset, panel.column + vector * lanes, panel.widths[vector]), lanes)

    def _advance(self, keys: int, columns: int) -> None:
        """A block of rows is about to be multiplied by so many columns of so many keys or values."""
        tiling, spec = self._tiling, self._tiling.spec
        self._step.prefetcher.advance(keys * columns / (tiling.row_blocks * tiling.keys * (spec.head_dim + spec.v_dim)))

    def accumulate(self, sums: Local, weights: Local, first_row: Expr, count: Expr) -> None:
        """Over the step's first `count` keys."""
        tiling, lanes = self._tiling, self._tiling.vector
        for panel in panels_of(tiling):
            block = Accumulators(tiling.block_rows, len(panel.widths), lanes)
            with stride_loop("first", 0, count, tiling.key_panel) as first:
                self._advance(tiling.key_panel, sum(panel.widths))
                with loop("index", tiling.key_panel) as index:
                    self._add_value(block, weights, panel, first + index)
            for row in range(tiling.block_rows):
                for vector, value in enumerate(block.row(row)):
                    place = first_row + row, panel.column + vector * lanes
                    sums[place] = sums.vector(place, lanes) + value

    def _add_value(self, block: Accumulators, weights: Local, panel: Panel, index: Expr) -> None:
        block.add_products(
            lambda row: spread(weights[row, index], self._tiling.vector), lambda i: self._value(panel, index, i)
        )


class InPlace(Products):
    """For few rows. Keys and values go from memory to registers, and a score is a sum across lanes."""

    def score(self, scores: Local, queries: Local, first_row: Expr, first: Expr) -> None:
        tiling, lanes, rows = self._tiling, self._tiling.vector, self._tiling.block_rows
        together = min(1 << tiling.register_vectors.bit_length() - 1, lanes)
        partial = Local("partial", (rows, lanes // together, lanes))
        with loop("group", lanes // together) as group:
            index, block = let("index", first + group * together), Accumulators(rows, together, lanes)
            self._advance(together, tiling.spec.head_dim)
            offsets = [self._step.k(index + i) for i in range(together)]

            def add(column: Expr, count: int) -> None:
                block.add_products(
                    lambda row: queries.vector((first_row + row, column), lanes),
                    lambda i: self._read_key(index + i, offsets[i], column, count),
                )

            for column, count in vectors_of(tiling.spec.head_dim, lanes):
                add(column, count)
            for row in range(rows):
                partial[row, group, 0] = folded(block.row(row))
        for row in range(rows):
            groups = [let("partial", partial.vector((row, i, 0), lanes)) for i in range(lanes // together)]
            scores[row, first] = folded(groups, together)

    def _value(self, panel: Panel, index: Expr, vector: int) -> Expr:
        return self._read_value(panel, index, vector)


class Packed(Products):
    """For many rows. A step is widened to float32 once, the keys transposed, into panels that are read in order."""

    def __init__(self, tiling: CpuTiling, reader: TileRows, step: Step, count: Expr) -> None:
        super().__init__(tiling, reader, step)
        self._keys = Local("keys", tiling.keys * tiling.k_columns)
        self._values = Local("values", tiling.keys * tiling.v_columns)
        with stride_loop("first", 0, count, tiling.vector) as first:
            self._pack_keys(first)
            for panel in panels_of(tiling):
                with loop("index", tiling.vector) as index:
                    for vector in range(len(panel.widths)):
                        place = self._value_place(panel, first + index, vector)
                        self._values[place] = self._read_value(panel, first + index, vector)

    def _key_place(self, index: Expr, column: Expr) -> Expr:
        width = self._tiling.key_panel
        start = divide(index, width) * width
        return start * self._tiling.k_columns + column * width + (index - start)

    def _value_place(self, panel: Panel, index: Expr, vector: int) -> Expr:
        return panel.column * self._tiling.keys + (index * len(panel.widths) + vector) * self._tiling.vector

    def _pack_keys(self, first: Expr) -> None:
        lanes, columns = self._tiling.vector, self._tiling.k_columns
        plain = Local("plain_keys", (lanes, columns))
        with loop("index", lanes) as index:
            offset = self._step.k(first + index)
            for column, count in vectors_of(self._tiling.spec.head_dim, lanes):
                plain[index, column] = self._read_key(first + index, offset, column, count)
        with stride_loop("column", 0, columns, lanes) as column:
            for i, row in enumerate(transposed([let("key", plain.vector((i, column), lanes)) for i in range(lanes)])):
                self._keys[self._key_place(first, column + i)] = row

    def score(self, scores: Local, queries: Local, first_row: Expr, first: Expr) -> None:
        tiling, lanes = self._tiling, self._tiling.vector
        self._advance(tiling.key_panel, tiling.spec.head_dim)
        start = let("start", self._key_place(first, 0))
        block = Accumulators(tiling.block_rows, tiling.register_vectors, lanes)
        with loop("column", tiling.spec.head_dim) as column:
            block.add_products(
                lambda row: spread(queries[first_row + row, column], lanes),
                lambda i: self._keys.vector(start + column * tiling.key_panel + i * lanes, lanes),
            )
        for row in range(tiling.block_rows):
            for vector, value in enumerate(block.row(row)):
                scores[row, first + vector * lanes] = value

    def _value(self, panel: Panel, index: Expr, vector: int) -> Expr:
        return self._values.vector(self._value_place(panel, index, vector), self._tiling.vector)
