"""Attention on Hopper.

A persistent block has one warpgroup that loads and up to three that compute. Of the loading warps, the first has the
schedule and the keys, the second the values, and the others the queries. All meet only through the rings.
"""

from dataclasses import replace

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, fence_for_async_readers, ptx, shared_memory, sync_block
from attn_tune.kernels.dialects.dialect import Launch, Place
from attn_tune.kernels.emit import Cell, Expr, all_of, divide, either, let, remainder, when
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.division import Budget
from attn_tune.kernels.pieces.output import fill_padding
from attn_tune.kernels.pieces.schedule import Schedule, block_count
from attn_tune.kernels.pieces.tickets import Tickets
from attn_tune.kernels.wgmma.compute import Following, Scoring
from attn_tune.kernels.wgmma.loads import StepLoader, TensorMap, load_queries
from attn_tune.kernels.wgmma.orders import Orders
from attn_tune.kernels.wgmma.rings import GROUP_WARPS, QUERY_WARPS, Cursor, Rings
from attn_tune.kernels.wgmma.rules import WgmmaTiling

FIRST_QUERY_WARP = GROUP_WARPS - QUERY_WARPS


def generate(access: Access, tiling: WgmmaTiling, dialect: CudaDialect) -> list[Launch]:
    spec, blocks = access.spec, block_count(access, tiling)
    budget = Budget.on_host(access, tiling, blocks)
    k_map = TensorMap.encode("k", access, access.k, spec.head_dim, tiling.k_panels, tiling.run_keys)
    v_map = (
        None if spec.v_in_k else TensorMap.encode("v", access, access.v, spec.v_dim, tiling.v_panels, tiling.run_keys)
    )

    def lead(place: Place, rings: Rings, orders: Orders) -> None:
        """`place` is of this one warp."""
        schedule, lane = Schedule(access, tiling, dialect, place, budget), place.thread
        tickets = Tickets(access.split, place, lambda ticket: dialect.from_lane(ticket, 0))
        pen, keys = Cursor(rings.orders, fills=True), StepLoader(tiling, dialect, k_map, rings, rings.k, lane)
        with schedule.tiles(tickets) as tile:
            order = orders.give(pen, tile, schedule.more)

            def on_step(is_last: Expr, bad: Expr) -> None:
                tickets.draw(all_of(schedule.more, is_last))
                with when(all_of(bad, lane == 0)):
                    order.mark_bad()

            steps = keys.load(tile, on_step)
            tickets.draw(all_of(schedule.more, steps == 0))
        orders.end(pen)
        fill_padding(access, dialect, place, schedule.broken)

    def load(place: Place, rings: Rings, orders: Orders, warp: Expr, lane: Expr) -> None:
        with when(warp == 0):
            lead(replace(place, thread=lane, threads=WARP), rings, orders)
        if v_map:
            with when(warp == 1):
                values = StepLoader(tiling, dialect, v_map, rings, rings.v, lane)
                with orders.taken() as order:
                    values.load(order.tile)
        with when(warp >= FIRST_QUERY_WARP):
            queries, first = Cursor(rings.q, fills=True), Cell("first", True)
            with orders.taken() as order:
                load_queries(tiling, order.tile, queries, let("thread", place.thread - FIRST_QUERY_WARP * WARP))
                with when(first.value):
                    rings.opened.open()
                first.value = False

    def compute(rings: Rings, orders: Orders, warp: Expr, lane: Expr) -> None:
        if tiling.dim_groups == 1:
            Scoring(tiling, dialect, rings, warp, lane).run(orders)
            return
        with either(warp < GROUP_WARPS) as branches:
            for branch, kind in zip(branches, (Scoring, Following), strict=True):
                with branch():
                    kind(tiling, dialect, rings, warp, lane).run(orders)

    def body(place: Place) -> None:
        rings, lane = Rings.of(tiling, shared_memory(tiling.shared_bytes)), let("lane", remainder(place.thread, WARP))
        warp = dialect.from_lane(divide(place.thread, WARP), 0)  # the shuffle shows the compiler that it is uniform
        orders = Orders(rings.orders, access, dialect, tiling.tile_rows, lane)
        with when(warp == 1):
            for source in filter(None, (k_map, v_map)):
                source.prefetch()
        with when(all_of(warp >= GROUP_WARPS, lane == 0)):
            rings.initialize(warp - GROUP_WARPS)
            fence_for_async_readers()
        sync_block()

        def role(change: str, registers: int) -> None:
            if tiling.role_registers[0] < tiling.role_registers[1]:
                ptx(f"setmaxnreg.{change}.sync.aligned.u32", registers)

        with either(warp < GROUP_WARPS) as (loading, computing):
            with loading():
                role("dec", tiling.role_registers[0])
                load(place, rings, orders, warp, lane)
            with computing():
                role("inc", tiling.role_registers[1])
                compute(rings, orders, let("warp", warp - GROUP_WARPS), lane)

    return [Launch(blocks, tiling.block_threads, body, access.tables, tiling.resident)]
