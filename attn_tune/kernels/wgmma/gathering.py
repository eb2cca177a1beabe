"""Loading without TMA, for keys that lie in small pages, or that must be widened or rotated first.

Each loading warp copies its share of a step's rows by cp.async, and prepares them itself, so no warp waits for
another. Keys and values take turns: the ones are on their way while the others are prepared.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, fence_for_async_readers, sync_warp
from attn_tune.kernels.emit import Cell, Expr, all_of, cast, divide, let, loop, maximum, negate, when
from attn_tune.kernels.gpu_rules import LINE_BYTES
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.copies import (
    LINE_CHUNKS,
    ROWS_AT_ONCE,
    SharedRows,
    await_copies,
    commit_copies,
    copy_row,
    key_policy,
)
from attn_tune.kernels.pieces.preparation import Crew, Preparation
from attn_tune.kernels.wgmma.loads import load_queries
from attn_tune.kernels.wgmma.orders import Order
from attn_tune.kernels.wgmma.rings import GROUP_WARPS, Cursor, Ring, Rings
from attn_tune.kernels.wgmma.rules import WgmmaTiling
from attn_tune.kernels.wgmma.sizes import GROUP_THREADS


class _Found(NamedTuple):
    """The row of a step that this lane has looked up."""

    offset: Expr
    wanted: Expr


class _Stream:
    """A warp's rows of the keys or of the values. FP8 arrives in a `dock`, and is widened from there into the ring."""

    def __init__(
        self, tiling: WgmmaTiling, dialect: CudaDialect, crew: Crew, ring: Ring, dock: int, dtype: str
    ) -> None:
        self._dialect, self._crew, self._ring, self._dtype = dialect, crew, ring, dtype
        self._started, self._finished, self._docks = Cursor(ring, fills=True), Cursor(ring, fills=True), tiling.spec.fp8
        self._dock = SharedRows(dock, LINE_BYTES, tiling.spec.kv_dtype, tiling.keys * LINE_BYTES)

    def _slot(self, cursor: Cursor) -> SharedRows:
        return self._dock._replace(start=let("slot", cursor.offset), dtype=self._dtype)

    def start(self, memory: Memory, found: _Found, widths: tuple[int, int], policy: Expr) -> None:
        lane, rows, flag = self._crew.thread, self._dock, cast(found.wanted, "int32")
        if not self._docks:
            self._started.wait()
            rows = self._slot(self._started)
            self._started.advance()
        for first in range(0, self._crew.rows, ROWS_AT_ONCE):
            own = first + divide(lane, LINE_CHUNKS)
            offset, wanted = (self._dialect.from_lane(x, own) for x in (found.offset, flag))
            target = rows.lane_target(self._ring.base, self._crew.first_row + own, lane)
            copy_row(lane, memory, offset, wanted != 0, widths, target, rows.line_step, policy)

    def finish(self, prepare: Callable[[Crew, SharedRows, SharedRows], None], later: int) -> None:
        """Of the oldest step that was started. So many later groups of copies may still be on their way."""
        await_copies(later)
        sync_warp()
        if self._docks:
            self._finished.wait()
        slot = self._slot(self._finished)
        prepare(self._crew, self._dock if self._docks else slot, slot)
        fence_for_async_readers()
        sync_warp()
        self._finished.pass_on(self._crew.thread == 0)


class Gatherer:
    """One loading warp."""

    def __init__(self, tiling: WgmmaTiling, dialect: CudaDialect, rings: Rings, warp: Expr, lane: Expr) -> None:
        self._tiling, self._dialect, self._rings, self._lane = tiling, dialect, rings, lane
        self._thread, rows = let("thread", warp * WARP + lane), tiling.keys // (GROUP_WARPS * tiling.load_groups)
        self._crew, self._q = Crew(lane, WARP, rows, let("first_row", warp * rows)), Cursor(rings.q, fills=True)
        self._k = _Stream(tiling, dialect, self._crew, rings.k, 0, tiling.spec.dtype)
        self._v = _Stream(tiling, dialect, self._crew, rings.v, tiling.dock_bytes[0], tiling.value_dtype)

    def load(self, order: Order, on_step: Callable[[Expr], None] = lambda _: None) -> Expr:
        """The queries, and the steps from the last to the first. Returns their number.

        `on_step` is told whether a step is the final one.
        """
        tiling, tile, spec = self._tiling, order.tile, self._tiling.spec
        steps, first, end = tile.steps(tiling.keys)
        count, policy = let("count", end - first), key_policy(tile)
        preparation = Preparation(tile, self._dialect, self._rings.k.shared)

        def own_key(turn: Expr) -> tuple[Expr, Expr]:
            key = let("key", steps.first_key(maximum(end - 1 - turn, 0)) + self._crew.first_row + self._lane)
            return key, let("seen", all_of(turn < count, self._lane < self._crew.rows, tile.span.has(key)))

        entry = [Cell("entry", word) for word in tile.look_up(*own_key(0))]  # is loaded a step before its use
        v_offset, wanted = Cell("v_offset", 0, "int64"), Cell("wanted", False)

        def start_keys(turn: Expr) -> None:
            with when(turn < count):
                key, seen = own_key(turn)
                k_offset, v_offset.value, bad = tile.locate(key, [cell.value for cell in entry])
                wanted.value = all_of(seen, negate(bad))
                if bad is not False:
                    with when(all_of(seen, bad)):
                        order.mark_bad()
                for cell, word in zip(entry, tile.look_up(*own_key(turn + 1)), strict=True):
                    cell.value = word
                self._k.start(tile.access.k, _Found(k_offset, wanted.value), (spec.head_dim, tiling.score_dims), policy)
            commit_copies()

        start_keys(0)
        load_queries(tiling, tile, self._q, self._thread, GROUP_THREADS * tiling.load_groups)
        with loop("turn", count, unroll=1) as turn:
            on_step(turn == count - 1)
            self._v.start(tile.access.v, _Found(v_offset.value, wanted.value), (spec.v_dim, spec.v_dim), policy)
            commit_copies()
            prepare_keys = partial(
                preparation.keys, first_key=steps.first_key(end - 1 - turn), columns=tiling.score_dims
            )
            if tiling.stages > 2 and not spec.fp8:  # the next keys have somewhere to go before these are ready
                start_keys(turn + 1)
                self._k.finish(prepare_keys, 2)
            else:
                self._k.finish(prepare_keys, 1)
                start_keys(turn + 1)
            self._v.finish(preparation.values, 1)
        return count
