"""Shared memory as rings of slots, which one side fills and the other empties, in step through mbarriers."""

from dataclasses import dataclass, replace

from tvm.tirx.script import builder as T

from attn_tune.kernels.dialects.cuda import WARP, ptx, ptx_value, shared_address
from attn_tune.kernels.emit import Cell, Expr, cast, emit, let, select, when
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.wgmma.rules import WgmmaTiling
from attn_tune.kernels.wgmma.sizes import GROUP_THREADS

BARRIER_BYTES = 8
ORDER_WORDS, ORDER_SLOTS = 20, 4
QUERY_WARPS = 2  # of the loading warpgroup; of the others, one has the schedule and the keys, and one the values
GROUP_WARPS = GROUP_THREADS // WARP
TURN_BARRIERS, MERGE_BARRIER, QUERY_BARRIERS = (
    1,
    4,
    5,
)  # the hardware's numbered ones. A plural has one a warpgroup


@dataclass(frozen=True)
class Ring:
    """Offsets are bytes into shared memory. Each slot has a barrier for "full", then one for "empty"."""

    shared: Memory
    base: Expr  # of shared memory, as PTX addresses it
    start: int
    slot_bytes: int
    slots: int
    barriers: int
    fillers: int  # arrivals that complete each
    emptiers: int  # in each block that copies into it
    cluster: int = 1  # those blocks

    def barrier(self, slot: Expr, empty: bool) -> Expr:
        return self.barriers + (2 * slot + empty) * BARRIER_BYTES

    def initialize(self) -> None:
        for slot in range(self.slots):
            for empty, count in ((False, self.fillers), (True, self.emptiers * self.cluster)):
                ptx("mbarrier.init.shared.b64", cast(self.base + self.barrier(slot, empty), "uint32"), count)


class Cursor:
    """One warp's place in a ring. A fresh barrier lets the other parity through, so the first lap fills unhindered."""

    def __init__(self, ring: Ring, fills: bool) -> None:
        self._ring, self._fills = ring, fills
        self._slot, self._parity = Cell("slot", 0), Cell("parity", int(fills))

    @property
    def offset(self) -> Expr:
        return self._ring.start + self._slot.value * self._ring.slot_bytes

    @property
    def address(self) -> Expr:
        return self._ring.base + self.offset

    @property
    def signal(self) -> Expr:
        """The barrier on which this side says that it is done with the slot."""
        return cast(self._ring.base + self._ring.barrier(self._slot.value, not self._fills), "uint32")

    @property
    def awaited(self) -> Expr:
        """The barrier that this side waits on."""
        return cast(self._ring.base + self._ring.barrier(self._slot.value, self._fills), "uint32")

    def wait(self) -> None:
        barrier = self._ring.shared.address(self._ring.barrier(self._slot.value, self._fills))
        emit(T.cuda.mbarrier_wait(barrier, self._parity.value))

    def advance(self) -> None:
        wraps = let("wraps", self._slot.value == self._ring.slots - 1)
        self._slot.value = select(wraps, 0, self._slot.value + 1)
        self._parity.value = self._parity.value ^ cast(wraps, "int32")

    def signal_if(self, speaks: Expr) -> None:
        """`speaks`: whether this thread is one of those that the barrier counts."""
        with when(speaks):
            ptx("mbarrier.arrive.shared.b64", self.signal)

    def release(self, lane: Expr) -> None:
        """For a whole warp that is done with the slot. A lane tells each block that copies into it."""
        if self._ring.cluster == 1:
            return self.pass_on(lane == 0)
        with when(lane < self._ring.cluster):
            there = ptx_value("mapa.shared::cluster.u32", "uint32", self.signal, cast(lane, "uint32"))
            ptx("mbarrier.arrive.shared::cluster.b64", there)
        self.advance()

    def pass_on(self, speaks: Expr = True) -> None:
        self.signal_if(speaks)
        self.advance()


@dataclass(frozen=True)
class Gate:
    """Opens once, for good."""

    ring: Ring

    def open(self) -> None:
        Cursor(self.ring, fills=True).pass_on()

    def wait(self) -> None:
        Cursor(self.ring, fills=False).wait()


@dataclass(frozen=True)
class Rings:
    q: Ring
    k: Ring
    v: Ring  # with v_in_k, the ring of keys
    relay: Ring
    orders: Ring
    edge: Ring  # holds nothing: its barriers tell the warp that loads values of their arrival
    opened: Gate  # the block's first queries have arrived. Later steps wait for it, or they would come before them

    @classmethod
    def of(cls, tiling: WgmmaTiling, shared: Memory) -> "Rings":
        scoring, computing, v_in_k = GROUP_WARPS * tiling.row_groups, GROUP_WARPS * tiling.groups, tiling.spec.v_in_k
        loading = GROUP_WARPS * tiling.load_groups
        for_queries, for_steps = (loading, loading) if tiling.gathers else (QUERY_WARPS, 1)
        sizes = [
            (tiling.q_bytes, tiling.q_stages, for_queries * WARP, scoring),
            (tiling.k_bytes, tiling.stages, for_steps, computing if v_in_k else scoring),
            (tiling.v_bytes, 0 if v_in_k else tiling.stages, for_steps, computing),
            (tiling.relay_bytes, tiling.dim_groups - 1, GROUP_THREADS, GROUP_THREADS),
            (4 * ORDER_WORDS, ORDER_SLOTS, 1, computing + loading - 1 - v_in_k),
            (0, tiling.stages, 1, 1),
            (0, 1, QUERY_WARPS * WARP, 1),
        ]
        base, barriers = shared_address(shared), sum(tiling.dock_bytes) + sum(x[0] * x[1] for x in sizes)
        start = sum(tiling.dock_bytes)  # they come first
        rings = []
        for size, slots, fillers, emptiers in sizes:
            rings.append(Ring(shared, base, start, size, slots, barriers, fillers, emptiers))
            start, barriers = start + size * slots, barriers + 2 * slots * BARRIER_BYTES
        q, k, v, relay, orders, edge, opened = rings
        k, v = (replace(ring, cluster=tiling.cluster) for ring in (k, v))
        return cls(q, k, k if v_in_k else v, relay, orders, edge, Gate(opened))

    def initialize(self, warp: Expr) -> None:
        """In one lane of each of a warpgroup's warps. A warp sets up one barrier at a time, so they share the work."""
        values = [] if self.v is self.k else [self.v]
        shares = [self.q, self.relay], [self.k, self.edge], [*values, self.opened.ring], [self.orders]
        for number, rings in enumerate(shares):
            with when(warp == number):
                for ring in rings:
                    ring.initialize()
