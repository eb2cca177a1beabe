"""What happens to rows in shared memory before tensor cores read them: RoPE, and the widening of FP8."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched

from attn_tune.kernels.dialects.cuda import CudaDialect
from attn_tune.kernels.dialects.dialect import Floats
from attn_tune.kernels.emit import Expr, Local, divide, let, loop, reinterpret, remainder, stride_loop
from attn_tune.kernels.memory import Memory, pointer_type
from attn_tune.kernels.pieces.copies import CHUNK_BYTES, LINE_CHUNKS, SharedRows
from attn_tune.kernels.pieces.rope import Phase, Rotator, TileRows
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.problem.dtypes import item_bytes

RUN, MOST_WIDENED = 8, 8  # columns and rows that a thread widens together
PAIRS, ROWS_TOGETHER = 4, 4  # that it rotates together
START_ROWS = 1.5  # take as long as a thread's first phase
MOST_CHAINED = 16  # phases that follow from one. Each adds an error of about 2^-22

Phases = Callable[[Expr, int], Iterator[Phase]]  # of so many rows from one on


@dataclass(frozen=True)
class Crew:
    """Threads that share out the parts of some rows."""

    thread: Expr
    threads: int
    rows: int
    first_row: Expr = 0  # a multiple of `rows`

    @contextmanager
    def items(self, rows: int, parts: int, apart: int = 1) -> Iterator[tuple[Expr, Expr]]:
        """A loop over this thread's parts of so many rows, from the first. Where it can, a thread keeps to one part."""
        with stride_loop("item", self.thread, rows * parts, self.threads) as item:
            part = remainder(item if self.threads % parts else self.thread, parts)
            yield let("row", self.first_row + divide(item, parts) * apart), let("part", part)

    def period(self, parts: int) -> int:
        """How far apart a thread's rows can be, so that one address serves them all. The swizzle repeats each 8."""
        if self.rows % LINE_CHUNKS:
            return self.rows
        return LINE_CHUNKS if self.threads % parts else math.gcd(self.threads // parts, LINE_CHUNKS)

    def run_rows(self, parts: int) -> int:
        """How many consecutive rows a thread should take, so that the crew ends soonest."""
        runs = (run for run in range(1, MOST_CHAINED + 1) if self.rows % run == 0)
        return min(runs, key=lambda run: -(-self.rows // run * parts // self.threads) * (START_ROWS + run))


def _exact(rotator: Rotator, position: Callable[[Expr], Expr], alike: int, _: Expr, pair: Expr) -> Phases:
    """Each run of `alike` rows has one position."""

    def phases(row: Expr, count: int) -> Iterator[Phase]:
        each = math.gcd(alike, count)
        for further in range(0, count, each):
            yield from [rotator.phase(pair, PAIRS, position(row + further))] * each

    return phases


def _chained(rotator: Rotator, position: Callable[[Expr], Expr], first_row: Expr, pair: Expr) -> Phases:
    """At rising positions each phase follows from the last, in a third of the instructions."""
    step, held = rotator.step(pair, PAIRS), Local("phase", (2, PAIRS))

    def hold(phase: tuple[Floats, Floats]) -> None:
        for index, value in enumerate(phase[0] + phase[1]):
            held[divmod(index, PAIRS)] = value

    def phases(_: Expr, count: int) -> Iterator[Phase]:
        for _ in range(count):
            yield Phase(held.row(0), held.row(1))
            hold(step.turn(held.row(0), held.row(1)))

    hold(rotator.phase(pair, PAIRS, position(first_row)))
    return phases


class Preparation:
    """Its callers set the barriers. A source that needs no widening is its own target."""

    def __init__(self, tile: Tile, dialect: CudaDialect, shared: Memory) -> None:
        self._tile, self._dialect, self._shared, self._reader = tile, dialect, shared, TileRows(tile, dialect)

    def rotate_queries(self, crew: Crew, rows: SharedRows) -> None:
        def position(row: Expr) -> Expr:
            return self._reader.query_position(self._tile.row(row))

        assert self._reader.rotator is not None
        self._rotate(crew, rows, rows, partial(_exact, self._reader.rotator, position, self._tile.access.spec.group))

    def keys(self, crew: Crew, source: SharedRows, target: SharedRows, first_key: Expr, columns: int) -> None:
        def position(row: Expr) -> Expr:
            return self._reader.key_position(first_key + row)

        if rotator := self._reader.rotator:
            exact, chained = partial(_exact, rotator, position, 1), partial(_chained, rotator, position)
            self._rotate(crew, source, target, exact if target.dtype == "float32" else chained)
        self._widen(crew, source, target, self._tile.access.spec.rotary_dim, columns)

    def values(self, crew: Crew, source: SharedRows, target: SharedRows) -> None:
        self._widen(crew, source, target, 0, self._tile.access.spec.v_dim)

    def _widen(self, crew: Crew, source: SharedRows, target: SharedRows, first_column: int, end: int) -> None:
        if source.dtype == target.dtype or not (parts := (end - first_column) // RUN):
            return
        period = crew.period(parts)
        with crew.items(period, parts) as (row, part):
            column, further = first_column + part * RUN, range(0, crew.rows, period)
            (read,), writes = (_pieces(rows, row, column, RUN) for rows in (source, target))
            for together in batched(further, MOST_WIDENED):
                narrow = Local("narrow", (len(together), RUN // 4), "uint32")
                for i, rows in enumerate(together):  # all before any store, which the compiler would not let them pass
                    memory, offset = self._below(source, read, rows, "uint32")
                    narrow[i, 0] = memory.load(offset, RUN // 4)
                for i, rows in enumerate(together):
                    wide = [x for word in narrow.row(i) for x in self._dialect.widen_fp8_word(word, target.dtype)]
                    for number, write in enumerate(writes):
                        self._dialect.store_words(*self._below(target, write, rows, "uint32"), wide[4 * number :][:4])

    def _rotate(
        self, crew: Crew, source: SharedRows, target: SharedRows, start: Callable[[Expr, Expr], Phases]
    ) -> None:
        """`start` is given a thread's first row and its first pair."""
        dialect, spec = self._dialect, self._tile.access.spec
        parts = spec.rotary_dim // (2 * PAIRS)
        run = crew.run_rows(parts)
        together = math.gcd(run, ROWS_TOGETHER)
        with crew.items(crew.rows // run, parts, run) as (first_row, part):
            pair = let("pair", part * PAIRS)
            columns = [2 * pair] if spec.rope_interleaved else [pair, pair + spec.rotary_dim // 2]
            phases = start(first_row, pair)
            with loop("turn", run // together, unroll=1) as turn:
                row, count = let("row", first_row + turn * together), 2 * PAIRS // len(columns)
                reads, writes = (
                    [x for column in columns for x in _pieces(rows, row, column, count)] for rows in (source, target)
                )
                loaded = [self._load(source, reads, further) for further in range(together)]  # before any store
                for further, (phase, values) in enumerate(zip(phases(row, together), loaded, strict=True)):
                    if spec.rope_interleaved:
                        turned = dialect.zip(*phase.turn(*dialect.unzip(values)))
                    else:
                        turned = [x for half in phase.turn(values[:PAIRS], values[PAIRS:]) for x in half]
                    self._store(target, writes, further, turned)

    def _load(self, rows: SharedRows, starts: list[Expr], further: int) -> Floats:
        places, each = [self._below(rows, start, further, rows.dtype) for start in starts], 2 * PAIRS // len(starts)
        return [x for place in places for x in self._dialect.load_floats(*place, each, aligned=True)]

    def _store(self, rows: SharedRows, starts: list[Expr], further: int, values: Floats) -> None:
        for start, own in zip(starts, batched(values, len(values) // len(starts)), strict=True):
            self._dialect.store_floats(*self._below(rows, start, further, rows.dtype), list(own), aligned=True)

    def _below(self, rows: SharedRows, start: Expr, further: int, dtype: str) -> tuple[Memory, int]:
        """The same column so many rows on, from a row whose number shares none of their three lowest bits.

        Only the swizzle is in the pointer. The offset becomes a constant of the instruction.
        """
        pointer = self._shared.address(start ^ further % LINE_CHUNKS * CHUNK_BYTES)
        return Memory(reinterpret(pointer_type(dtype), pointer), dtype), further * rows.row_step // item_bytes(dtype)


def _pieces(rows: SharedRows, row: Expr, column: Expr, count: int) -> list[Expr]:
    """Where the parts of `count` columns start, in bytes. Each lies in one chunk."""
    firsts = range(0, count, CHUNK_BYTES // item_bytes(rows.dtype))
    return [let("byte", rows.byte(row, column + first)) for first in firsts]
