"""Attention on tensor cores.

Each team streams its share of a tile's keys through a ring of stages in shared memory. Decode uses teams of one warp,
which need no barrier; prefill uses one team, whose warps have different rows.
"""

import operator
from functools import partial

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, lane_reduce, sync_block
from attn_tune.kernels.dialects.dialect import Launch, Place
from attn_tune.kernels.emit import (
    INFINITY,
    Cell,
    Expr,
    Local,
    all_of,
    any_of,
    let,
    maximum,
    select,
    stride_loop,
    tree,
    when,
)
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.mma.layout import Seat
from attn_tune.kernels.mma.loads import KeyLoader, await_copies, commit_copies, copy_queries, rotate_rows
from attn_tune.kernels.mma.products import Products
from attn_tune.kernels.mma.rules import MmaTiling
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.block import Staging, Sums, block_launch
from attn_tune.kernels.pieces.rope import TileRows
from attn_tune.kernels.pieces.scores import Scorer
from attn_tune.kernels.pieces.softmax import base_of, outgrown, raise_top
from attn_tune.kernels.pieces.tile import Tile

ROW_LANES = 4  # lanes that hold one row of an accumulator


def generate(access: Access, tiling: MmaTiling, dialect: CudaDialect) -> list[Launch]:
    return [block_launch(access, tiling, dialect, partial(_attend, tiling, dialect))]


def _attend(tiling: MmaTiling, dialect: CudaDialect, tile: Tile, place: Place, shared: Memory) -> Sums:
    seat = Seat.of(tiling, place, shared)
    loader, reader, ahead = KeyLoader(seat, tile), TileRows(tile, dialect), tiling.stages - 1
    steps, first, end = tile.steps(tiling.keys)
    first = let("first_step", first + seat.team)

    def look_up(step: Expr) -> list[list[Expr]]:
        return loader.look_up(steps.first_key(step), step < end)

    def copy(step: Expr, entries: list[list[Expr]], slot: Expr) -> None:
        with when(step < end):
            loader.copy(steps.first_key(step), entries, slot)
        commit_copies()

    # Page-table entries are loaded a step before their use, the first ones all at once and ahead of the queries.
    early = [look_up(first + slot * tiling.teams) for slot in range(tiling.stages)]
    copy_queries(seat, tile)
    commit_copies()
    for slot in range(ahead):
        copy(first + slot * tiling.teams, early[slot], slot)
    upcoming = [[Cell("entry", word) for word in entry] for entry in early[ahead]]
    await_copies(ahead)
    sync_block()
    if reader.rotator:
        workers = place.thread, place.threads
        rotate_rows(
            seat,
            reader.rotator,
            0,
            (tile.rows, tiling.q_row_bytes),
            workers,
            lambda row: reader.query_position(tile.row(row)),
        )
        sync_block()

    warp, oldest = _Warp(seat, tile, dialect), Cell("oldest_slot", 0)
    with stride_loop("step", first, end, tiling.teams) as step:
        current, first_key = let("slot", oldest.value), steps.first_key(step)
        await_copies(ahead - 1)
        seat.sync_team()  # this step's keys have arrived, and no warp still reads the last step's
        entries = [[cell.value for cell in entry] for entry in upcoming]
        copy(
            let("later_step", step + ahead * tiling.teams),
            entries,
            let("free_slot", select(current == 0, ahead, current - 1)),
        )
        for cells, words in zip(upcoming, look_up(step + tiling.stages * tiling.teams), strict=True):
            for cell, word in zip(cells, words, strict=True):
                cell.value = word
        if reader.rotator:
            shape, workers = (
                (tiling.keys, tiling.k_row_bytes),
                (seat.team_warp * WARP + seat.lane, tiling.team_warps * WARP),
            )
            rotate_rows(
                seat,
                reader.rotator,
                seat.k_tile(current),
                shape,
                workers,
                lambda row: reader.key_position(first_key + row),
            )
            seat.sync_team()
        warp.add_keys(first_key, current)
        oldest.value = select(current == ahead, 0, current + 1)
    return Sums(loader.bad.value, warp.stage)


class _Warp:
    """The softmax over a warp's rows. A lane has two rows of each 16, called halves, and a quarter of their keys."""

    def __init__(self, seat: Seat, tile: Tile, dialect: CudaDialect) -> None:
        self._seat, self._tile, self._dialect, self._tiling = seat, tile, dialect, seat.tiling
        self._products, self._scorer = Products(seat, dialect), Scorer(tile, dialect)
        halves = [(row_tile, half) for row_tile in range(self._products.row_tiles) for half in (0, 1)]
        real = -(-self._tiling.most_rows // 8)  # in decode, rows that no tile has get no softmax
        self._halves, self._idle_halves = halves[:real], halves[real:]
        self._rows = {where: self._scorer.row(self._row_number(*where)) for where in self._halves}
        self._seen_by_any = tile.seen_by_any(seat.first_row, self._tiling.warp_rows)
        self._seen_by_all = tile.seen_by_all(seat.first_row, self._tiling.warp_rows)
        self._top = Local("top", (self._products.row_tiles, 2), fill=-INFINITY)
        self._total = Local("total", (self._products.row_tiles, 2), fill=0.0)

    def _row_number(self, row_tile: int, half: int) -> Expr:
        return self._seat.first_row + 16 * row_tile + 8 * half + (self._seat.lane >> 2)

    def _elements(self, row_tile: int, half: int) -> list[tuple[tuple[int, int, int], int]]:
        """A row's scores in this lane: the index of each, and how far its key is from the lane's first."""
        return [
            ((row_tile, part, 2 * half + e), 8 * part + e) for part in range(self._tiling.keys // 8) for e in (0, 1)
        ]

    def add_keys(self, first_key: Expr, slot: Expr) -> None:
        has_work = all_of(self._seat.first_row < self._tile.rows, self._seen_by_any.meets(first_key, self._tiling.keys))
        with when(self._tiling.row_warps == 1 or has_work):
            scores = self._products.scores(slot)
            self._score(scores, first_key)
            self._rescale(scores)
            for where in self._halves:
                base = base_of(self._top[where])
                for index, _ in self._elements(*where):
                    scores[index] = self._dialect.exp2(scores[index] - base)
                self._total[where] += tree(operator.add, [scores[index] for index, _ in self._elements(*where)])
            for where in self._idle_halves:
                for index, _ in self._elements(*where):
                    scores[index] = 0.0
            self._products.add_values(scores, slot)

    def _score(self, scores: Local, first_key: Expr) -> None:
        lane_key = let("lane_key", first_key + (self._seat.lane & 3) * 2)
        for where, row in self._rows.items():
            for index, offset in self._elements(*where):
                scores[index] = self._scorer.score(scores[index], row, lane_key, offset)
        with when(self._scorer.needs_mask(self._seen_by_all, first_key, self._tiling.keys)):
            for where, row in self._rows.items():
                for index, offset in self._elements(*where):
                    scores[index] = self._scorer.masked(scores[index], row, lane_key + offset)

    def _rescale(self, scores: Local) -> None:
        best = {
            where: let("best", tree(maximum, [scores[i] for i, _ in self._elements(*where)])) for where in self._halves
        }
        with when(self._dialect.lane_any(any_of(*(outgrown(self._top[where], best[where]) for where in self._halves)))):
            for where in self._halves:
                row_best = lane_reduce(maximum, best[where], ROW_LANES)
                self._top[where], factor = raise_top(self._dialect, self._top[where], row_best)
                self._total[where] *= factor
                self._products.scale_sums(*where, factor)

    def stage(self, staging: Staging) -> None:
        seat, tiling = self._seat, self._tiling
        exact_width = tiling.warp_dims * tiling.dim_warps == tiling.spec.v_dim
        for where in self._halves:
            row, total = let("row", self._row_number(*where)), lane_reduce(operator.add, self._total[where], ROW_LANES)
            with when(row < self._tile.rows):
                for column, sums in self._products.row_sums(*where):
                    with when(exact_width or column < tiling.spec.v_dim):
                        staging.store_sums(seat.team, row, column, sums)
                with when(all_of((seat.lane & 3) == 0, seat.first_column == 0)):
                    staging.store_weights(seat.team, row, self._top[where], total)
