"""The computing warpgroups.

One that scores runs Q K^T of a step beside the last step's weights times V, and the softmax beside both that and the
other warpgroups' products. For a wide head a second one holds the other half of the sums, and is relayed the weights.
"""

from collections.abc import Callable
from functools import partial

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, ptx, shuffle_xor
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
    minimum,
    remainder,
    select,
    when,
)
from attn_tune.kernels.gpu_rules import LINE_BYTES
from attn_tune.kernels.pieces.copies import CHUNK_BYTES
from attn_tune.kernels.pieces.fragments import FragmentRows, Half
from attn_tune.kernels.pieces.output import RowEnd, poisoned
from attn_tune.kernels.pieces.partials import Partials
from attn_tune.kernels.pieces.rendezvous import Rendezvous
from attn_tune.kernels.pieces.tile import Tile
from attn_tune.kernels.wgmma.orders import Order, Orders
from attn_tune.kernels.wgmma.products import Products, finish
from attn_tune.kernels.wgmma.rings import Cursor, Rings
from attn_tune.kernels.wgmma.rules import GROUP_ROWS, GROUP_THREADS, PANEL, WgmmaTiling

TURN_BARRIERS, MERGE_BARRIER = 1, 4
MERGE_TURNS = 3  # at once. Tiles are large, and the registers of the sums are free by then
HALVES: list[Half] = [(0, 0), (0, 1)]


def _barrier(kind: str, number: Expr, threads: int) -> None:
    ptx(f"bar.{kind}", cast(number, "uint32"), threads)


class Warpgroup:
    """`warp` counts the computing warps. Subclasses fill `products.sums`, and give each row's top and total."""

    def __init__(self, tiling: WgmmaTiling, dialect: CudaDialect, rings: Rings, warp: Expr, lane: Expr) -> None:
        self._tiling, self._dialect, self._rings, self._lane = tiling, dialect, rings, lane
        self._group, self._thread = let("group", divide(warp, GROUP_THREADS // WARP)), let("thread", warp * WARP + lane)
        self._first_row = let("warp_row", remainder(warp, tiling.tile_rows // 16) * 16)
        self._v = Cursor(rings.v, fills=False)
        self._first_column = 0

    def _sum_tile(self, order: Order, products: Products) -> list[Expr]:
        """The top and the total of this lane's first row, then of its second."""
        raise NotImplementedError

    def run(self, orders: Orders) -> None:
        threads = GROUP_THREADS * self._tiling.groups
        with orders.taken() as order:
            tile, products = order.tile, Products(self._tiling)
            rendezvous = Rendezvous(tile, self._dialect, self._thread, threads, MERGE_TURNS)
            rendezvous.start()
            weights = self._sum_tile(order, products)
            rendezvous.finish()
            with when(self._first_row < tile.rows):
                self._store(tile, products, weights)
            rendezvous.merge(order.work_waits, order.words, partial(_barrier, "sync", MERGE_BARRIER, threads))

    def _start_sums(self, products: Products) -> None:
        self._v.wait()
        products.start_sums(self._v.address + self._first_column // PANEL * self._tiling.keys * LINE_BYTES)

    def _finish_sums(self, products: Products) -> None:
        finish(products.sums)
        self._v.pass_on(self._lane == 0)

    def _store(self, tile: Tile, products: Products, weights: list[Expr]) -> None:
        rows = [
            (where, let("row", self._first_row + 8 * where[1] + (self._lane >> 2)), *weights[2 * where[1] :][:2])
            for where in HALVES
        ]
        with when(tile.partition.count == 1):
            for where, row, top, total in rows:
                self._store_output(
                    tile,
                    RowEnd.of(tile, self._dialect, row, top, total),
                    row < tile.rows,
                    partial(products.row_sums, where),
                )
        if tile.access.split:
            with when(tile.partition.count > 1):
                for where, row, top, total in rows:
                    with when(row < tile.rows):
                        self._publish(tile, row, top, total, partial(products.row_sums, where))

    def _publish(self, tile: Tile, row: Expr, top: Expr, total: Expr, sums: Callable[[int], list[Expr]]) -> None:
        """The four lanes of a row store whole sectors: the sums of 8 columns, or the weights of 16."""
        partials, quarter, v_dim = Partials(tile, self._dialect), self._lane & 3, tile.access.spec.v_dim
        for part in range(min(self._tiling.group_dims, v_dim - self._first_column) // 8):
            column = self._first_column + 8 * part
            partials.publish_sums(row, column + 2 * quarter, sums(part))
            if part % 2 == 0:
                with when(column + 16 <= v_dim or quarter < 2):
                    partials.publish_weights(row, column + 4 * quarter, top, total)

    def _store_output(self, tile: Tile, end: RowEnd, real: Expr, sums: Callable[[int], list[Expr]]) -> None:
        """Neighbouring lanes swap a pair of columns, so that the four lanes of a row fill whole 32-byte sectors."""
        spec, words, odd = tile.access.spec, tile.access.out.viewed_as("uint32"), let("odd", (self._lane & 1) == 1)
        own = let("own_words", (end.start >> 1) + (self._lane & 1) * 4 + (self._lane & 2))
        for part in range(0, min(self._tiling.group_dims, spec.v_dim - self._first_column), 16):
            column, pairs = self._first_column + part, []
            for i in (0, 1):
                source = minimum(column + 8 * i, spec.v_dim - 8) + 2 * (self._lane & 3)
                pairs.append(let("pair", self._dialect.pack(end.values(source, sums(part // 8 + i)), spec.dtype)))
            other, swapped = shuffle_xor(select(odd, pairs[0], pairs[1]), 1), Local("swapped", 2, "uint32")
            swapped[0], swapped[1] = select(odd, other, pairs[0]), select(odd, pairs[1], other)
            with when(all_of(real, column + 16 <= spec.v_dim or (self._lane & 1) == 0)):
                words.store(own + column // 2, swapped.vector(0, 2), aligned=True)
        end.store_lse(all_of(real, (self._lane & 3) == 0, self._first_column == 0))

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
        with when(tiling.ping_pong == 1 and self._group == tiling.groups - 1):
            self._end_turn()

    def _await_turn(self) -> None:
        if self._tiling.ping_pong:
            _barrier("sync", TURN_BARRIERS + self._group, 2 * GROUP_THREADS)

    def _end_turn(self) -> None:
        if self._tiling.ping_pong:
            following = select(self._group == self._tiling.groups - 1, 0, self._group + 1)
            _barrier("arrive", TURN_BARRIERS + following, 2 * GROUP_THREADS)

    def _start_scores(self, products: Products) -> None:
        rows = self._group * GROUP_ROWS * LINE_BYTES if self._tiling.row_groups > 1 else 0
        addresses = [self._q.address + rows, self._k.address]
        if self._tiling.dim_groups > 1:  # else the compiler would work out every descriptor lane by lane
            addresses = [self._dialect.from_lane(address, 0) for address in addresses]
        products.start_scores(*addresses)

    def _finish_scores(self, products: Products, still_running: int, is_last: Expr) -> None:
        finish(products.scores, still_running)
        self._k.pass_on(not self._tiling.spec.v_in_k and self._lane == 0)
        with when(is_last):
            self._q.pass_on(self._lane == 0)

    def _sum_tile(self, order: Order, products: Products) -> list[Expr]:
        tiling, tile = self._tiling, order.tile
        rows = FragmentRows(tile, self._dialect, self._lane, self._first_row, 16, 16)
        steps, first, end = tile.steps(tiling.keys)
        self._q.wait()
        with when(first == end):
            self._q.pass_on(self._lane == 0)
        with when(first < end):
            self._k.wait()
            self._start_scores(products)
            self._finish_scores(products, 0, end - first == 1)
            rows.weigh(products.scores, steps.first_key(end - 1), lambda *_: None)
            self._pass_weights(products, [1.0, 1.0])
            with loop("turn", let("turns", end - first - 1), unroll=1) as turn:
                step = let("step", end - 2 - turn)
                self._step(products, rows, steps.first_key(step), step == first)
            self._start_sums(products)
            self._finish_sums(products)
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
        self._await_turn()
        if overlap:
            self._start_scores(products)
        self._start_sums(products)
        if not overlap:
            self._finish_sums(products)
            self._start_scores(products)
        self._end_turn()
        self._finish_scores(products, overlap, is_last)
        rows.weigh(products.scores, first_key, note)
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

    def _sum_tile(self, order: Order, products: Products) -> list[Expr]:
        _, first, end = order.tile.steps(self._tiling.keys)
        with loop("turn", let("turns", end - first), unroll=1):
            factors = self._receive(products.weights)[:2]
            with when(self._dialect.lane_any(any_of(*(factor != 1.0 for factor in factors)))):
                for where, factor in zip(HALVES, factors, strict=True):
                    products.scale_sums(where, factor)
            self._start_sums(products)
            self._finish_sums(products)
        return self._receive(None)
