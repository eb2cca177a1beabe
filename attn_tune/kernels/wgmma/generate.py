"""Attention on Hopper.

A persistent block has one warpgroup that loads, or with RoPE two, and up to three that compute. Of the loading warps,
the first has the schedule and the keys, the second the values, and the others the queries; where TMA cannot serve, they
all share all the loads. Warps meet only through the rings.
"""

from dataclasses import replace
from functools import partial

from attn_tune.kernels.dialects.cuda import (
    WARP,
    CudaDialect,
    fence_for_async_readers,
    ptx,
    shared_memory,
    sync_block,
    sync_cluster,
)
from attn_tune.kernels.dialects.dialect import Launch, Place
from attn_tune.kernels.emit import Cell, Expr, all_of, divide, either, let, remainder, when
from attn_tune.kernels.pieces.access import Access
from attn_tune.kernels.pieces.division import Budget
from attn_tune.kernels.pieces.output import fill_padding
from attn_tune.kernels.pieces.rendezvous import most_left_alone
from attn_tune.kernels.pieces.schedule import Schedule, block_count
from attn_tune.kernels.pieces.tickets import Tickets
from attn_tune.kernels.wgmma.cluster import Cluster, Zigzag, by_clusters
from attn_tune.kernels.wgmma.compute import Following, Scoring, Warpgroup
from attn_tune.kernels.wgmma.gathering import Gatherer
from attn_tune.kernels.wgmma.loads import StepLoader, TensorMap, load_queries
from attn_tune.kernels.wgmma.orders import Orders
from attn_tune.kernels.wgmma.rings import GROUP_WARPS, QUERY_WARPS, Cursor, Ring, Rings
from attn_tune.kernels.wgmma.rules import WgmmaTiling

LEAD_WARP, VALUE_WARP, FIRST_QUERY_WARP = 0, 1, GROUP_WARPS - QUERY_WARPS


def generate(access: Access, tiling: WgmmaTiling, dialect: CudaDialect) -> list[Launch]:
    spec = access.spec
    caches = [("k", access.k, spec.head_dim, tiling.k_panels), ("v", access.v, spec.v_dim, tiling.v_panels)]
    by_tma = caches[: 0 if tiling.gathers else 1 if spec.v_in_k else 2]
    maps = [TensorMap.encode(access, tiling.run_keys, *cache) for cache in by_tma]
    access = replace(access, spec=replace(spec, kv_heads=spec.kv_heads * tiling.readers))
    dealt = by_clusters(access, tiling.cluster)
    clusters = block_count(dealt, tiling)
    budget = Budget.on_host(dealt, tiling, clusters)

    def body(place: Place) -> None:
        _Block(access, tiling, dialect, place, maps).run(dealt, budget)

    blocks = clusters * tiling.cluster
    launch = Launch(blocks, tiling.block_threads, body, access.tables, tiling.resident, beside=access.beside)
    return [replace(launch, cluster=tiling.cluster)]


class _Block:
    def __init__(
        self, access: Access, tiling: WgmmaTiling, dialect: CudaDialect, place: Place, maps: list[TensorMap]
    ) -> None:
        self._access, self._tiling, self._dialect, self._place, self._maps = access, tiling, dialect, place, maps
        self._rings = Rings.of(tiling, shared_memory(tiling.shared_bytes))
        self._cluster, self._lane = Cluster.of(place, tiling.cluster), let("lane", remainder(place.thread, WARP))
        self._warp = dialect.from_lane(divide(place.thread, WARP), 0)  # the shuffle shows the compiler it is uniform
        self._orders = Orders(self._rings.orders, access, dialect, tiling, self._cluster.rank, self._lane)

    def run(self, dealt: Access, budget: Budget | None) -> None:
        warp, clustered, (few, many) = self._warp, self._tiling.cluster > 1, self._tiling.role_registers
        loaders = GROUP_WARPS * self._tiling.load_groups
        for source in self._maps:
            with when(warp == VALUE_WARP):
                source.prefetch()
        with when(all_of(warp >= loaders, self._lane == 0)):
            self._rings.initialize(warp - loaders)
            fence_for_async_readers()
        (sync_cluster if clustered else sync_block)()
        with either(warp < loaders) as (loading, computing):
            with loading():
                if few < many:
                    ptx("setmaxnreg.dec.sync.aligned.u32", few)
                with when(warp == LEAD_WARP):
                    self._lead(dealt, budget)
                (self._gather_behind if self._tiling.gathers else self._follow)()
            with computing():
                if few < many:
                    ptx("setmaxnreg.inc.sync.aligned.u32", many)
                self._compute(let("warp", warp - loaders))
        if clustered:  # a block's barriers must outlast the other's arrivals
            sync_cluster()

    def _loader(self, source: TensorMap, ring: Ring) -> StepLoader:
        return StepLoader(self._tiling, self._dialect, source, self._rings, ring, self._cluster.rank, self._lane)

    def _gatherer(self) -> Gatherer:
        return Gatherer(self._tiling, self._dialect, self._rings, self._warp, self._lane)

    def _lead(self, dealt: Access, budget: Budget | None) -> None:
        tiling, dialect, lane = self._tiling, self._dialect, self._lane
        own, among = (replace(place, thread=lane, threads=WARP) for place in (self._place, self._cluster.place))
        schedule, pen = Schedule(dealt, tiling, dialect, among, budget), Cursor(self._rings.orders, fills=True)
        loader = self._gatherer() if tiling.gathers else self._loader(self._maps[0], self._rings.k)
        from_first = partial(dialect.from_lane, lane=0)
        dealer = Zigzag(among) if tiling.cluster > 1 else Tickets(dealt, dialect, own, from_first)
        with schedule.tiles(dealer) as tile:
            order = self._orders.give(pen, tile, most_left_alone(schedule))
            steps = loader.load(order, lambda is_last: dealer.draw(all_of(schedule.more, is_last)))
            dealer.draw(all_of(schedule.more, steps == 0))
        self._orders.end(pen)
        fill_padding(self._access, dialect, own, schedule.broken)

    def _gather_behind(self) -> None:
        with when(self._warp != LEAD_WARP):
            gatherer = self._gatherer()
            with self._orders.taken() as order:
                gatherer.load(order)

    def _follow(self) -> None:
        for source in self._maps[1:]:
            with when(self._warp == VALUE_WARP):
                values = self._loader(source, self._rings.v)
                with self._orders.taken() as order:
                    values.load(order)
        with when(self._warp >= FIRST_QUERY_WARP):
            queries, first = Cursor(self._rings.q, fills=True), Cell("first", True)
            with self._orders.taken() as order:
                thread = let("thread", self._place.thread - FIRST_QUERY_WARP * WARP)
                load_queries(self._tiling, order.own, queries, thread, QUERY_WARPS * WARP)
                with when(first.value):
                    self._rings.opened.open()
                first.value = False

    def _compute(self, warp: Expr) -> None:
        def run(kind: type[Warpgroup]) -> None:
            kind(self._tiling, self._dialect, self._rings, warp, self._lane).run(self._orders)

        if self._tiling.dim_groups == 1:
            return run(Scoring)
        with either(warp < GROUP_WARPS) as (first, second):
            with first():
                run(Scoring)
            with second():
                run(Following)
