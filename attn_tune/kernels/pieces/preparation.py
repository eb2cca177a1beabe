"""What happens to rows in shared memory before tensor cores read them: RoPE, and the widening of FP8."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from attn_tune.kernels.dialects.cuda import CudaDialect
from attn_tune.kernels.dialects.dialect import Floats
from attn_tune.kernels.emit import Expr, Local, divide, let, remainder, stride_loop
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.copies import CHUNK_BYTES, LINE_CHUNKS, SharedRows
from attn_tune.kernels.pieces.rope import TileRows
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.problem.dtypes import item_bytes

RUN = 8  # columns that a thread reads together


@dataclass(frozen=True)
class Crew:
    """Threads that share out the parts of some rows."""

    thread: Expr
    threads: int
    rows: Expr
    first_row: Expr = 0

    @contextmanager
    def items(self, rows: Expr, parts: int) -> Iterator[tuple[Expr, Expr]]:
        """A loop over this thread's parts of the first rows. Where it can, a thread keeps to one part."""
        with stride_loop("item", self.thread, rows * parts, self.threads) as item:
            part = remainder(item if self.threads % parts else self.thread, parts)
            yield let("row", self.first_row + divide(item, parts)), let("part", part)


class Preparation:
    """Its callers set the barriers. A source that needs no widening is its own target."""

    def __init__(self, tile: Tile, dialect: CudaDialect, shared: Memory) -> None:
        self._tile, self._dialect, self._shared, self._reader = tile, dialect, shared, TileRows(tile, dialect)

    def rotate_queries(self, thread: Expr, threads: int, rows: SharedRows) -> None:
        crew = Crew(thread, threads, self._tile.rows)
        self._rotate(crew, rows, rows, lambda row: self._reader.query_position(self._tile.row(row)))

    def keys(self, crew: Crew, source: SharedRows, target: SharedRows, first_key: Expr, columns: int) -> None:
        if rotated := self._tile.access.spec.rotary_dim:
            self._rotate(crew, source, target, lambda row: self._reader.key_position(first_key + row))
        self._widen(crew, source, target, rotated, columns)

    def values(self, crew: Crew, source: SharedRows, target: SharedRows) -> None:
        self._widen(crew, source, target, 0, self._tile.access.spec.v_dim)

    def _widen(self, crew: Crew, source: SharedRows, target: SharedRows, first_column: int, end: int) -> None:
        if source.dtype == target.dtype or not (parts := (end - first_column) // RUN):
            return
        words, period = self._shared.viewed_as("uint32"), crew.rows if crew.rows % LINE_CHUNKS else LINE_CHUNKS
        further = range(0, crew.rows, period)  # the swizzle repeats, so these rows lie at constant distances
        with crew.items(period, parts) as (row, part):
            column, narrow = first_column + part * RUN, Local("narrow", (len(further), RUN // 4), "uint32")
            start = let("source", source.byte(row, column) >> 2)
            targets = [let("target", x >> 2) for x in _pieces(target, row, column)]
            for i, rows in enumerate(further):  # all before any store, which the compiler would not let them pass
                narrow[i, 0] = words.load(start + rows * source.row_step // 4, RUN // 4, aligned=True)
            for i, rows in enumerate(further):
                wide = [x for word in narrow.row(i) for x in self._dialect.widen_fp8_word(word, target.dtype)]
                for number, start in enumerate(targets):
                    self._dialect.store_words(words, start + rows * target.row_step // 4, wide[4 * number :][:4])

    def _rotate(self, crew: Crew, source: SharedRows, target: SharedRows, position: Callable[[Expr], Expr]) -> None:
        dialect, rotator = self._dialect, self._reader.rotator
        assert rotator is not None
        parts = rotator.rotary_dim // (2 * RUN)
        with crew.items(crew.rows, parts) as (row, part):
            runs = (2 * part, 2 * part + 1) if rotator.interleaved else (part, part + parts)
            first, second = (self._load(source, row, run * RUN) for run in runs)
            if rotator.interleaved:
                values = dialect.zip(*rotator.turn(*dialect.unzip(first + second), part * RUN, RUN, position(row)))
                halves = values[:RUN], values[RUN:]
            else:
                halves = rotator.turn(first, second, part * RUN, RUN, position(row))
            for run, half in zip(runs, halves, strict=True):
                self._store(target, row, run * RUN, half)

    def _load(self, rows: SharedRows, row: Expr, column: Expr) -> Floats:
        memory, starts, size = self._shared.viewed_as(rows.dtype), _pieces(rows, row, column), item_bytes(rows.dtype)
        loads = (self._dialect.load_floats(memory, divide(x, size), RUN // len(starts), aligned=True) for x in starts)
        return [value for values in loads for value in values]

    def _store(self, rows: SharedRows, row: Expr, column: Expr, values: Floats) -> None:
        memory, starts, size = self._shared.viewed_as(rows.dtype), _pieces(rows, row, column), item_bytes(rows.dtype)
        each = RUN // len(starts)
        for number, start in enumerate(starts):
            self._dialect.store_floats(memory, divide(start, size), values[number * each :][:each], aligned=True)


def _pieces(rows: SharedRows, row: Expr, column: Expr) -> list[Expr]:
    """Where the parts of a run start, in bytes. Each lies in one chunk."""
    return [rows.byte(row, column + first) for first in range(0, RUN, CHUNK_BYTES // item_bytes(rows.dtype))]
