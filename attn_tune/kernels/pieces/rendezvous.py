"""Merges a tile's partitions inside the launch that computed them, in parallel, on CUDA.

Blocks that finish wait for the tile's other partitions and then merge a share of it each. A block waits only if all
of those have started, and so are sure to finish; otherwise it leaves. No order of scheduling can deadlock, and the last
block to start always stays. The order of every sum follows from the partition count alone, so results are repeatable.
"""

from attn_tune.kernels.dialects.cuda import WARP, CudaDialect, ptx_value, shuffle_xor, sync_block
from attn_tune.kernels.dialects.dialect import Place
from attn_tune.kernels.emit import (
    Cell,
    Expr,
    all_of,
    cast,
    divide,
    let,
    maximum,
    minimum,
    remainder,
    repeat_while,
    select,
    stride_loop,
    when,
)
from attn_tune.kernels.family import MAX_PARTITIONS_OF_TILE
from attn_tune.kernels.memory import Memory
from attn_tune.kernels.pieces.output import store_row
from attn_tune.kernels.pieces.partials import Partials
from attn_tune.kernels.pieces.softmax import RunningState, State, combine
from attn_tune.kernels.pieces.tile import Tile

# A tile's counter is four bytes: blocks started, blocks finished, blocks that finished before the last one started,
# and blocks that are done waiting.
STARTED, FINISHED, EARLY, RELEASED = 0, 8, 16, 24
MOST_MERGERS = 64
PARTITIONS_PER_LANE = MAX_PARTITIONS_OF_TILE // WARP


def _field(word: Expr, shift: int) -> Expr:
    return cast(word >> shift & 0xFF, "int32")


class Rendezvous:
    def __init__(self, tile: Tile, place: Place, counters: Memory) -> None:
        """Announces that this partition has started."""
        self._tile, self._place, self._counters = tile, place, counters
        self._at_start = Cell("at_start", 0, "uint32")
        with when(all_of(tile.partition.count > 1, place.thread == 0)):
            self._at_start.value = self._add("relaxed", 1 << STARTED)

    def _add(self, ordering: str, amount: Expr) -> Expr:
        counter = self._counters.address(self._tile.partition.first_slot)
        return ptx_value(f"atom.{ordering}.gpu.global.add.u32", "uint32", counter, cast(amount, "uint32"))

    def merge(self, partials: Partials, dialect: CudaDialect, mailbox: Memory) -> None:
        """To be called once the block has stored its partition."""
        leader = self._place.thread == 0
        with when(self._tile.partition.count > 1):
            sync_block()
            with when(leader):
                self._wait(mailbox)
            sync_block()
            rank, mergers = (let(name, mailbox.load(mailbox.base + i)) for i, name in enumerate(("rank", "mergers")))
            with when(rank >= 0):
                released = Cell("released", 0, "uint32")
                with when(leader):
                    released.value = self._add("relaxed", 1 << RELEASED)
                self._merge_share(partials, dialect, rank, mergers)
                with when(all_of(leader, _field(released.value, RELEASED) == mergers - 1)):
                    self._counters.store(self._tile.partition.first_slot, 0)

    def _wait(self, mailbox: Memory) -> None:
        """Leaves this block's rank among the mergers, or -1, and their number."""
        count, at_start = self._tile.partition.count, self._at_start.value
        early = select(_field(at_start, STARTED) == count - 1, _field(at_start, FINISHED), 0)
        amount = let("amount", cast((1 << FINISHED) + (early << EARLY), "uint32"))
        word = Cell("word", self._add("acq_rel", amount) + amount)
        ticket = let("ticket", _field(word.value, FINISHED) - 1)
        stays = let("stays", all_of(_field(word.value, STARTED) == count, ticket >= count - MOST_MERGERS))
        with repeat_while(all_of(stays, _field(word.value, FINISHED) < count)):
            counter = self._counters.address(self._tile.partition.first_slot)
            word.value = ptx_value("ld.acquire.gpu.global.u32", "uint32", counter)
        left = let("left", maximum(_field(word.value, EARLY), count - MOST_MERGERS))
        mailbox.store(mailbox.base, select(stays, ticket - left, -1))
        mailbox.store(mailbox.base + 1, count - left)

    def _merge_share(self, partials: Partials, dialect: CudaDialect, rank: Expr, mergers: Expr) -> None:
        """Enough lanes share each run of columns that all its partitions are loaded in one round trip."""
        tile, place, levels = self._tile, self._place, WARP.bit_length() - 1
        lane, parts = place.thread & WARP - 1, tile.access.spec.v_dim // dialect.columns
        sharing = let(
            "sharing", sum(cast(tile.partition.count > PARTITIONS_PER_LANE << i, "int32") for i in range(levels))
        )
        per_warp, total_parts = let("per_warp", WARP >> sharing), let("total_parts", tile.rows * parts)
        first = (rank + mergers * divide(place.thread, WARP)) * per_warp
        with stride_loop("first_part", first, total_parts, mergers * (place.threads // WARP) * per_warp) as first_part:
            part = let("part", first_part + (lane & per_warp - 1))
            row = let("row", divide(minimum(part, total_parts - 1), parts))
            column, member = (
                let("column", remainder(part, parts) * dialect.columns),
                let("member", lane >> levels - sharing),
            )
            own = combine(
                dialect, [partials.load(member + (i << sharing), row, column) for i in range(PARTITIONS_PER_LANE)]
            )
            state = RunningState(own)
            for level in range(levels):
                with when(sharing > level):
                    other = State.of([shuffle_xor(value, WARP >> level + 1) for value in state.value.fields])
                    state.value = combine(dialect, [state.value, other])
            with when(all_of(member == 0, part < total_parts)):
                store_row(tile, dialect, row, column, state.value)
