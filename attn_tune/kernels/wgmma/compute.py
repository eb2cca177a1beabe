"""The computing warpgroups.

One that scores runs Q K^T of a step beside the last step's weights times V, and the softmax beside both that and the
other warpgroups' products. For a wide head a second one holds the other half of the sums, and is relayed the weights.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, fence_for_async_readers, ptx, sync_threads
from attn_tune.kernels.emit import (
    Cell,
    Expr,
    Local,
    all_of,
    any_of,
    cast,
    divide,
    let,
    loop,
    remainder,
    select,
    when,
)
from attn_tune.kernels.gpu_rules import LINE_BYTES
from attn_tune.kernels.pieces.copies import CHUNK_BYTES, SharedRows
from attn_tune.kernels.pieces.fragment_output import store_fragment_row
from attn_tune.kernels.pieces.fragments import FragmentRows, Half
from attn_tune.kernels.pieces.output import poisoned
from attn_tune.kernels.pieces.preparation import Crew, Preparation
from attn_tune.kernels.pieces.rendezvous import Rendezvous
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.kernels.wgmma.orders import Order, Orders
from attn_tune.kernels.wgmma.products import Products, finish, pin
from attn_tune.kernels.wgmma.rings import MERGE_BARRIER, QUERY_BARRIERS, TURN_BARRIERS, Cursor, Rings
from attn_tune.kernels.wgmma.rules import WgmmaTiling
from attn_tune.kernels.wgmma.sizes import (
    EXPONENT_TURNS,
    GROUP_ROWS,
    GROUP_THREADS,
    PANEL,
    TENSOR_TURNS,
    TRAY_BYTES,
    WARP_ROWS,
)

HALVES: list[Half] = [(0, 0), (0, 1)]


class Warpgroup:
    """`warp` counts the computing warps. Subclasses fill `products.sums`, and give each row's top and total."""

    def __init__(self, tiling: WgmmaTiling, dialect: CudaDialect, rings: Rings, warp: Expr, lane: Expr) -> None:
        self._tiling, self._dialect, self._rings, self._lane = tiling, dialect, rings, lane
        self._group, self._thread = let("group", divide(warp, GROUP_THREADS // WARP)), let("thread", warp * WARP + lane)
        self._first_row = let("warp_row", remainder(warp, tiling.tile_rows // 16) * 16)
        self._v = Cursor(rings.v, fills=False)
        self._first_column = 0
        tray = replace(rings.q.shared.viewed_as("uint32"), base=tiling.ring_bytes + warp * TRAY_BYTES >> 2)
        self._tray = tray if tiling.shared_bytes > tiling.ring_bytes else None

    def _sum_tile(self, order: Order, products: Products, under_way: Callable[[], None]) -> list[Expr]:
        """The top and the total of this lane's first row, then of its second."""
        raise NotImplementedError

    def run(self, orders: Orders) -> None:
        threads = GROUP_THREADS * self._tiling.groups
        with orders.taken() as order:
            tile, products = order.own, Products(self._tiling)
            rendezvous = Rendezvous(tile, self._dialect, self._thread, threads, self._tiling.tile_rows)
            rendezvous.start()
            weights = self._sum_tile(order, products, rendezvous.glance)
            rendezvous.finish(order.most_alone)
            with when(self._first_row < tile.rows):
                self._store(tile, products, weights)
            rendezvous.merge(order.words, partial(sync_threads, MERGE_BARRIER, threads))

    def _start_sums(self, products: Products) -> None:
        self._v.wait()
        products.start_sums(self._v.address + self._first_column // PANEL * self._tiling.keys * LINE_BYTES)

    def _finish_sums(self, products: Products) -> None:
        finish(products.sums)
        self._v.release(self._lane)

    def _store(self, tile: Tile, products: Products, weights: list[Expr]) -> None:
        width = min(self._tiling.group_dims, tile.access.spec.v_dim - self._first_column)
        columns = self._first_column, width
        for where, *own in zip(HALVES, weights[::2], weights[1::2], strict=True):
            row = let("row", self._first_row + 8 * where[1] + (self._lane >> 2))
            runs = [products.row_sums(where, part) for part in range(width // 8)]
            store_fragment_row(tile, self._dialect, self._lane, row, tuple(own), columns, runs, self._tray)

    def _relay_offset(self, cursor: Cursor, quad: int) -> Expr:
        return (cursor.offset + (quad * GROUP_THREADS + remainder(self._thread, GROUP_THREADS)) * CHUNK_BYTES) >> 2


class Scoring(Warpgroup):
    def __init__(self, tiling: WgmmaTiling, dialect: CudaDialect, rings: Rings, warp: Expr, lane: Expr) -> None:
        super().__init__(tiling, dialect, rings, warp, lane)
        self._q, self._k, self._relay = (
            Cursor(rings.q, fills=False),
            Cursor(rings.k, fills=False),
            Cursor(rings.relay, fills=True),
        )
        with when(tiling.ping_pong > 0 and self._group == tiling.groups - 1):
            self._end_turn(tiling.ping_pong)

    def _await_turn(self, unit: int) -> None:
        if unit == self._tiling.ping_pong:
            sync_threads(TURN_BARRIERS + self._group, 2 * GROUP_THREADS)

    def _end_turn(self, unit: int) -> None:
        if unit == self._tiling.ping_pong:
            following = select(self._group == self._tiling.groups - 1, 0, self._group + 1)
            ptx("bar.arrive", cast(TURN_BARRIERS + following, "uint32"), 2 * GROUP_THREADS)

    def _start_scores(self, products: Products) -> None:
        rows = self._group * GROUP_ROWS * LINE_BYTES if self._tiling.row_groups > 1 else 0
        addresses = [self._q.address + rows, self._k.address]
        if self._tiling.dim_groups > 1:  # else the compiler would work out every descriptor lane by lane
            addresses = [self._dialect.from_lane(address, 0) for address in addresses]
        products.start_scores(*addresses)

    def _finish_scores(self, products: Products, still_running: int, is_last: Expr) -> None:
        finish(products.scores, still_running)
        if self._tiling.spec.v_in_k:
            self._k.advance()
        else:
            self._k.release(self._lane)
        self._q.signal_if(all_of(is_last, self._lane == 0))

    def _rotate_queries(self, tile: Tile) -> None:
        """Each warp its own rows, while the loading warps are busy with the first keys."""
        panel_bytes = self._tiling.tile_rows * LINE_BYTES
        rows = SharedRows(let("slot", self._q.offset), LINE_BYTES, tile.access.spec.dtype, panel_bytes)
        with when(self._first_row < tile.rows):
            crew = Crew(self._lane, WARP, WARP_ROWS, self._first_row)
            Preparation(tile, self._dialect, self._rings.q.shared).rotate_queries(crew, rows)
            fence_for_async_readers()
        sync_threads(QUERY_BARRIERS + self._group, GROUP_THREADS)

    def _sum_tile(self, order: Order, products: Products, under_way: Callable[[], None]) -> list[Expr]:
        tiling, tile = self._tiling, order.own
        rows = FragmentRows(tile, self._dialect, self._lane, self._first_row, 16, 16)
        steps, first, end = tile.steps(tiling.keys)
        rows.expect(steps.first_key(end - 1), tiling.keys)
        self._q.wait()
        self._q.signal_if(all_of(first == end, self._lane == 0))
        with when(first < end):
            if tiling.spec.rotary_dim:
                self._rotate_queries(tile)
            products.hold_queries(self._q.address, self._first_row, self._lane)
            self._k.wait()
            self._start_scores(products)
            rows.expect(steps.first_key(end - 2), tiling.keys)
            self._finish_scores(products, 0, end - first == 1)
            rows.weigh(products.scores, steps.first_key(end - 1), lambda *_: None)
            self._pass_weights(products, [1.0, 1.0])
            under_way()
            with loop("turn", let("turns", end - first - 1), unroll=1) as turn:
                step = let("step", end - 2 - turn)
                self._step(products, rows, steps.first_key(step), step == first)
            self._start_sums(products)
            self._finish_sums(products)
        self._q.advance()
        weights = [
            x
            for where in HALVES
            for x in (let("top", rows.top[where]), poisoned(tile.access, rows.total(where), order.bad))
        ]
        self._send(weights, [])
        return weights

    def _step(self, products: Products, rows: FragmentRows, first_key: Expr, is_last: Expr) -> None:
        """The scores of this step, and the sums of the one before."""
        overlap, factors, moved = self._tiling.overlap, Local("factors", (1, 2), fill=1.0), Cell("moved", False)

        def note(where: Half, factor: Expr) -> None:
            factors[where], moved.value = factor, True

        self._k.wait()
        self._await_turn(TENSOR_TURNS)
        if overlap:
            self._start_scores(products)
        self._start_sums(products)
        if not overlap:
            self._finish_sums(products)
            self._start_scores(products)
        self._end_turn(TENSOR_TURNS)
        rows.expect(first_key - self._tiling.keys, self._tiling.keys)
        self._finish_scores(products, overlap, is_last)
        rows.weigh(products.scores, first_key, note, partial(self._await_turn, EXPONENT_TURNS))
        if self._tiling.ping_pong == EXPONENT_TURNS:
            pin(products.scores)
            self._rings.opened.wait()  # long over, but its loop keeps ptxas from ending the turn before the exponents
            self._end_turn(EXPONENT_TURNS)
        if overlap:
            self._finish_sums(products)
        self._pass_weights(products, factors.elements())
        with when(moved.value):
            for where in HALVES:
                products.scale_sums(where, factors[where])

    def _pass_weights(self, products: Products, factors: list[Expr]) -> None:
        products.round_weights()
        self._send([*factors, 0.0, 0.0], [products.weights.vector((i, 0), 4) for i in range(products.weights.shape[0])])

    def _send(self, floats: list[Expr], quads: list[Expr]) -> None:
        if self._tiling.dim_groups == 1:
            return
        shared = self._rings.relay.shared
        self._relay.wait()
        self._dialect.store_floats(
            shared.viewed_as("float32"), self._relay_offset(self._relay, 0), floats, aligned=True
        )
        for number, quad in enumerate(quads, 1):
            shared.viewed_as("uint32").store(self._relay_offset(self._relay, number), quad, aligned=True)
        self._relay.pass_on()


class Following(Warpgroup):
    def __init__(self, tiling: WgmmaTiling, dialect: CudaDialect, rings: Rings, warp: Expr, lane: Expr) -> None:
        super().__init__(tiling, dialect, rings, warp, lane)
        self._relay, self._first_column = Cursor(rings.relay, fills=False), tiling.group_dims

    def _receive(self, weights: Local | None) -> list[Expr]:
        shared = self._rings.relay.shared
        self._relay.wait()
        floats = self._dialect.load_floats(
            shared.viewed_as("float32"), self._relay_offset(self._relay, 0), 4, aligned=True
        )
        if weights:
            for i in range(weights.shape[0]):
                weights[i, 0] = shared.viewed_as("uint32").load(self._relay_offset(self._relay, 1 + i), 4, aligned=True)
        self._relay.pass_on()
        return floats

    def _sum_tile(self, order: Order, products: Products, under_way: Callable[[], None]) -> list[Expr]:
        _, first, end = order.tile.steps(self._tiling.keys)
        with loop("turn", let("turns", end - first), unroll=1):
            factors = self._receive(products.weights)[:2]
            with when(self._dialect.lane_any(any_of(*(factor != 1.0 for factor in factors)))):
                for where, factor in zip(HALVES, factors, strict=True):
                    products.scale_sums(where, factor)
            self._start_sums(products)
            self._finish_sums(products)
        return self._receive(None)
