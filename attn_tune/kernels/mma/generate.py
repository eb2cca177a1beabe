"""Attention on tensor cores.

Each team streams its share of a tile's keys through a ring of stages in shared memory. Decode uses teams of one warp,
which need no barrier; prefill uses one team, whose warps have different rows.
"""

from collections.abc import Callable
from functools import partial

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, sync_block
from attn_tune.kernels.dialects.dialect import Launch, Place
from attn_tune.kernels.emit import Cell, Expr, all_of, let, select, stride_loop, when
from attn_tune.kernels.family import ceil_to
from attn_tune.kernels.gpu_rules import LINE_BYTES
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.mma.float32 import Float32Products
from attn_tune.kernels.mma.layout import Seat
from attn_tune.kernels.mma.loads import KeyLoader
from attn_tune.kernels.mma.products import Fp8Products, Products
from attn_tune.kernels.mma.rules import MmaTiling, operand_dtype
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.block import Staging, Sums, block_launch
from attn_tune.kernels.pieces.copies import await_copies, commit_copies, copy_queries
from attn_tune.kernels.pieces.fragment_output import store_fragment_row
from attn_tune.kernels.pieces.fragments import FragmentRows
from attn_tune.kernels.pieces.output import poisoned
from attn_tune.kernels.pieces.preparation import Crew, Preparation
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.problem.dtypes import FP8

PRODUCTS = {FP8: Fp8Products, "float32": Float32Products}


def generate(access: Access, tiling: MmaTiling, dialect: CudaDialect) -> list[Launch]:
    return [block_launch(access, tiling, dialect, partial(_attend, tiling, dialect))]


def _attend(
    tiling: MmaTiling, dialect: CudaDialect, tile: Tile, place: Place, shared: Memory, under_way: Callable[[], None]
) -> Sums:
    seat = Seat.of(tiling, place, shared)
    loader, preparation, ahead = KeyLoader(seat, tile), Preparation(tile, dialect, shared), tiling.stages - 1
    steps, first, end = tile.steps(tiling.keys)
    first = let("first_step", first + seat.team)

    def look_up(step: Expr) -> list[list[Expr]]:
        return loader.look_up(steps.first_key(step), step < end)

    def copy(step: Expr, entries: list[list[Expr]], slot: Expr) -> None:
        with when(all_of(step < end, loader.takes_part)):
            loader.copy(steps.first_key(step), entries, slot)
        commit_copies()

    # Page-table entries are loaded a step before their use, the first ones all at once and ahead of the queries.
    early = [look_up(first + slot * tiling.teams) for slot in range(tiling.stages)]
    size = ceil_to(tiling.most_rows, 8) if tiling.row_warps == 1 else tiling.tile_rows, tiling.score_dims
    copy_queries(tile, place.thread, place.threads, size, seat.shared_base, (tiling.q_row_bytes, LINE_BYTES))
    commit_copies()
    for slot in range(ahead):
        copy(first + slot * tiling.teams, early[slot], slot)
    upcoming = [[Cell("entry", word) for word in entry] for entry in early[ahead]]
    await_copies(ahead)
    sync_block()
    if tiling.spec.rotary_dim:
        preparation.rotate_queries(Crew(place.thread, place.threads, tiling.most_rows), seat.queries)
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
        if tiling.spec.rotary_dim or tiling.widens:
            _prepare(seat, preparation, first_key, current)
        with when(step == first):
            under_way()
        warp.add_keys(first_key, current)
        oldest.value = select(current == ahead, 0, current + 1)
    return Sums(loader.bad.value, warp.stage, warp.store if tiling.teams == 1 else None)


def _prepare(seat: Seat, preparation: Preparation, first_key: Expr, slot: Expr) -> None:
    tiling, stage, operands = seat.tiling, seat.stage(slot), seat.operands(slot)
    crew = Crew(seat.team_warp * WARP + seat.lane, tiling.team_warps * WARP, tiling.keys)
    preparation.keys(crew, stage.k, operands.k, first_key, tiling.score_dims)
    if not tiling.spec.v_in_k:
        preparation.values(crew, stage.v, operands.v)
    seat.sync_team()


class _Warp:
    def __init__(self, seat: Seat, tile: Tile, dialect: CudaDialect) -> None:
        self._seat, self._tile, self._tiling, self._dialect = seat, tile, seat.tiling, dialect
        self._products = PRODUCTS.get(operand_dtype(seat.tiling.spec), Products)(seat, dialect)
        self._rows = FragmentRows(
            tile, dialect, seat.lane, seat.first_row, seat.tiling.warp_rows, seat.tiling.most_rows
        )
        self._seen_by_any = tile.seen_by_any(seat.first_row, self._tiling.warp_rows)

    def add_keys(self, first_key: Expr, slot: Expr) -> None:
        has_work = all_of(self._seat.first_row < self._tile.rows, self._seen_by_any.meets(first_key, self._tiling.keys))
        with when(self._tiling.row_warps == 1 or has_work):
            scores = self._products.scores(slot)
            self._rows.weigh(scores, first_key, lambda where, factor: self._products.scale_sums(*where, factor))
            self._products.add_values(scores, slot)

    def store(self, bad: Expr) -> None:
        seat, tile, tiling = self._seat, self._tile, self._tiling
        columns = seat.first_column, tiling.spec.v_dim - tiling.warp_dims * (tiling.dim_warps - 1)
        with when(tiling.row_warps == 1 or seat.first_row < tile.rows):
            for where in self._rows.halves:
                weights = self._rows.top[where], poisoned(tile.access, self._rows.total(where), bad)
                row, runs = let("row", self._rows.number(where)), [x for _, x in self._products.row_sums(*where)]
                store_fragment_row(tile, self._dialect, seat.lane, row, weights, columns, runs)

    def stage(self, staging: Staging) -> None:
        seat, tiling = self._seat, self._tiling
        exact_width = tiling.warp_dims * tiling.dim_warps == tiling.spec.v_dim
        for where in self._rows.halves:
            row, total = let("row", self._rows.number(where)), self._rows.total(where)
            with when(row < self._tile.rows):
                for column, sums in self._products.row_sums(*where):
                    with when(exact_width or column < tiling.spec.v_dim):
                        staging.store_sums(seat.team, row, column, sums)
                with when(all_of((seat.lane & 3) == 0, seat.first_column == 0)):
                    staging.store_weights(seat.team, row, self._rows.top[where], total)
