"""What happens to rows in shared memory before the products read them: RoPE, and the widening of FP8."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, sync_block
from attn_tune.kernels.dialects.dialect import Floats
from attn_tune.kernels.emit import Expr, divide, let, remainder, stride_loop
from attn_tune.kernels.mma.layout import Seat, SharedRows
from attn_tune.kernels.pieces.copies import CHUNK_BYTES, swizzled
from attn_tune.kernels.pieces.rope import TileRows
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.problem.dtypes import item_bytes

RUN = 8  # columns that a thread reads together


@dataclass(frozen=True)
class _Crew:
    """Threads that share out the parts of some rows."""

    thread: Expr
    threads: int
    rows: Expr

    @contextmanager
    def items(self, parts: int, unroll: int) -> Iterator[tuple[Expr, Expr]]:
        """A loop over this thread's rows and parts. If it can keep to one part, its frequencies are read once."""
        with stride_loop("item", self.thread, self.rows * parts, self.threads, unroll) as item:
            part = remainder(item if self.threads % parts else self.thread, parts)
            yield let("row", divide(item, parts)), let("part", part)


class Preparation:
    """Each public method ends with a barrier, unless the spec leaves it nothing to do."""

    def __init__(self, seat: Seat, tile: Tile, dialect: CudaDialect) -> None:
        self._seat, self._tile, self._dialect, self._reader = seat, tile, dialect, TileRows(tile, dialect)

    def queries(self) -> None:
        seat, tile, reader = self._seat, self._tile, self._reader
        if reader.rotator:
            crew = _Crew(seat.thread, seat.tiling.block_threads, tile.rows)
            self._rotate(crew, seat.queries, seat.queries, lambda row: reader.query_position(tile.row(row)))
            sync_block()

    def step(self, first_key: Expr, slot: Expr) -> None:
        seat, tiling, spec, reader = self._seat, self._seat.tiling, self._seat.tiling.spec, self._reader
        crew = _Crew(seat.team_warp * WARP + seat.lane, tiling.team_warps * WARP, tiling.keys)
        stage, operands = seat.stage(slot), seat.operands(slot)
        if reader.rotator:
            self._rotate(crew, stage.k, operands.k, lambda row: reader.key_position(first_key + row))
        if tiling.widens and spec.rotary_dim < tiling.score_dims:
            self._widen(crew, stage.k, operands.k, spec.rotary_dim, tiling.score_dims)
        if tiling.widens and not spec.v_in_k:
            self._widen(crew, stage.v, operands.v, 0, spec.v_dim)
        if reader.rotator or tiling.widens:
            seat.sync_team()

    def _widen(self, crew: _Crew, source: SharedRows, target: SharedRows, first_column: int, end: int) -> None:
        with crew.items((end - first_column) // RUN, unroll=4) as (row, part):
            run = first_column // RUN + part
            self._store(target, row, run, self._load(source, row, run))

    def _rotate(self, crew: _Crew, source: SharedRows, target: SharedRows, position: Callable[[Expr], Expr]) -> None:
        dialect, rotator = self._dialect, self._reader.rotator
        assert rotator is not None
        parts = rotator.rotary_dim // (2 * RUN)
        with crew.items(parts, unroll=2) as (row, part):
            runs = (2 * part, 2 * part + 1) if rotator.interleaved else (part, part + parts)
            first, second = (self._load(source, row, run) for run in runs)
            if rotator.interleaved:
                values = dialect.zip(*rotator.turn(*dialect.unzip(first + second), part * RUN, RUN, position(row)))
                halves = values[:RUN], values[RUN:]
            else:
                halves = rotator.turn(first, second, part * RUN, RUN, position(row))
            for run, half in zip(runs, halves, strict=True):
                self._store(target, row, run, half)

    def _load(self, rows: SharedRows, row: Expr, run: Expr) -> Floats:
        memory, (offsets, each) = self._seat.shared.viewed_as(rows.dtype), _pieces(rows, row, run)
        return [value for offset in offsets for value in self._dialect.load_floats(memory, offset, each, aligned=True)]

    def _store(self, rows: SharedRows, row: Expr, run: Expr, values: Floats) -> None:
        memory, (offsets, each) = self._seat.shared.viewed_as(rows.dtype), _pieces(rows, row, run)
        for number, offset in enumerate(offsets):
            self._dialect.store_floats(memory, offset, values[number * each :][:each], aligned=True)


def _pieces(rows: SharedRows, row: Expr, run: Expr) -> tuple[list[Expr], int]:
    """The offsets of a run's parts, each of which lies in one chunk, and the columns in a part."""
    size = item_bytes(rows.dtype)
    each = min(RUN, CHUNK_BYTES // size)
    starts = [(run * RUN + column) * size for column in range(0, RUN, each)]
    places = [swizzled(row, divide(x, CHUNK_BYTES), rows.row_bytes) + remainder(x, CHUNK_BYTES) for x in starts]
    return [divide(rows.start + place, size) for place in places], each
